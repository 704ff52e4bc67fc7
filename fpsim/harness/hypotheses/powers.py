"""A scale that is raised to the wrong power: left out, inverted, or applied twice."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses import Hypothesis

MISUSES = {0: "left out", -1: "inverted", 2: "applied twice", -2: "inverted and applied twice"}


def fault_of(*powers: int) -> str:
    return "scale-misapplied" if any(powers) else "scale-dropped"


def misuse(scale: str, power: int, place: str) -> Cause:
    """`scale` is "global scale" or "block scale", say, and `place` what it should have been applied to once."""
    sentence = f"The {scale} is {MISUSES[power]} {'in' if power else 'of'} {place}."
    return Cause(fault_of(power), sentence, "global-scale" if scale == "global scale" else "block-scale")


def wrong_powers(scale: str, place: str, predict: Callable[[int, Any], Any]) -> Iterator[Hypothesis]:
    """`predict(power, call)` raises the scale to that power in place of 1."""
    return (Hypothesis(misuse(scale, power, place), partial(predict, power)) for power in MISUSES)
