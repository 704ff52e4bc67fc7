"""Shrinking a failure to a block that a person can read."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fpsim.golden.tensors import runs_down
from fpsim.harness.core.calls import LARGE, Rerun, Violation
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.exhibits import Example, Exhibit, first_place, shown
from fpsim.harness.core.findings import Cause
from fpsim.harness.ops.quantize.call import Quantization
from fpsim.harness.ops.quantize.harm import BrokenBy
from fpsim.harness.ops.quantize.laws import LAWS
from fpsim.harness.ops.quantize.relations import REPEATS
from fpsim.records import Recipe, Scheme

# A summary prints the first eight elements of an example.
PRINTED_ELEMENTS, SHOWN_ELEMENTS = 8, 128
# For other causes the shape or the places matter, so a smaller input would show something else.
_BY_VALUE = (
    *("rounding", "double-rounding", "subnormal", "overflow", "special-value", "wrong-format", "zero-amax"),
    *("zero-collapse", "e8m0-rule", "unrounded-scale", "scale-dropped", "scale-misapplied", "operation-order"),
)


def block_at(scheme: Scheme, wrong: np.ndarray) -> tuple[tuple, tuple]:
    """The index of the first wrong element's row of its block, and that of the block's scale."""
    *leading, column = first_place(wrong)
    width = scheme.block[1] or SHOWN_ELEMENTS
    elements = (*leading, slice(column // width * width, (column // width + 1) * width))
    if scheme.per_tensor:
        return elements, ()
    if scheme.tiled:
        leading[-1] = leading[-1] // scheme.block[0] if scheme.block[0] else 0
    return elements, (*leading, column // width if scheme.block[1] else 0)


def part_at(scheme: Scheme, wrong: np.ndarray) -> tuple[tuple, tuple]:
    """As `block_at`, but starting near enough to the wrong element that it is printed."""
    (*leading, columns), scale = block_at(scheme, wrong)
    start = first_place(wrong)[-1] // PRINTED_ELEMENTS * PRINTED_ELEMENTS
    return (*leading, slice(start, min(columns.stop, wrong.shape[-1]))), scale


def index_text(elements: tuple) -> str:
    return f"[{', '.join(f'{i.start}:{i.stop}' if isinstance(i, slice) else str(i) for i in elements)}]"


def _simpler(violation: Violation[Quantization]) -> Iterator[np.ndarray]:
    """Inputs that may fail in the same way, the simplest first."""
    call = violation.call
    if runs_down(call.scheme):  # a row holds too little of such a block
        return
    block = call.x[block_at(call.scheme, violation.wrong)[0]][None]
    top = block.flat[np.abs(block.astype(np.float32)).argmax()]
    pair = np.zeros_like(block)
    pair.flat[:2] = [top, call.x.flat[violation.wrong.argmax()]][: pair.size]
    if call.is_plain and violation.law != "finite":
        yield np.full_like(block, 0.75)
    yield from (np.full_like(block, top), pair, block)
    if call.scheme.two_level:  # the tensor's amax sets the global scale, so it may have to stay
        anchor = np.full_like(block, call.tensor_amax)
        yield from (np.concatenate([anchor, part], axis=1) for part in (pair, block))


def smallest(
    cause: Cause, violation: Violation[Quantization], broken_by: BrokenBy, rerun: Rerun[Quantization] | None
) -> Violation[Quantization]:
    call = violation.call
    shrinks = cause.fault in _BY_VALUE and violation.law in (*LAWS, "dialect") and LARGE not in call.tags
    if rerun and shrinks and not call.by_expert and "static" not in call.tags:
        with suppress(*NO_ANSWER):
            for x in _simpler(violation):
                for again in broken_by(rerun(replace(call.but(x=x), tags=call.tags - {"ragged"}))):
                    if again.law == violation.law:
                        return again
    return violation


def example_of(violation: Violation[Quantization], dialect: Recipe) -> Example:
    call = violation.call
    if not violation.wrong.ndim:
        return Example({"x": f"{call.x.dtype}{list(call.x.shape)}"})
    elements, scale = part_at(call.scheme, violation.wrong)
    given: Exhibit = {"x": shown(call.x[elements])}
    if call.x[elements].size != call.x.size:
        amaxes = f"amax {call.tensor_amax:.9g}, in a block with amax {call.block_amax[scale]:.9g}"
        given["part"] = f"{index_text(elements)} of a {list(call.x.shape)} tensor with {amaxes}"
    if call.given is not None:
        given["global_scale"] = shown(call.given[scale[:-1]] if call.scheme.global_per_row else call.given)
    if call.static is not None:
        given["scale"] = shown(call.static[scale], call.scheme.scale_format)
    repeats = isinstance(call.twin, Quantization) and violation.law in REPEATS.values()
    expected = call.twin if isinstance(call.twin, Quantization) and repeats else call.under(call.reference(dialect))
    return Example(given, call.exhibit(elements, scale), expected.exhibit(elements, scale))
