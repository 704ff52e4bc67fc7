"""Hypothesis examples for the laws, the same ones each time."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.strategies import SearchStrategy

# Examples are shared out among a backend's recipes, so that declaring many does not make a run long.
EXAMPLES_PER_BACKEND = 240
FEWEST, MOST = 4, 60


def example_count(asked: int | None, recipes: int) -> int:
    return asked or max(FEWEST, min(MOST, EXAMPLES_PER_BACKEND // max(recipes, 1)))


@lru_cache(maxsize=8)  # the dialects of a scheme come in a row, and can share examples
def examples(count: int, strategy: Callable[..., SearchStrategy], *arguments: Any) -> list[Any]:
    """Hypothesis only generates here: diagnosis wants every failure, not the first, and shrinks by itself."""
    drawn: list[Any] = []

    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy(*arguments))
    def collect(example: Any) -> None:
        drawn.append(example)

    collect()
    return drawn
