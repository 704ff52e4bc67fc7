"""Rounding float64 values, which hold an adder's exact sums, to the grids of accumulators and outputs."""

from typing import Any

import ml_dtypes
import numpy as np

from fpsim.codec import encode
from fpsim.records.operands import FP8_OUTPUTS

TO_INTEGER = {"toward-zero": np.trunc, "down": np.floor, "nearest-even": np.rint}


def lead(x: np.ndarray) -> np.ndarray:
    """floor(log2|x|), for x that is finite and not zero."""
    return np.frexp(x)[1] - 1


def to_grid(x: np.ndarray, exponent: Any, rounding: str) -> np.ndarray:
    """x as a multiple of 2^exponent."""
    return np.ldexp(TO_INTEGER[rounding](np.ldexp(x, -exponent)), exponent)


def to_bits(x: np.ndarray, fraction_bits: int, min_exponent: int, rounding: str) -> np.ndarray:
    """x as a float with so many bits of fraction, and subnormals."""
    return to_grid(x, np.maximum(lead(x), min_exponent) - fraction_bits, rounding)


def to_output(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """One rounding to nearest even. FP8 saturates, and NaN is all ones but the sign, as on NVIDIA's GPUs."""
    x, nan = x.astype(np.float64, copy=False), np.isnan(x)
    if fmt := FP8_OUTPUTS.get(dtype.name):
        bits = encode(x, fmt)
        bits[nan] = fmt.nan_code if fmt.specials == "fnuz" else fmt.magnitude_mask
    else:
        info = ml_dtypes.finfo(dtype)
        bits = to_bits(x, info.nmant, info.minexp, "nearest-even").astype(dtype).view(f"i{dtype.itemsize}")
        bits[nan] = np.iinfo(bits.dtype).max
    return bits.view(dtype)


def sum_to_odd(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """x + y in float64. An inexact sum goes to its odd neighbour, which cannot be a tie when it is rounded again."""
    total = x + y
    from_y = total - x
    lost = (x - (total - from_y)) + (y - from_y)
    move = np.isfinite(total) & (lost != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(move, np.nextafter(total, np.copysign(np.inf, lost)), total)


def fused_multiply_add(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """x * y + z in float32, rounded once."""
    return sum_to_odd(x.astype(np.float64) * y, z.astype(np.float64)).astype(np.float32)
