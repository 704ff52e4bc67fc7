"""The hardware models. Values are float64, which holds every product and aligned sum exactly; axis 0 runs along K."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.codec import code_values
from fpsim.matmul.rounding import TO_INTEGER, lead, to_bits, to_grid
from fpsim.matmul.rows import Rows
from fpsim.records import Unit

# The exponent of a zero: so low that it never sets the alignment, whatever is added to it.
DEAD = -10_000
MIN_EXPONENT = {"float32": -126, "float16": -14}


@dataclass(frozen=True)
class Terms:
    """Exact values, and the exponents that they are aligned by. 1.5 * 1.5 has exponent 0: nothing is renormalised."""

    values: np.ndarray
    exponents: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, min_exponent: int) -> "Terms":
        values = values.astype(np.float64, order="C")
        return cls(values, np.where(values == 0, DEAD, np.maximum(lead(values), min_exponent)))

    def __mul__(self, other: "Terms") -> "Terms":
        return Terms(self.values * other.values, self.exponents + other.exponents)

    def __getitem__(self, index: Any) -> "Terms":
        return Terms(self.values[index], self.exponents[index])

    def top(self, least: int) -> np.ndarray:
        return self.exponents.max(axis=0, initial=least)

    def aligned_sum(self, exponent: np.ndarray, truncation: str) -> np.ndarray:
        steps = self.values * np.ldexp(1.0, -exponent)
        return np.ldexp(TO_INTEGER[truncation](steps, out=steps).sum(axis=0), exponent)


def _factors(rows: Rows, ks: np.ndarray, unit: Unit) -> Terms:
    values = np.moveaxis(code_values(rows.format).take(rows.codes[..., ks]), -1, 0)
    terms = Terms.of(values, MIN_EXPONENT["float16"] if unit.family == "widened" else rows.format.min_exponent)
    if unit.term > 1:
        terms = Terms(terms.values, np.where(values == 0, DEAD, 0).astype(np.int32))
    if rows.scales is None or rows.scale_format is None:
        return terms
    # The instruction's scales are unsigned: it does not read bit 7 of an E4M3 scale.
    scales = code_values(rows.scale_format).take(rows.scales[..., ks // rows.block] & rows.scale_format.magnitude_mask)
    return terms * Terms.of(np.moveaxis(scales, -1, 0), rows.scale_format.min_exponent)


def _result(total: np.ndarray, unit: Unit, accumulator: str) -> np.ndarray:
    if accumulator == "float32":
        total = to_bits(total, unit.sum_bits, MIN_EXPONENT[accumulator], unit.rounding)
    return total.astype(accumulator) + 0  # every zero is +0


def _fused(products: Terms, c: np.ndarray, unit: Unit, accumulator: str) -> np.ndarray:
    if unit.term > 1:
        starts = np.arange(0, len(products.values), unit.term)
        products = Terms(np.add.reduceat(products.values, starts), np.maximum.reduceat(products.exponents, starts))
    least = unit.min_exponent if accumulator == "float32" else unit.min_exponent_float16
    assert least is not None
    addend = Terms.of(c, MIN_EXPONENT[accumulator])
    grid = np.maximum(products.top(least), addend.exponents) - unit.alignment_bits
    total = products.aligned_sum(grid, unit.truncation) + to_grid(addend.values, grid, unit.truncation)
    return _result(total, unit, accumulator)


def _widened(products: Terms, c: np.ndarray, unit: Unit, accumulator: str) -> np.ndarray:
    """The compiler's stand-in for an FP8 instruction: two float16 ones from zero, then an ordinary add."""
    first = np.arange(len(products.values)) % 4 < 2
    half = _fused(products[first], np.zeros_like(c), unit, accumulator)
    return c + _fused(products[~first], half, unit, accumulator)


def _even_odd(products: Terms, c: np.ndarray, unit: Unit, accumulator: str) -> np.ndarray:
    """CDNA3 sums the even and the odd products apart, and joins them and c in two's complement."""
    bits, least = unit.alignment_bits, unit.min_exponent
    top = products.top(least)
    even, odd = (half.aligned_sum(half.top(least) - bits, unit.truncation) for half in (products[::2], products[1::2]))
    total = to_grid(even, top - bits, "down") + to_grid(odd, top - bits, "down")
    addend = Terms.of(c, MIN_EXPONENT[accumulator])
    top = np.maximum(top, addend.exponents)
    too_small = np.isfinite(c) & (addend.exponents < top - bits - 1)
    total = to_grid(total, top - bits - 8, "down") + np.where(too_small, 0, to_grid(addend.values, top - bits, "down"))
    return _result(to_bits(total, bits + 7, MIN_EXPONENT[accumulator], "down"), unit, accumulator)


_STEPS = {"fused": _fused, "widened": _widened, "even-odd": _even_odd}


def _runs(ks: np.ndarray, length: int) -> Iterator[np.ndarray]:
    return (ks[start : start + length] for start in range(0, len(ks), length))


def chain(a: Rows, b: Rows, ks: np.ndarray, c: np.ndarray, unit: Unit) -> np.ndarray:
    """The unit's sum of c and the products at `ks`, a group at a time. The accumulator has c's dtype."""
    for group in _runs(ks, unit.group):
        c = _STEPS[unit.family](_factors(a, group, unit) * _factors(b, group, unit), c, unit, c.dtype.name)
    return c


def accumulate(a: Rows, b: Rows, ks: np.ndarray, c: np.ndarray, unit: Unit, promote_every: int | None) -> np.ndarray:
    """`chain`, restarted from zero wherever a kernel takes its result out to add it in float32."""
    zero = np.zeros_like(c)
    if a.scales is not None and b.scales is not None and a.scale_format is None:
        blocks, starts = np.unique(ks // a.block, return_index=True)
        for block, run in zip(blocks, np.split(ks, starts[1:]), strict=False):
            c = c + (chain(a, b, run, zero, unit) * a.scales[..., block]) * b.scales[..., block]
        return c
    if promote_every is None:
        return chain(a, b, ks, c, unit)
    return sum((chain(a, b, run, zero, unit) for run in _runs(ks, promote_every)), c)


def split(k: int, parts: int, unit: Unit) -> list[np.ndarray]:
    """The indices that each part of a split-K product sums. Empty parts are left out."""
    tile, tiles = np.arange(k) // unit.split_tile, max(-(-k // unit.split_tile), 1)
    part = tile % min(parts, tiles) if unit.split_order == "interleaved" else tile // -(-tiles // parts)
    order = np.argsort(part, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(part[order])) + 1)
