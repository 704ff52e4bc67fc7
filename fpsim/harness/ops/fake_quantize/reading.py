"""Reading codes and scales back from the values that a fake quantizer returned."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from fpsim.blocks import block_amax
from fpsim.codec import encode
from fpsim.golden.values import magnitudes
from fpsim.harness.core.bits import values_of
from fpsim.harness.ops.quantize.call import LEAST_NORMAL_SCALE, Quantization
from fpsim.harness.ops.quantize.laws import not_nearest
from fpsim.records import Quantized

# How well a scale explains a block: not at all; the values are codes times it; they are the nearest such.
OFF_GRID, ON_GRID, NEAREST = range(3)
# A wrong MX exponent is looked for this many binades above the lawful ones.
COARSER_BINADES = 6


@dataclass
class Reading:
    q: Quantized
    off_grid: np.ndarray
    fit: np.ndarray  # of each block


def read_back(call: Quantization, returned: np.ndarray) -> Reading:
    """`call` holds the reference's answer. A lawful reading is taken wherever there is one."""
    lawful = _best(call, returned, _lawful_scales(call))
    if (lawful.fit == NEAREST)[call.domain].all():
        return lawful
    readings = [_best(call, returned, [*_lawful_scales(call), *_implied_scales(call, returned)])]
    if call.scheme.two_level:
        unscaled = call.under(replace(call.q, global_scale=np.ones_like(call.q.global_scale)))
        readings.append(_best(unscaled, returned, _lawful_scales(unscaled)))
    # Wrong scales are believed only if they explain everything, since on a few blocks they fit by chance.
    if whole := next((reading for reading in readings if (reading.fit == NEAREST)[call.domain].all()), None):
        return whole
    return lawful if (lawful.fit > OFF_GRID)[call.domain].all() else max(lawful, *readings, key=lambda r: r.fit.sum())


def _lawful_scales(call: Quantization) -> list[np.ndarray]:
    ideal, scheme = call.ideal_scales, call.scheme
    if scheme.family == "fp8":
        return [call.scales]
    if scheme.family == "mx":
        floor_rule = np.ldexp(1.0, np.frexp(call.block_amax)[1] - 1 - scheme.element.max_exponent)
        return [call.scales, floor_rule, 2 * floor_rule]
    floored = np.maximum(ideal, LEAST_NORMAL_SCALE)
    return [ideal, ideal * (1 - call.scale_slack), ideal * (1 + call.scale_slack), floored, call.scales]


def _implied_scales(call: Quantization, returned: np.ndarray) -> Iterator[np.ndarray]:
    """Those under which each block's largest value is one of the top codes."""
    element = call.scheme.element
    largest = values_of(block_amax(returned, call.scheme)) / call.multiplier
    largest = np.where(largest > 0, largest, call.block_amax / call.multiplier)
    if call.scheme.family == "mx":
        floor_rule = np.ldexp(1.0, np.frexp(largest)[1] - 1 - element.max_exponent)
        yield from (floor_rule * 2**binades for binades in range(COARSER_BINADES))
    else:
        codes = magnitudes(element)[1:]
        yield from (largest / code for code in codes[codes <= call.recipe.element_max][::-1][:8])


def _best(call: Quantization, returned: np.ndarray, candidates: list[np.ndarray]) -> Reading:
    """For each block, the first of the scales that explain it best."""
    best = _under(call, returned, candidates[0])
    for scales in candidates[1:]:
        if (best.fit == NEAREST).all():
            break
        other = _under(call, returned, scales)
        blocks = other.fit > best.fit
        elements = call.spread(blocks)
        codes, stored = np.where(elements, other.q.codes, best.q.codes), np.where(blocks, other.q.scales, best.q.scales)
        off_grid = np.where(elements, other.off_grid, best.off_grid)
        best = Reading(replace(best.q, codes=codes, scales=stored), off_grid, np.maximum(best.fit, other.fit))
    return best


def _under(call: Quantization, returned: np.ndarray, scales: np.ndarray) -> Reading:
    element, scale_format, top = call.scheme.element, call.scheme.scale_format, call.recipe.element_max
    stored = np.asarray(scales, np.float32) if scale_format is None else encode(np.asarray(scales), scale_format)
    unit, values = call.spread(values_of(stored, scale_format) * call.multiplier), values_of(returned)
    limits = ml_dtypes.finfo(returned.dtype)

    def give(codes: np.ndarray) -> np.ndarray:
        """Whether these codes give the values, once their product is rounded to the dtype."""
        product = values_of(codes, element) * unit
        room = (call.code_slack + float(limits.eps) / 2) * np.abs(product) + float(limits.smallest_subnormal) / 2
        overflows = (np.abs(product) > float(limits.max)) & (values == product * np.inf)
        return (np.abs(values - product) <= room) | overflows

    exact = np.clip(np.nan_to_num(call.wide / unit), -top, top)
    codes = encode(exact, element)
    codes = np.where(give(codes), codes, encode(np.nan_to_num(values / unit), element))
    off_grid = ~give(codes)
    misrounded = not_nearest(codes, exact, element, call.code_slack) & (unit != 0)
    fit = np.select([call.any_in_block(off_grid), call.any_in_block(misrounded)], [OFF_GRID, ON_GRID], NEAREST)
    return Reading(replace(call.q, codes=codes, scales=stored), off_grid, fit)
