"""A quantizer's laws, on an interval. Each marks the elements that break it."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from fpsim.blocks import block_amax
from fpsim.dialects import dialect_of
from fpsim.dialects.base import Dialect
from fpsim.golden.tensors import BF16, F32
from fpsim.harness.core.bits import values_of
from fpsim.harness.hypotheses.patterns import is_power_of_two
from fpsim.harness.ops.fused.call import FusedCall
from fpsim.harness.ops.fused.intervals import Interval, Tolerance
from fpsim.harness.ops.quantize.call import EPSILON, LEAST_SCALE, NARROW_EPSILON
from fpsim.harness.ops.quantize.laws import not_nearest
from fpsim.producers import Formula

# Below this amax, a kernel of no declared dialect may have a floor of its own.
LARGEST_FLOOR = 2.0**-13
# A dialect that searches may scale a block's amax to 4 in place of 6.
SEARCHED = 1.5


def _dialects(call: FusedCall) -> Iterator[Dialect]:
    """A dialect that rounds to its input's dtype may see the kernel's, or float32."""
    return (dialect_of(recipe, dtype) for recipe in call.dialects for dtype in {call.dtype, F32})


def _maxima(call: FusedCall, interval: Interval) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that each block's amax can be."""
    scheme, room = call.answer.scheme, EPSILON + call.slack
    return block_amax(interval.least * (1 - room), scheme), block_amax(interval.most * (1 + room), scheme)


def _hull(values: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    stacked = np.array(list(values), np.float64)
    return np.fmin.reduce(stacked), np.fmax.reduce(stacked)


def scale_range(call: FusedCall, interval: Interval) -> tuple[np.ndarray, np.ndarray]:
    """The least and the largest lawful scale of each block, under the stored global scale."""
    answer, recipe = call.answer, call.answer.recipe
    if answer.static is not None:
        return (given := values_of(answer.static, recipe.scheme.scale_format)), given
    least, most = _maxima(call, interval)
    # Such a block may be all zeros, and dialects have stand-ins for its scale.
    free = answer.ideal_for(least) <= (LEAST_SCALE / 2 * (1 + EPSILON) if recipe.scheme.family == "nvfp4" else 0)
    if len(call.dialects) > 1:
        most = np.maximum(most, LARGEST_FLOOR)
    if recipe.facts.searches:
        most = most * np.float32(SEARCHED)
    stored = np.asarray(1 if call.q.global_scale is None else call.q.global_scale, F32)
    stored = stored.reshape(answer.multiplier.shape)
    ends = [np.clip(amax, recipe.floor or 0, recipe.bound or np.inf).astype(F32) for amax in (least, most)]
    low, high = _hull(d.scale_value(d.stored_scale(amax, stored)) for d in _dialects(call) for amax in ends)
    return np.where(free, 0, low), np.where(free & ~answer.any_in_block(answer.elements != 0), np.inf, high)


def judged_blocks(call: FusedCall, interval: Interval) -> np.ndarray:
    """Only the first law speaks of a block that is not finite: one cause, one finding."""
    return ~call.answer.any_in_block(~np.isfinite(call.answer.values + interval.low + interval.high))


def finite(call: FusedCall, interval: Interval) -> np.ndarray:
    answer, unknown = call.answer, ~np.isfinite(interval.low + interval.high)
    lost = ~np.isfinite(answer.values)
    return lost & ~answer.spread(answer.any_in_block(unknown)) if unknown.any() else lost


def global_scale(call: FusedCall, interval: Interval) -> np.ndarray:
    answer, stored = call.answer, call.q.global_scale
    if stored is None:
        return np.zeros(answer.x.shape, bool)
    if answer.given is not None:
        right = stored == answer.given
    else:
        axis = -1 if answer.scheme.global_per_row else None
        least, most = (np.asarray(amax.max(axis=axis)) for amax in _maxima(call, interval))
        low, high = _hull(dialect.global_scale(amax) for dialect in _dialects(call) for amax in (least, most))
        right = ((low <= stored) & (stored <= high)) | ~(least > 0)
    return answer.spread(~np.reshape(right, answer.multiplier.shape) & judged_blocks(call, interval))


def block_scale(call: FusedCall, interval: Interval) -> np.ndarray:
    answer, (low, high) = call.answer, scale_range(call, interval)
    right = (low <= answer.scales) & (answer.scales <= high)
    if answer.recipe.facts.power_of_two:
        right &= is_power_of_two(answer.scales) | (answer.scales == 0)
    return answer.spread(~right & judged_blocks(call, interval))


def scaled(call: FusedCall, interval: Interval) -> tuple[np.ndarray, np.ndarray]:
    """The interval's ends in units of the kernel's own scales, ready to be rounded."""
    unit, top = call.answer.unit, call.answer.recipe.element_max
    return np.clip(interval.low / unit, -top, top), np.clip(interval.high / unit, -top, top)


def nearest_codes(call: FusedCall, interval: Interval) -> np.ndarray:
    """Under a zero scale any code will do."""
    answer = call.answer
    slack = EPSILON + call.slack + (NARROW_EPSILON[call.dtype.name] if answer.recipe.facts.narrows_elements else 0)
    closest = np.clip(answer.elements, *scaled(call, interval))
    wrong = not_nearest(call.q.codes, closest, answer.scheme.element, slack)
    return wrong & answer.spread((answer.scales != 0) & judged_blocks(call, interval))


LAWS: dict[str, Callable[[FusedCall, Interval], np.ndarray]] = {
    "finite": finite,
    "global-scale": global_scale,
    "block-scale": block_scale,
    "nearest-codes": nearest_codes,
}


def broken_laws(call: FusedCall, interval: Interval) -> dict[str, np.ndarray]:
    return {name: wrong for name, law in LAWS.items() if (wrong := law(call, interval)).any()}


def holds(call: FusedCall, interval: Interval) -> bool:
    """Whether the finite part of the answer is a lawful one."""
    return not any(law(call, interval).any() for law in (nearest_codes, block_scale, global_scale))


def fits(calls: Iterable[FusedCall], tolerance: Tolerance, formula: Formula) -> bool:
    return all(holds(call, tolerance(formula, call)) for call in calls)


def wrong_residual(call: FusedCall) -> np.ndarray:
    """The sum is one addition and one rounding, so it is held to its bits. float32 may carry bfloat16's."""
    got, exact = call.outputs["residual"], call.operands["x"] + call.operands["residual"]
    dtypes = {got.dtype, call.dtype, BF16} if got.itemsize > 2 else {got.dtype}
    wrong = ((values_of(got) != values_of(exact.astype(F32).astype(dtype))) & np.isfinite(exact) for dtype in dtypes)
    return min(wrong, key=np.count_nonzero)
