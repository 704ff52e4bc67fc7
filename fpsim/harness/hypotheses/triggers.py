"""What sets the failing calls apart from the others."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from fpsim.harness.core.errors import NO_ANSWER

# Kernels have paths of their own for fewer rows than this.
FEW_ROWS = 64
SIZES_CONFIRMED = 3


def only_some(failing: Sequence[Any], calls: Sequence[Any], fact: Callable[[Any], str | None]) -> Iterator[str]:
    """A fact that all the failing calls share, if other calls differ in it."""
    facts = {fact(call) for call in failing}
    if len(facts) == 1 and {fact(call) for call in calls} - facts:
        yield from filter(None, facts)


def boundary(fails: Callable[[int], bool], right: int, wrong: int) -> tuple[int, int] | None:
    """Neighbouring numbers of which the first is right and the second wrong, by bisection between two such."""
    with suppress(*NO_ANSWER):
        if fails(right):
            return None
        while abs(wrong - right) > 1:
            middle = (right + wrong) // 2
            right, wrong = (right, middle) if fails(middle) else (middle, wrong)
        return right, wrong
    return None


def _first_failure(fails: Callable[[int], bool], right: int, wrong: int) -> tuple[int, int] | None:
    """A size that has just one wrong tile may be right by chance, so the few below a boundary must be right too."""
    with suppress(*NO_ANSWER):
        while found := boundary(fails, right, wrong):
            below = range(found[0] - 1, max(right, found[0] - 1 - SIZES_CONFIRMED), -1)
            if (earlier := next(filter(fails, below), None)) is None:
                return found
            wrong = earlier
    return None


def size_triggers(
    fails: Callable[[tuple[int, ...]], bool], shape: tuple[int, ...], steps: tuple[int, ...], names: Sequence[str]
) -> Iterator[str]:
    """For each axis of a failing shape along which a smaller size is right, or a few rows more are: where that changes.

    Sizes keep their remainder by the axis's step, so that a fault of alignment is not taken for one of size.
    """
    for axis, (step, name) in enumerate(zip(steps, names, strict=True)):
        count, rest = divmod(shape[axis], step)

        def fails_at(times: int) -> bool:
            return fails((*shape[:axis], times * step + rest, *shape[axis + 1 :]))  # noqa: B023 - used in this turn

        least = 0 if rest else 1
        if count > least and (found := _first_failure(fails_at, least, count)):
            yield f"right up to {name} = {found[0] * step + rest} and wrong at {found[1] * step + rest}"
            shape = (*shape[:axis], found[1] * step + rest, *shape[axis + 1 :])
        elif shape[axis] < FEW_ROWS and (found := boundary(fails_at, -(-FEW_ROWS // step), count)):
            yield f"wrong at {name} = {found[1] * step + rest} and right at {found[0] * step + rest}"
