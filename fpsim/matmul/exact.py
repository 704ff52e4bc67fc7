"""The true sum, rounded once.

Each row is cut into slices of integers so short that float64 multiplies and sums them without error, in any order and
so on BLAS. A float64 estimate from those sums settles the rounding of nearly every output; Python's integers settle
the rest, which are the ties and the deep cancellations.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from math import copysign, ldexp
from typing import Any

import numpy as np

from fpsim.matmul.rounding import to_output

# Above the estimate's relative error: one rounding for each of under 500 levels, and a few in the epilogue.
ESTIMATE_ERROR = 2.0**-44


def slice_bits(k: int) -> int:
    return (53 - k.bit_length()) // 2


class Sliced:
    """Rows of values times a float32 `factor` each. A row is the sum of slices[i] * 2^(top - (i + 1) * bits)."""

    def __init__(self, values: np.ndarray, factor: Any = 1.0) -> None:
        factor = np.broadcast_to(factor, len(values)).astype(np.float64)
        finite = np.isfinite(values) & np.isfinite(factor)[:, None]
        self.values, self.given_factor, self.all_finite = values, factor, bool(finite.all())
        self.factor = np.where(np.isfinite(factor), factor, 0)
        self.bits = slice_bits(values.shape[1])
        rest = np.where(finite, values, 0)
        self.top = np.frexp(np.abs(rest).max(axis=1, initial=0))[1]
        rest *= np.ldexp(1.0, -self.top)[:, None]
        self.slices: list[np.ndarray] = []
        while rest.any() or not self.slices:
            rest *= 2.0**self.bits
            self.slices.append(np.trunc(rest))
            rest -= self.slices[-1]

    def with_specials(self) -> np.ndarray:
        return self.values * self.given_factor[:, None]


@dataclass(frozen=True)
class Pairing:
    """Which rows of a meet which rows of b."""

    contract: Callable[[np.ndarray, np.ndarray], np.ndarray]
    spread: Callable[[np.ndarray], np.ndarray]  # one value a row of a, laid out as the results are


EVERY_PAIR = Pairing(lambda a, b: a @ b.T, lambda per_row: per_row[:, None])
ROW_BY_ROW = Pairing(np.vecdot, lambda per_row: per_row)


def exact_sums(
    a: Sliced,
    b: Sliced,
    pairing: Pairing,
    addend: np.ndarray,
    dtype: np.dtype,
    divisor: float = 1,
    gain: float = 1,
    alpha: Any = 1.0,
) -> np.ndarray:
    """gain * (alpha * a . b / divisor + addend), rounded once to `dtype`. `alpha` broadcasts as `addend` does."""
    levels: dict[int, Any] = defaultdict(int)
    for i, left in enumerate(a.slices):
        for j, right in enumerate(b.slices):
            levels[i + j] += pairing.contract(left, right).astype(np.int64)
    weight = np.ldexp(pairing.spread(a.factor) * b.factor, pairing.spread(a.top) + b.top - 2 * a.bits)
    addend, alpha = (np.broadcast_to(np.asarray(part, np.float64), weight.shape) for part in (addend, alpha))

    total, magnitude = np.zeros(weight.shape), np.zeros(weight.shape)
    for depth, level in levels.items():
        part = level * 2.0 ** (-depth * a.bits)
        total += part
        magnitude += np.abs(part)
    estimate = gain * (total * weight * alpha / divisor + addend) + 0.0
    if not (a.all_finite and b.all_finite):
        special = pairing.contract(a.with_specials(), b.with_specials())
        estimate = np.where(np.isfinite(special), estimate, special * alpha + addend)
    error = ESTIMATE_ERROR * gain * (magnitude * np.abs(weight * alpha) / divisor + np.abs(addend))
    error[~np.isfinite(estimate)] = 0

    low, high = to_output(estimate - error, dtype), to_output(estimate + error, dtype)
    unsure = np.nonzero(low.view(f"u{dtype.itemsize}") != high.view(f"u{dtype.itemsize}"))
    deepest = max(levels)
    integers: Any = sum(level[unsure].astype(object) << (deepest - depth) * a.bits for depth, level in levels.items())
    cases = zip(integers, *(part[unsure].tolist() for part in (weight, alpha, addend)), strict=True)
    odd = [_rounded_to_odd(n, deepest * a.bits, w, f, c, divisor, gain) for n, w, f, c in cases]
    low[unsure] = to_output(np.array(odd, np.float64), dtype)
    return low


def _rounded_to_odd(
    integer: int, shift: int, weight: float, alpha: float, addend: float, divisor: float, gain: float
) -> float:
    """gain * (integer / 2^shift * weight * alpha / divisor + addend) to 50 bits, the last set if any beyond are."""
    (w, w_under), (d, d_under) = weight.as_integer_ratio(), divisor.as_integer_ratio()
    (c, c_under), (g, g_under) = addend.as_integer_ratio(), gain.as_integer_ratio()
    f, f_under = alpha.as_integer_ratio()
    under = w_under * f_under * d << shift
    over, under = g * (integer * w * f * d_under * c_under + c * under), under * c_under * g_under
    exponent = over.bit_length() - under.bit_length() - 50
    steps, rest = divmod(abs(over) << max(-exponent, 0), under << max(exponent, 0))
    return copysign(ldexp(steps | (rest != 0), exponent), -1 if over < 0 else 1)
