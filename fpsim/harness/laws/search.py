"""Running a property on Hypothesis examples, the same ones each time."""

from collections.abc import Callable
from typing import Any

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.strategies import SearchStrategy

# Examples are shared out among a backend's recipes, so that declaring many does not make a run long.
EXAMPLES_PER_BACKEND = 240
FEWEST, MOST = 4, 60


def example_count(asked: int | None, recipes: int) -> int:
    return asked or max(FEWEST, min(MOST, EXAMPLES_PER_BACKEND // max(recipes, 1)))


def explore(strategy: SearchStrategy, visit: Callable[[Any], None], examples: int) -> None:
    """`visit` records what it finds and does not raise: diagnosis wants every failure, and shrinks by itself."""

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def holds(example: Any) -> None:
        visit(example)

    holds()
