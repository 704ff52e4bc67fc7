"""The floating-point instructions whose bits the ISA fixes."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from fpsim.emulator.ieee import F64, bits_of, fused, has_nan, odd_sum, sign_bit, value_of
from fpsim.emulator.instructions.table import FLOAT, Run, by_halves, elementwise, instruction

_OPERATIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}


def clamped(values: np.ndarray, clamp: str | None) -> np.ndarray:
    """`sat` clamps to [0, 1], and makes NaN zero. `relu` makes negative numbers zero."""
    if clamp == "sat":
        return np.where(values > 0, np.minimum(values, 1), 0)
    return np.where(values <= 0, 0, values) if clamp == "relu" else values


def _on_values(function: Callable[..., np.ndarray], kind: str, flush: str | None, mode: str = "rn") -> Run:
    scalar = kind.removesuffix("x2")

    def on_bits(*sources: np.ndarray) -> np.ndarray:
        return bits_of(function(*[value_of(bits, scalar, flush) for bits in sources]), scalar, mode, flush)

    return elementwise(by_halves(on_bits, kind), kind)


@instruction(rf"(add|sub|mul)(?:\.(r[nzmp]))?(\.ftz)?(?:\.(sat))?\.{FLOAT}")
@instruction(rf"(fma|mad|div|rcp|sqrt)\.(r[nzmp])(\.ftz)?(?:\.(sat|relu))?\.{FLOAT}")
def _rounded(name: str, rounding: str | None, flush: str | None, clamp: str | None, kind: str) -> Run | None:
    mode = rounding or "rn"
    if kind == "f64" and mode != "rn":
        return None

    def compute(*values: np.ndarray) -> np.ndarray:
        if name in ("fma", "mad"):
            a, b, c = values
            return fused(a, b, c, kind.removesuffix("x2"), mode)
        if mode == "rn":  # float32 is over twice as precise as a 16-bit float, so rounding twice is harmless
            return _OPERATIONS[name](*values)
        wide = [each.astype(F64) for each in values]
        if name in ("add", "sub"):
            return odd_sum(wide[0], wide[1] if name == "add" else -wide[1], mode)
        return _OPERATIONS[name](*wide)  # in float64 this is a float32 only if it is exact

    return _on_values(lambda *values: clamped(compute(*values), clamp), kind, flush, mode)


@instruction(rf"(abs|neg)(\.ftz)?\.{FLOAT}")
def _change_sign(name: str, flush: str | None, kind: str) -> Run:
    """The ISA does not say which NaN comes out, so a kernel must not count on its sign."""
    return _on_values(np.abs if name == "abs" else np.negative, kind, flush)


@instruction(r"copysign\.(f32|f64)")
def _copy_sign(kind: str) -> Run:
    return elementwise(lambda sign, magnitude: sign & sign_bit(sign) | magnitude & ~sign_bit(sign), kind)


def extreme(name: str, keeps_nan: object) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """`min` or `max` of two floats. -0 is less than +0."""
    pick, merge_signs = (np.minimum, np.bitwise_or) if name == "min" else (np.maximum, np.bitwise_and)

    def of_two(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        best = pick(a, b)
        if (zeros := (a == 0) & (b == 0)).any():
            unsigned = f"u{a.itemsize}"
            best = np.where(zeros, merge_signs(a.view(unsigned), b.view(unsigned)).view(a.dtype), best)
        if not keeps_nan and has_nan(best):
            best = np.where(np.isnan(a), b, np.where(np.isnan(b), a, best))
        return best

    return of_two


@instruction(rf"(min|max)(\.ftz)?(\.NaN)?(\.xorsign)?(\.abs)?\.{FLOAT}")
def _extreme(
    name: str, flush: str | None, nan: str | None, xor_sign: str | None, absolute: str | None, kind: str
) -> Run:
    of_two = extreme(name, nan)

    def compute(*values: np.ndarray) -> np.ndarray:
        best = reduce(of_two, map(np.abs, values) if absolute else values)
        return np.where(np.signbit(values[0]) != np.signbit(values[1]), -best, best) if xor_sign else best

    return _on_values(compute, kind, flush)
