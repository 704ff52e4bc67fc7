"""How badly a quantizer's failure hurts, and on which inputs."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from fpsim.golden.cases.sizes import sized_input
from fpsim.harness.core.calls import LARGE, Call, Rerun, Violation
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.severity import MAJOR, severity_of, within_one_code, worst
from fpsim.harness.hypotheses.triggers import boundary, only_some, size_triggers
from fpsim.harness.ops.quantize.call import PIECE_ELEMENTS, Quantization
from fpsim.harness.ops.quantize.laws import LAWS
from fpsim.records import Recipe

BrokenBy = Callable[[Quantization], list[Violation[Quantization]]]

# A threshold in magnitude is looked for in steps of this part of an octave.
STEPS_IN_AN_OCTAVE = 16
OCTAVES_NEAR_ONE = 3
_NOT_A_MATRIX = "a tensor that is not a matrix (--ndim=2 leaves those out)"


def severity(violation: Violation[Quantization], dialect: Recipe) -> str:
    """By the distance from the dialect's values, in its codes."""
    if not violation.wrong.ndim:
        return MAJOR
    found = []
    for piece, wrong in violation.call.pieces_with(violation.wrong):
        reference = piece.under(piece.reference(dialect))
        slight = within_one_code(
            (piece.values / reference.unit)[wrong], reference.elements[wrong], dialect.scheme.element
        )
        slight |= (piece.values == reference.values)[wrong]
        found.append(severity_of(piece.spread(piece.ordinary)[wrong], slight & (violation.law != "no-collapse")))
        if found[-1] == MAJOR:
            break
    return worst(found)


def triggers(
    violations: list[Violation[Quantization]],
    calls: list[Quantization],
    broken_by: BrokenBy,
    rerun: Rerun[Quantization] | None,
) -> Iterator[str]:
    """`violations` come worst first."""
    failing, first = [violation.call for violation in violations], violations[0]
    call = first.call
    yield from only_some(failing, calls, lambda call: None if call.finite_input else "NaN or infinity in the input")
    yield from only_some(failing, calls, lambda call: "a caller's global scale" if "given" in call.tags else None)
    yield from only_some(failing, calls, lambda call: "a caller's scales" if "static" in call.tags else None)
    if rerun and all(call.x.ndim != 2 and not call.by_expert for call in failing):
        yield from only_some(failing, calls, lambda call: None if call.x.ndim == 2 else _NOT_A_MATRIX)
    if rerun is None or not call.finite_input or first.law not in LAWS:
        return

    def fails(case: Call) -> bool:
        return any(again.law in (first.law, "finite") for again in broken_by(rerun(case)))

    with suppress(*NO_ANSWER):
        others = {other.x.dtype for other in calls if other.x.dtype.itemsize >= call.x.itemsize} - {call.x.dtype}
        if others and not any(fails(call.but(x=call.x.astype(dtype))) for dtype in others):
            yield call.x.dtype.name
    if all(LARGE in call.tags for call in failing):
        yield f"shape {list(call.x.shape)}"
        yield from _size(call, fails)
    elif not call.spread(call.block_amax)[first.wrong].any():
        yield (
            "a block of zeros"
            if any(other.tensor_amax and not other.block_amax.all() for other in failing)
            else "a tensor of zeros"
        )
    elif not call.tags & {"given", "static"} and call.x.size <= PIECE_ELEMENTS:
        yield from _magnitude(first, fails)


def _size(call: Quantization, fails: Callable[[Call], bool]) -> Iterator[str]:
    def fails_at(shape: tuple[int, ...]) -> bool:
        return fails(call.but(x=sized_input(call.scheme, shape, call.x.dtype)))

    steps = (call.scheme.block[0] or 1, call.scheme.block[1] or 1)
    return size_triggers(fails_at, call.x.shape, steps, ("rows", "columns")) if call.x.ndim == 2 else iter(())


def _magnitude(violation: Violation[Quantization], fails: Callable[[Call], bool]) -> Iterator[str]:
    """Scales the failing input toward 1 until it is right."""
    call, wide, largest = violation.call, violation.call.wide, violation.call.tensor_amax
    if not call.scheme.two_level:  # only the failing block that is nearest to 1, or others would fail in its place
        maxima = call.spread(call.block_amax)
        largest = float(min(maxima[violation.wrong & (maxima > 0)], key=lambda amax: abs(np.log2(amax))))
        wide = np.where(maxima == largest, wide, largest)
    if abs(np.log2(largest)) < OCTAVES_NEAR_ONE:
        return

    def amax_at(steps: int) -> float:
        return largest * 2.0 ** (steps / STEPS_IN_AN_OCTAVE)

    def fails_at(steps: int) -> bool:
        return fails(call.but(x=(wide * (amax_at(steps) / largest)).astype(call.x.dtype)))

    # Whole octaves keep every rounding as it is, so a fault of rounding fails at the far end too.
    # A fault of position may be hidden by the levelling above, and then has no threshold.
    if fails_at(0) and (found := boundary(fails_at, round(-np.log2(largest)) * STEPS_IN_AN_OCTAVE, 0)):
        yield f"amax {'below' if largest < 1 else 'above'} {amax_at(found[0]):.2g}"
