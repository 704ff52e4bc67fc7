"""IEEE 754 on bit patterns. A result that is rounded twice is first rounded to odd, which makes that harmless."""

from fractions import Fraction
from math import inf, isfinite

import ml_dtypes
import numpy as np

from fpsim.emulator.operands import U32, U64, storage

F32, F64 = np.dtype("f4"), np.dtype("f8")
FLOATS: dict[str, np.dtype] = {"f16": np.dtype("f2"), "bf16": np.dtype(ml_dtypes.bfloat16), "f32": F32, "f64": F64}
_LEAST_NORMAL = {kind: float(ml_dtypes.finfo(dtype).smallest_normal) for kind, dtype in FLOATS.items()}


def sign_bit(bits: np.ndarray) -> np.integer:
    return bits.dtype.type(1 << 8 * bits.itemsize - 1)


def has_nan(values: np.ndarray) -> bool:
    largest = values.max()
    return bool(largest != largest)


def value_of(bits: np.ndarray, kind: str, flush: object = False) -> np.ndarray:
    """As float32, or as float64 for f64. With `flush`, a subnormal is a zero of its sign."""
    if kind == "bf16":
        values = (bits.astype(U32) << 16).view(F32)
    else:
        values = bits.view(FLOATS[kind]).astype(F64 if kind == "f64" else F32, copy=False)
    return np.where(np.abs(values) < _LEAST_NORMAL[kind], values * 0, values) if flush else values


def bits_of(values: np.ndarray, kind: str, mode: str = "rn", flush: object = False) -> np.ndarray:
    """`values` are exact, or rounded to odd. Below 64 bits every NaN becomes NVIDIA's: positive, and all ones."""
    source = values
    if kind == "bf16" and values.dtype == F64:  # ml_dtypes would round to float32 on the way
        source = _to_odd(near := values.astype(F32), values - near)
    nearest = source.astype(FLOATS[kind], copy=False)
    bits = nearest.view(storage(kind))
    if mode != "rn":
        away = np.zeros(1, bool) if mode == "rz" else np.signbit(values) == (mode == "rm")
        magnitude = np.abs(nearest.astype(F64))
        bits = bits + (away & (magnitude < np.abs(values))) - (~away & (magnitude > np.abs(values)))
    if flush:
        bits = np.where(value_of(bits, kind, flush) == 0, bits & sign_bit(bits), bits)
    return np.where(np.isnan(values), ~sign_bit(bits), bits) if kind != "f64" and has_nan(values) else bits


def _to_odd(nearest: np.ndarray, error: np.ndarray) -> np.ndarray:
    bits = nearest.view(f"i{nearest.itemsize}")
    overshot = np.signbit(error) != np.signbit(nearest)
    return np.where((error != 0) & np.isfinite(nearest), (bits - overshot) | 1, bits).view(nearest.dtype)


def odd_sum(a: np.ndarray, b: np.ndarray, mode: str = "rn") -> np.ndarray:
    """The sum of float64s, rounded to odd. `mode` decides only the sign of an exact zero."""
    if mode == "rm":
        return -odd_sum(-a, -b)
    total = a + b
    b_part = total - a
    error = (a - (total - b_part)) + (b - b_part)
    return _to_odd(total, error) if error.any() else total


def fused(a: np.ndarray, b: np.ndarray, c: np.ndarray, kind: str, mode: str) -> np.ndarray:
    """a * b + c, ready for `bits_of`."""
    if kind == "f64":
        return np.frompyfunc(_fused_doubles, 3, 1)(a, b, c).astype(F64)
    product = np.multiply(a, b, dtype=F64)  # exact
    if (kind, mode) != ("f32", "rn"):
        return odd_sum(product, c.astype(F64), mode)
    # Rounding to float64 first can matter only if it lands on a float32 tie. In a tie, subnormal or not, the
    # low 28 bits are zero; and in a normal one the next is set.
    total = product + c
    low_bits = total.view(U64).astype(U32) << 3
    doubtful = (low_bits == 1 << 31) | ((low_bits == 0) & (np.abs(total) < _LEAST_NORMAL["f32"]) & (total != 0))
    if (lanes := np.flatnonzero(doubtful)).size:
        product, c = np.broadcast_arrays(product, c)
        total[lanes] = odd_sum(product[lanes], c[lanes].astype(F64))
    return total.astype(F32)


def _fused_doubles(a: float, b: float, c: float) -> float:
    if not (isfinite(a) and isfinite(b)):
        return a * b + c
    if not isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact) if exact else a * b + c
    except OverflowError:
        return inf if exact > 0 else -inf
