"""Reading codes and scales back from the values that a fake quantizer returned."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from fpsim.blocks import block_amax
from fpsim.codec import encode, encode_float32
from fpsim.golden.values import magnitudes
from fpsim.harness.core.bits import values_of
from fpsim.harness.ops.fake_quantize.call import FakeQuantization
from fpsim.harness.ops.quantize.call import LAWFUL_FLOOR, LEAST_NORMAL_SCALE, LEAST_SCALE, THRESHOLD_BLUR, Quantization
from fpsim.harness.ops.quantize.laws import not_nearest
from fpsim.records.formats import E4M3FN

# How well a scale explains a block: not at all; the values are codes times it; they are the nearest such.
OFF_GRID, ON_GRID, NEAREST = range(3)
# Under a wrong scale, a block's largest value is looked for in so many of the top codes, or of MX's top binades.
TOP_PLACES = 8


@dataclass
class _Reading:
    codes: np.ndarray
    off_grid: np.ndarray
    scales: np.ndarray
    fit: np.ndarray  # of each block


def under_lawful_scales(call: FakeQuantization) -> FakeQuantization:
    """`call` holds the reference's codes and scales. Values that no lawful scale gives are marked as off the grid."""
    readings = [_best(piece, _lawful_scales(piece)) for piece in call.pieces()]
    if len(readings) == 1:
        return _read_as(call, readings[0])
    codes, off_grid = np.concatenate([r.codes for r in readings]), np.concatenate([r.off_grid for r in readings])
    scales = (
        call.q.scales
        if readings[0].scales.shape == call.q.scales.shape
        else np.concatenate([r.scales for r in readings])
    )
    return replace(
        call, outputs=call.outputs | {"q": replace(call.q, codes=codes, scales=scales), "off-grid": off_grid}
    )


def under_any_scales(call: FakeQuantization) -> FakeQuantization | None:
    """Wrong scales are believed only if they explain every block, since on a few they fit by chance."""
    reading = _best(call, [call.scales, *_implied_scales(call)])
    return _read_as(call, reading) if (reading.fit == NEAREST)[call.judged].all() else None


def _read_as(call: FakeQuantization, reading: _Reading) -> FakeQuantization:
    scales = reading.scales
    if call.scheme.family == "nvfp4":  # a block that is all NaN is what a NaN scale gives
        scales = np.where(call.any_in_block(~np.isnan(call.returned)), scales, encode(np.nan, E4M3FN))
    q = replace(call.q, codes=reading.codes, scales=scales)
    return replace(call, outputs=call.outputs | {"q": q, "off-grid": reading.off_grid})


def _floor_rule(call: Quantization, maxima: np.ndarray) -> np.ndarray:
    return np.ldexp(1.0, np.frexp(maxima)[1] - 1 - call.scheme.element.max_exponent)


def _lawful_scales(call: Quantization) -> list[np.ndarray]:
    if call.static is not None:
        return [call.scales]
    if call.scheme.family == "fp8":
        own = np.maximum(call.ideal_scales, LAWFUL_FLOOR / call.recipe.element_max)
        if not call.recipe.facts.power_of_two:
            return [call.scales, own]
        blurs = (1 - THRESHOLD_BLUR, 1 + THRESHOLD_BLUR)
        return [call.scales, *(np.exp2(np.ceil(np.log2(s * blur))) for s in (call.ideal_scales, own) for blur in blurs)]
    if call.scheme.family == "mx":
        return [call.scales, *(step * _floor_rule(call, call.block_amax) for step in (1, 2))]
    ideal, slack = call.ideal_scales, call.scale_slack
    floored = (np.maximum(ideal, floor) for floor in (LEAST_NORMAL_SCALE, LEAST_SCALE))
    rounded = [ideal * nudge for nudge in (1, 1 - slack, 1 + slack)]
    to_four = [1.5 * scales for scales in rounded if call.recipe.facts.searches]
    return [*rounded, *to_four, *floored, call.scales]


def _implied_scales(call: FakeQuantization) -> Iterator[np.ndarray]:
    """Those under which each block's largest value is one of the top codes."""
    largest = values_of(block_amax(call.returned, call.scheme)) / call.multiplier
    largest = np.where(largest > 0, largest, call.block_amax / call.multiplier)
    if call.scheme.family == "mx":
        yield from (_floor_rule(call, largest) * 2**binades for binades in range(TOP_PLACES))
    else:
        codes = magnitudes(call.scheme.element)[1:]
        yield from (largest / code for code in codes[codes <= call.recipe.element_max][::-1][:TOP_PLACES])


def _best(call: FakeQuantization, candidates: list[np.ndarray]) -> _Reading:
    """For each block, the first of the scales that explain it best."""
    fmt = call.scheme.scale_format
    first, *others = (np.asarray(s, np.float32) if fmt is None else encode(np.asarray(s), fmt) for s in candidates)
    best = _under(call, first)
    for scales in others:
        if ((best.fit == NEAREST) | (scales == first)).all():
            continue
        other = _under(call, scales)
        blocks = other.fit > best.fit
        elements = call.spread(blocks)
        best = _Reading(
            np.where(elements, other.codes, best.codes),
            np.where(elements, other.off_grid, best.off_grid),
            np.where(blocks, other.scales, best.scales),
            np.maximum(best.fit, other.fit),
        )
    return best


def _under(call: FakeQuantization, scales: np.ndarray) -> _Reading:
    element, top, limits = call.scheme.element, call.recipe.element_max, ml_dtypes.finfo(call.returned.dtype)
    unit = call.spread(values_of(scales, call.scheme.scale_format) * call.multiplier)
    values = values_of(call.returned)

    def codes_of(scaled: np.ndarray) -> np.ndarray:
        return encode_float32(np.where(np.isnan(scaled), 0, scaled).astype(np.float32), element)

    def give(codes: np.ndarray) -> np.ndarray:
        """Whether these codes give the values, once their product is rounded to the dtype."""
        product = values_of(codes, element) * unit
        room = (call.code_slack + float(limits.eps) / 2) * np.abs(product) + float(limits.smallest_subnormal) / 2
        overflows = (np.abs(product) > float(limits.max)) & (values == product * np.inf)
        return (np.abs(values - product) <= room) | overflows

    # Where the dtype is too narrow to tell codes apart, the right one is taken.
    exact = np.clip(call.wide / unit, -top, top)
    codes = codes_of(exact)
    codes = np.where(give(codes), codes, codes_of(values / unit))
    off_grid = ~give(codes)
    misrounded = not_nearest(codes, exact, element, call.code_slack) & (unit != 0)
    fit = np.where(call.any_in_block(off_grid), OFF_GRID, np.where(call.any_in_block(misrounded), ON_GRID, NEAREST))
    return _Reading(codes, off_grid, scales, fit)
