"""Naming the fault in a quantizer whose global scale is wrong."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np

from fpsim.blocks import whole_blocks
from fpsim.harness.core.exhibits import number
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.core.severity import MAJOR
from fpsim.harness.hypotheses import first_fit
from fpsim.harness.hypotheses.amax_windows import amax_windows
from fpsim.harness.hypotheses.patterns import LOW_BITS
from fpsim.harness.hypotheses.powers import misuse
from fpsim.harness.ops.quantize import laws
from fpsim.harness.ops.quantize.call import LEAST_SCALE, Quantization
from fpsim.harness.ops.quantize.diagnosis.evidence import Calls, scales_fit
from fpsim.records import SCHEMES

# Floors and epsilons on a global scale lie below float16's least normal.
SMALL = 2.0**-14
# A wrong constant gives one ratio but for float32's roundings; a narrow type gives many.
SAME_RATIO = 2.0**-21


def global_scale_cause(calls: Calls) -> Cause:
    failing = [call for call in calls if laws.global_scale(call, call.judged).any()]
    span = calls[0].recipe.span
    got, right = np.concatenate([_stored_and_right(call) for call in failing], axis=1)

    def near(one: np.ndarray, other: np.ndarray | float) -> bool:
        return bool(np.allclose(one, other, rtol=2 * LOW_BITS, atol=0))

    if (got == 1).all() and scales_fit(failing, lambda call: call.ideal_scales):
        sentence = "The global scale stays at 1, so the E4M3 block scales carry the whole magnitude, and tensors below"
        return Cause("zero-collapse", f"{sentence} about {number(3 * LEAST_SCALE)} round to zero.", severity=MAJOR)
    if scales_fit(failing, lambda call: call.block_amax / (6 * call.right_multiplier)):
        for power in (0, -1, 2):
            if near(got, right**power):
                return misuse("global scale", power, "the returned global scale")
    if near(got, 1 / right):
        sentence = "The global scale is inverted: a multiplier and a divisor are confused."
        return Cause("scale-misapplied", sentence, "global-scale")
    if all(call.given is not None and near(call.multiplier * span, call.shared_amax) for call in failing):
        sentence = "The caller's global scale is ignored, and one from the tensor's amax is used."
        return Cause("scale-dropped", sentence, "global-scale")
    if calls[0].scheme.global_per_row and all(near(call.multiplier * span, call.tensor_amax) for call in failing):
        return Cause("scale-shared", "Every row gets the global scale of the whole tensor, in place of its own.")
    ratio = got[0] / right[0]
    scaled = f"The global scale is {ratio:.5g} times what it should be (amax/{span}, or the caller's)."
    if not (far := np.abs(got / right - 1) > LOW_BITS).any():
        if np.unique(np.frexp(right)[0]).size > 2 and np.allclose(got / right, ratio, rtol=SAME_RATIO, atol=0):
            return Cause("scale-misapplied", scaled, "global-scale")
        return Cause(
            "operation-order", "The global scale is off in its low bits, as when it passes through a narrow type."
        )
    spared = not far.all() or any(call.given is None and call not in failing for call in calls)
    if spared and (right[far] < SMALL).all() and ((got > right) | (got == 0))[far].any():
        sentence = f"Global scales of up to {right[far].max():.3g} are far off, as under a floor or in a narrow type"
        return Cause("zero-collapse", f"{sentence}, so small tensors are lost.")
    if cause := _wrong_window(failing):
        return cause
    if near(got / right, ratio):
        return Cause("scale-misapplied", scaled, "global-scale")
    return unclassified(f"The global scale is neither amax/{span} nor the caller's")


def _stored_and_right(call: Quantization) -> np.ndarray:
    if call.scheme.global_per_row:
        rows = call.judged.any(axis=-1, keepdims=True)
        return np.array([np.broadcast_to(g, rows.shape)[rows] for g in (call.multiplier, call.right_multiplier)])
    return np.array([[np.max(call.multiplier)], [np.max(call.right_multiplier)]])


def _wrong_window(failing: Calls) -> Cause | None:
    calls = [call.whole or call for call in failing]
    # A kernel pads a short block in its own way, which a window cannot predict.
    calls = [call for call in calls if whole_blocks(call.scheme, call.x.shape) == call.x.shape] or calls
    if any(call.given is not None for call in calls) or not any(call.multiplier.any() for call in calls):
        return None
    tensors = [call.x.astype(np.float32) for call in calls]
    maxima = [call.multiplier * call.recipe.span for call in calls]
    missed = [np.abs(x) > top * (1 + 2 * call.scale_slack) for x, top, call in zip(tensors, maxima, calls, strict=True)]
    by_row = calls[0].scheme.global_per_row
    whole_tensor = replace(SCHEMES["nvfp4"], block=(1 if by_row else None, None))

    def fits(amax_of: Callable[[np.ndarray], np.ndarray]) -> bool:
        predicted = (amax_of(x).max(axis=-1, keepdims=True) if by_row else amax_of(x).max() for x in tensors)
        pairs = zip(predicted, maxima, calls, strict=True)
        return all(np.all(abs(amax - top) <= 2 * call.scale_slack * top) for amax, top, call in pairs)

    # The tensor's maximum may be taken directly, or over those of the blocks.
    windows = (amax_windows(scheme, missed, "The global scale follows") for scheme in (whole_tensor, calls[0].scheme))
    return first_fit(chain.from_iterable(windows), fits)
