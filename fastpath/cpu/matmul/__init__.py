"""scaled_mm, grouped_mm and dot on the CPU: by BLAS, or bit for bit as a named matrix unit."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastpath.cpu.matmul import blas, outputs
from fastpath.cpu.matmul.chains import chain, feed
from fastpath.cpu.matmul.grouped import grouped_mm
from fastpath.cpu.matmul.libraries import promoted, refuse_exact, scaling_order, unit_sums
from fastpath.dispatch import compilable, elements
from fastpath.layouts import readable
from fastpath.limits import kernel_format
from fpsim.records import FormatLike, UnitLike
from fpsim.records.arguments import is_torch, to_numpy, to_torch
from fpsim.records.dots import check_dots
from fpsim.records.operands import Operand, check_product

__all__ = ["dot", "grouped_mm", "scaled_mm"]

DOT_BATCH = 1 << 21


@compilable
def scaled_mm(
    a: Operand,
    b: Operand,
    *,
    bias: Any = None,
    out_dtype: Any = "float32",
    out_scale: Any = None,
    unit: UnitLike | None = None,
    fast_accum: bool = False,
    split_k: int = 1,
) -> Any:
    """out_scale * (a @ b.T + bias). With no `unit`, BLAS sums in float32 and `fast_accum` and `split_k` do nothing."""
    return multiply(
        a, b, bias=bias, out_dtype=out_dtype, out_scale=out_scale, unit=unit, fast_accum=fast_accum, split_k=split_k
    )


@np.errstate(all="ignore")
def multiply(a: Operand, b: Operand, *, any_global_scale: bool = False, **options: Any) -> Any:
    """`scaled_mm`. With `any_global_scale`, one that is zero, negative or not finite is used and not refused."""
    product = check_product(a, b, **options)
    refuse_exact(options.get("unit"), product.unit)
    as_torch = any(is_torch(elements(q)) for q in (a, b))
    a, b = readable(a), readable(b)
    rows, columns = outputs.row_factors(a, any_global_scale), outputs.row_factors(b, any_global_scale)
    a, b = (q if q.global_scale is None else replace(q, global_scale=np.ones((), np.float32)) for q in (a, b))
    if product.unit is None:
        acc, order = blas.block_sums(a, b), outputs.WIDE
    else:
        acc, order = unit_sums(a, b, product.unit, product.fast_accum, product.split_k), scaling_order(a, b)
    addend = np.zeros(product.n, np.float32) if product.bias is None else to_numpy(product.bias).astype(np.float32)
    gain = np.float32(1 if product.out_scale is None else product.out_scale.item())
    outputs.finish(acc, rows, columns, addend, gain, order)
    out = outputs.narrowed(acc, product.out_dtype, hardware_nan=product.unit is not None)
    return to_torch(out) if as_torch else out


@compilable
@np.errstate(all="ignore")
def dot(
    a: Any,
    b: Any,
    a_format: FormatLike,
    b_format: FormatLike,
    *,
    c: Any = None,
    unit: UnitLike | None = None,
    accumulator: Any = "float32",
    a_scales: Any = None,
    b_scales: Any = None,
    scale_format: FormatLike = None,
) -> Any:
    """`fpsim.dot`. With no `unit` the sum is taken in float64."""
    dots = check_dots(a, b, a_format, b_format, c, unit, accumulator, a_scales, b_scales, scale_format)
    refuse_exact(unit, dots.unit)
    for fmt in filter(None, (dots.a_format, dots.b_format, dots.scale_format)):
        kernel_format(fmt)
    out, ks = np.empty(dots.c.shape, dots.c.dtype), np.arange(dots.a.shape[-1])
    for at in dots.batches(DOT_BATCH):
        left_scales, right_scales = (None if s is None else s[at] for s in (dots.a_scales, dots.b_scales))
        left = dots.a[at], dots.a_format, left_scales, dots.scale_format, dots.block
        right = dots.b[at], dots.b_format, right_scales, dots.scale_format, dots.block
        if dots.unit is None:
            out[at] = np.vecdot(blas.wide_values(*left), blas.wide_values(*right)) + dots.c[at]
            continue
        feeds = feed(dots.unit, *left), feed(dots.unit, *right)
        if left_scales is None or right_scales is None or dots.scale_format is not None:
            out[at] = chain(*feeds, ks, dots.c[at], dots.unit)
        else:
            out[at] = promoted(*feeds, ks, dots.c[at], dots.unit, left_scales, right_scales, dots.block)
    out = outputs.narrowed(out, out.dtype, hardware_nan=True).reshape(dots.shape)
    return to_torch(out) if is_torch(a) or is_torch(b) else out
