"""The largest magnitude of a whole tensor."""

from typing import Any

import numpy as np
from numba.types import float32, int32

from fastpath.cpu import pool
from fastpath.cpu.arrays import as_floats, source, to_torch
from fastpath.cpu.floats import BFLOAT16, FLOAT16, INFINITY, fold_maximum, magnitude_bits, widen
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes, Memory, maximum, where
from fastpath.cpu.tracing import traced
from fpsim.records.arguments import is_torch

STEP = 64
_INFINITIES = {float32: INFINITY, BFLOAT16: INFINITY >> 16, FLOAT16: 0x7C00}


def amax(x: Any) -> Any:
    """The largest finite magnitude, as a float32 of shape (); 0 if there is none."""
    largest = np.asarray(largest_magnitude(source(as_floats(x, cast=False)), finite_only=True), np.float32)
    return to_torch(largest) if is_torch(x) else largest


def largest_magnitude(flat: np.ndarray, *, finite_only: bool) -> float:
    """Infinity stands for NaN too."""
    return max(pool.run(_largest, flat.size, 1, flat, finite_only))


@traced
def _magnitudes(x: Memory, finite_only: Lanes, at: Lanes, stop: Lanes) -> Lanes:
    bits, infinity = magnitude_bits(x.load(at, STEP, stop)), _INFINITIES[x.dtype]
    return where(bits < infinity, bits, (1 - finite_only.to(int32)) * infinity)


@traced
def _larger(a: Lanes, b: Lanes) -> Lanes:
    return maximum(a, b)


@traced
def _largest_lane(x: Memory, bits: Lanes) -> Lanes:
    return widen(fold_maximum(bits, STEP).view(x.dtype)).first()


@kernel
def _largest(x: Any, finite_only: bool, start: int, stop: int) -> Any:
    largest = _magnitudes(x, finite_only, start, stop)
    for at in range(start + STEP, stop, STEP):
        largest = _larger(largest, _magnitudes(x, finite_only, at, stop))
    return _largest_lane(x, largest)
