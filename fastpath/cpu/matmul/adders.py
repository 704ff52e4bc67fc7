"""One instruction of a matrix unit, for LANES outputs at once.

Everything is float64, which holds the aligned sums exactly. An exponent e travels as the weight 2^e, and a zero has
weight 0, so that multiplying weights adds exponents and every loop over lanes vectorises.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from fastpath.cpu.jit import kernel
from fpsim.records.units import FAMILIES, UNIT_ROUNDINGS, Unit

LANES = 64
SCRATCH_ROWS = 6
FUSED, WIDENED = FAMILIES.index("fused"), FAMILIES.index("widened")
TOWARD_ZERO, DOWN, NEAREST = map(UNIT_ROUNDINGS.index, ("toward-zero", "down", "nearest-even"))
# Stands for the weight of an infinity or a NaN, which then passes through the sums as itself.
HUGE_WEIGHT = 2.0**600


class Adder(NamedTuple):
    """A unit and its accumulator, as numbers that a kernel can take."""

    family: Any
    group: Any
    term: Any
    truncation: Any
    step: Any  # the alignment grid's spacing under a weight of 1
    least_weight: Any
    rounding: Any
    sum_step: Any
    full_step: Any  # of the accumulator's own format
    least_normal: Any
    overflow: Any


def adder_of(unit: Unit, accumulator: np.dtype) -> Adder:
    info = np.finfo(accumulator)
    least, rounding, sum_bits = unit.min_exponent, UNIT_ROUNDINGS.index(unit.rounding), unit.sum_bits
    if accumulator == np.float16 and unit.min_exponent_float16 is not None:
        least, rounding, sum_bits = unit.min_exponent_float16, NEAREST, info.nmant
    return Adder(
        family=FAMILIES.index(unit.family),
        group=unit.group,
        term=unit.term,
        truncation=UNIT_ROUNDINGS.index(unit.truncation),
        step=2.0**-unit.alignment_bits,
        least_weight=2.0**least,
        rounding=rounding,
        sum_step=2.0**-sum_bits,
        full_step=2.0**-info.nmant,
        least_normal=2.0**info.minexp,
        overflow=2.0**info.maxexp,
    )


_inline = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_inline
def _larger(x: float, y: float) -> float:
    return x if x > y else y


@_inline
def _integer(x: float, rounding: int) -> float:
    return np.trunc(x) if rounding == TOWARD_ZERO else np.floor(x) if rounding == DOWN else np.rint(x)


@_inline
def _multiple(x: float, spacing: float, rounding: int) -> float:
    return _integer(x / spacing, rounding) * spacing


@_inline
def _weight(x: float, least_normal: float) -> float:
    binade = np.int64(np.float64(x).view(np.int64) & (0x7FF << 52)).view(np.float64)
    return _larger(binade if binade < HUGE_WEIGHT else HUGE_WEIGHT, least_normal)


@kernel
def _store(total: Any, acc: Any, step: float, rounding: int, adder: Adder) -> None:
    for lane in range(LANES):
        x = _multiple(total[lane], _weight(total[lane], adder.least_normal) * step, rounding)
        acc[lane] = x * np.inf if abs(x) >= adder.overflow else x + 0.0


@kernel
def _align(a: Any, b: Any, start: int, stop: int, top: Any, total: Any, scratch: Any, adder: Adder) -> None:
    """Raise `top` to the products' largest weight, and set `total` to their sum on the grid below it."""
    b_values, b_weights, per_step, term = b[0], b[1], scratch[0], scratch[1]
    for k in range(np.uint64(start), np.uint64(stop)):
        weight = a[1, k]
        for lane in range(LANES):
            top[lane] = _larger(weight * b_weights[k, lane], top[lane])
    for lane in range(LANES):
        per_step[lane], term[lane], total[lane] = 1 / (top[lane] * adder.step), 0, 0
    for k in range(np.uint64(start), np.uint64(stop)):
        value = a[0, k]
        if adder.term == 1 and adder.truncation == TOWARD_ZERO:
            for lane in range(LANES):
                total[lane] += np.trunc(value * b_values[k, lane] * per_step[lane])
            continue
        for lane in range(LANES):
            term[lane] += value * b_values[k, lane]
        if (np.int64(k) + 1) % adder.term == 0:
            for lane in range(LANES):
                total[lane] += _integer(term[lane] * per_step[lane], adder.truncation)
                term[lane] = 0
    for lane in range(LANES):
        total[lane] *= top[lane] * adder.step


@kernel
def _fuse(a: Any, b: Any, start: int, stop: int, acc: Any, scratch: Any, adder: Adder) -> None:
    top, total = scratch[2], scratch[3]
    for lane in range(LANES):
        top[lane] = _larger(_weight(acc[lane], adder.least_normal) if acc[lane] != 0 else 0.0, adder.least_weight)
    _align(a, b, start, stop, top, total, scratch, adder)
    for lane in range(LANES):
        total[lane] += _multiple(acc[lane], top[lane] * adder.step, adder.truncation)
    _store(total, acc, adder.sum_step, adder.rounding, adder)


@kernel
def _join_halves(acc: Any, scratch: Any, adder: Adder) -> None:
    """CDNA3's last stage, which floors the two half sums and the addend onto grids of their own."""
    first_top, first, second_top, second = scratch[2], scratch[3], scratch[4], scratch[5]
    for lane in range(LANES):
        top, c = _larger(first_top[lane], second_top[lane]), acc[lane]
        products = _multiple(first[lane], top * adder.step, DOWN) + _multiple(second[lane], top * adder.step, DOWN)
        weight = _weight(c, adder.least_normal) if c != 0 else 0.0
        spacing = _larger(top, weight) * adder.step
        total = _multiple(products, spacing / 256, DOWN) + (_multiple(c, spacing, DOWN) if 2 * weight >= spacing else 0)
        first[lane] = _multiple(total, _weight(total, adder.least_normal) * adder.step / 128, DOWN)
    _store(first, acc, adder.sum_step, adder.rounding, adder)


@kernel
def add_group(a: Any, b: Any, acc: Any, scratch: Any, adder: Adder) -> None:
    """Add a group's products to `acc`. a is [2, group] and b [2, group, LANES]: values, then weights.

    For the families that sum two halves, the caller has put each half together.
    """
    first, half = np.int64(0), adder.group // 2  # a literal 0 would have its callees compiled twice
    if adder.family == FUSED:
        _fuse(a, b, first, adder.group, acc, scratch, adder)
    elif adder.family == WIDENED:
        partial = scratch[4]
        partial[:] = 0
        _fuse(a, b, first, half, partial, scratch, adder)
        _fuse(a, b, half, adder.group, partial, scratch, adder)
        for lane in range(LANES):
            partial[lane] += acc[lane]
        _store(partial, acc, adder.full_step, np.int64(NEAREST), adder)
    else:
        scratch[2], scratch[4] = adder.least_weight, adder.least_weight
        _align(a, b, first, half, scratch[2], scratch[3], scratch, adder)
        _align(a, b, half, adder.group, scratch[4], scratch[5], scratch, adder)
        _join_halves(acc, scratch, adder)
