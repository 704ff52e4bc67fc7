"""Holding a guess against the judged blocks of many calls."""

from collections.abc import Callable

import numpy as np

from fpsim.harness.core.findings import Cause
from fpsim.harness.ops.quantize.call import LEAST_NORMAL_SCALE, LEAST_SCALE, Quantization
from fpsim.harness.ops.quantize.laws import wrong_codes, wrong_scales

Calls = list[Quantization]
PerBlock = Callable[[Quantization], np.ndarray]

IGNORES_STATIC = Cause(
    "scale-dropped", "The caller's scales are ignored, and each block is scaled by its own amax.", "block-scale"
)


def pooled(calls: Calls, pick: PerBlock) -> np.ndarray:
    """One value for each judged block of each call."""
    return np.concatenate([np.broadcast_to(pick(call), call.block_amax.shape)[call.judged] for call in calls])


def codes_fit(calls: Calls, units: PerBlock) -> bool:
    """Whether every code is nearest to its element over its block's unit."""
    return not any((wrong_codes(call, units(call)) & call.spread(call.judged)).any() for call in calls)


def scales_fit(calls: Calls, ideal: PerBlock) -> bool:
    """Whether every scale is a lawful one for its ideal. The law allows any where that vanishes; a guess may not."""
    if calls[0].scheme.family == "nvfp4":
        stand_ins = np.unique(pooled(calls, lambda call: call.scales)[pooled(calls, ideal) <= LEAST_SCALE / 2])
        if np.count_nonzero(stand_ins > LEAST_NORMAL_SCALE) > 1 or (stand_ins > 1).any():
            return False
    return not any((wrong_scales(call, want := ideal(call)) & call.judged & (want > 0)).any() for call in calls)
