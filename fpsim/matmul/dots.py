"""Dot products as one chain of instructions, with no GEMM library around them."""

from typing import Any

import numpy as np

from fpsim.matmul import units
from fpsim.matmul.exact import ROW_BY_ROW, Sliced, exact_sums
from fpsim.matmul.rounding import to_output
from fpsim.matmul.rows import Rows
from fpsim.records import FormatLike, UnitLike
from fpsim.records.dots import check_dots

# Codes of each operand that are worked on at a time.
MODEL_BATCH, EXACT_BATCH = 1 << 19, 1 << 16


@np.errstate(all="ignore")
def dot(
    a: Any,
    b: Any,
    a_format: FormatLike,
    b_format: FormatLike,
    *,
    c: Any = None,
    unit: UnitLike = "exact",
    accumulator: Any = "float32",
    a_scales: Any = None,
    b_scales: Any = None,
    scale_format: FormatLike = None,
) -> np.ndarray:
    """c plus the sum of a * b over the last axis, for codes. The other axes broadcast.

    Scales are [..., blocks]: codes of `scale_format`, or float32 without one. c is first rounded to the accumulator.
    """
    dots = check_dots(a, b, a_format, b_format, c, unit, accumulator, a_scales, b_scales, scale_format)
    left = Rows(dots.a, dots.a_format, dots.a_scales, dots.scale_format, dots.block)
    right = Rows(dots.b, dots.b_format, dots.b_scales, dots.scale_format, dots.block)
    out = np.empty(dots.c.shape, dots.c.dtype)
    for at in dots.batches(EXACT_BATCH if dots.unit is None else MODEL_BATCH):
        if dots.unit is None:
            out[at] = exact_sums(
                Sliced(left[at].values()), Sliced(right[at].values()), ROW_BY_ROW, dots.c[at], out.dtype
            )
        else:
            total = units.accumulate(left[at], right[at], np.arange(left.k), dots.c[at], dots.unit, None)
            out[at] = to_output(total, out.dtype)
    return out.reshape(dots.shape)
