"""Guesses at a cause, shared by all operations. A guess becomes the cause only if it reproduces the answers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from fpsim.harness.core.findings import Cause


@dataclass(frozen=True)
class Hypothesis:
    """`predict` gives what a call would hold if this were the cause."""

    cause: Cause
    predict: Callable[..., Any]


def first_fit(hypotheses: Iterable[Hypothesis], fits: Callable[[Callable[..., Any]], bool]) -> Cause | None:
    """The cause of the first hypothesis whose prediction `fits` the evidence."""
    return next((hypothesis.cause for hypothesis in hypotheses if fits(hypothesis.predict)), None)
