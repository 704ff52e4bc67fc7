"""Dot products into a fixed-point accumulator, in Python's integers."""

from functools import lru_cache
from typing import Any

import numpy as np

from fpsim.codec import code_values
from fpsim.records import Format, FormatLike
from fpsim.records.dots import check_dots
from fpsim.records.fixed_point import FixedPoint, get_fixed_point

BATCH = 1 << 16


def fixed_dot(
    a: Any,
    b: Any,
    a_format: FormatLike,
    b_format: FormatLike,
    accumulator: FixedPoint | str,
    *,
    c: Any = 0,
    a_scales: Any = None,
    b_scales: Any = None,
    scale_format: FormatLike = None,
) -> np.ndarray:
    """c plus the exact sum of a * b over the last axis, rounded once and then wrapped or saturated.

    c and the results count the accumulator's steps. They are Python integers, since 64 bits are too few for e5m2.
    """
    fixed, addends = get_fixed_point(accumulator), np.asarray(c, object)
    if not all(isinstance(one, int | np.integer) and fixed.fitted(int(one)) == one for one in addends.flat):
        raise ValueError(f"c must hold integers that fit {fixed.bits} signed bits")
    if a_scales is not None and scale_format is None:
        raise ValueError("a fixed-point dot takes scales as codes, with a scale_format such as e8m0")
    blank = np.zeros(addends.shape, np.float32)
    dots = check_dots(a, b, a_format, b_format, blank, None, "float32", a_scales, b_scales, scale_format)
    addends, out = np.broadcast_to(addends, dots.c.shape), np.empty(dots.c.shape, object)
    starts, formats = np.arange(0, dots.a.shape[-1], dots.block), [dots.a_format, dots.b_format]
    formats += [dots.scale_format] * 2 if dots.scale_format else []
    excess = -sum(map(_step_exponent, formats)) - fixed.fraction_bits
    for at in dots.batches(BATCH):
        sums = np.add.reduceat(_steps(dots.a[at], dots.a_format) * _steps(dots.b[at], dots.b_format), starts, axis=-1)
        if dots.a_scales is not None and dots.b_scales is not None:
            sums *= _steps(dots.a_scales[at], formats[-1]) * _steps(dots.b_scales[at], formats[-1])
        pairs = zip(sums.sum(axis=-1), addends[at], strict=True)
        out[at] = np.array([_accumulated(int(total), excess, int(addend), fixed) for total, addend in pairs], object)
    return out.reshape(dots.shape)


def _accumulated(total: int, excess: int, addend: int, fixed: FixedPoint) -> int:
    """`total` has `excess` more bits of fraction than the accumulator."""
    if excess <= 0:
        return fixed.fitted((total << -excess) + addend)
    steps, rest = divmod(total + (addend << excess), 1 << excess)
    half = 1 << (excess - 1)
    if fixed.rounding == "toward-zero":
        steps += steps < 0 and rest > 0
    elif fixed.rounding == "nearest-even":
        steps += rest > half or (rest == half and steps % 2 == 1)
    return fixed.fitted(steps)


def _step_exponent(fmt: Format) -> int:
    return fmt.min_exponent - fmt.mantissa_bits


def _steps(codes: np.ndarray, fmt: Format) -> np.ndarray:
    if not np.isfinite(code_values(fmt).take(codes)).all():
        raise ValueError(f"a fixed-point sum has no NaN or infinity, and some {fmt} codes are one of those")
    return _steps_by_code(fmt).take(codes)


@lru_cache(maxsize=64)
def _steps_by_code(fmt: Format) -> np.ndarray:
    values = np.nan_to_num(code_values(fmt).astype(np.float64), posinf=0, neginf=0)
    return np.array([int(value) for value in np.ldexp(values, -_step_exponent(fmt))], object)
