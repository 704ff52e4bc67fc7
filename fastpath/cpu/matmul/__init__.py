"""scaled_mm and dot on the CPU: by BLAS, or bit for bit as a named matrix unit."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastpath.cpu.matmul import blas, outputs
from fastpath.cpu.matmul.chains import Feed, chain, feed
from fastpath.dispatch import compilable, elements
from fastpath.limits import kernel_format
from fpsim.records import FormatLike, Packed, Unit, UnitLike
from fpsim.records.arguments import is_torch, to_numpy, to_torch
from fpsim.records.dots import check_dots
from fpsim.records.operands import Operand, Product, check_product

__all__ = ["dot", "scaled_mm"]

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
    _refuse_exact(options.get("unit"), product.unit)
    as_torch = any(is_torch(elements(q)) for q in (a, b))
    a, b = (q.unpack() if isinstance(q, Packed) and q.other_layout else q for q in (a, b))
    rows, columns = outputs.row_factors(a, any_global_scale), outputs.row_factors(b, any_global_scale)
    a, b = (q if q.global_scale is None else replace(q, global_scale=np.ones((), np.float32)) for q in (a, b))
    if product.unit is None:
        acc, order = blas.block_sums(a, b), outputs.WIDE
    else:
        by_row = any(q.recipe.scheme.block == (1, None) for q in (a, b))
        acc, order = _unit_sums(a, b, product, product.unit), outputs.IN_TURN if by_row else outputs.ALPHA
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
    _refuse_exact(unit, dots.unit)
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
            out[at] = _promoted(*feeds, ks, dots.c[at], dots.unit, left_scales, right_scales, dots.block)
    out = outputs.narrowed(out, out.dtype, hardware_nan=True).reshape(dots.shape)
    return to_torch(out) if is_torch(a) or is_torch(b) else out


def _refuse_exact(given: UnitLike | None, model: Unit | None) -> None:
    if given is not None and model is None:
        raise NotImplementedError("the fastpath has no exact unit; use fpsim for that, or unit=None for BLAS")


def _unit_sums(a: Operand, b: Operand, product: Product, unit: Unit) -> np.ndarray:
    (left, left_scales), (right, right_scales) = _fed(a, unit), _fed(b, unit)
    zero = np.broadcast_to(np.float32(0), (product.m, product.n))
    total = zero.copy()
    for ks in _parts(product.k, product.split_k, unit) if total.size else ():
        if product.block and a.recipe.scheme.scale_format is None:
            total += _promoted(left, right, ks, zero, unit, left_scales[:, None], right_scales, product.block)
            continue
        part, length = zero.copy(), len(ks) if product.fast_accum else unit.promote_every or len(ks)
        for start in range(0, len(ks), length):
            part += chain(left, right, ks[start : start + length], zero, unit)
        total += part
    return total


def _fed(operand: Operand, unit: Unit) -> tuple[Feed, np.ndarray]:
    q = (operand.unpack() if isinstance(operand, Packed) else operand).checked()
    scheme = q.recipe.scheme
    scales = q.scales if scheme.per_tensor else outputs.row_major_scales(q)
    return feed(unit, q.codes, scheme.element, scales, scheme.scale_format, scheme.block[1] or 1), scales


def _parts(k: int, count: int, unit: Unit) -> list[np.ndarray]:
    tiles = [np.arange(start, min(start + unit.split_tile, k)) for start in range(0, k, unit.split_tile)]
    if unit.split_order == "interleaved":
        return [np.concatenate(tiles[part::count]) for part in range(min(count, len(tiles)))]
    share = -(-len(tiles) // count) or 1
    return [np.concatenate(tiles[first : first + share]) for first in range(0, len(tiles), share)]


def _promoted(
    a: Feed, b: Feed, ks: np.ndarray, c: np.ndarray, unit: Unit, a_scales: np.ndarray, b_scales: np.ndarray, block: int
) -> np.ndarray:
    """c plus each block's chain times its float32 scales."""
    total, zero = c.copy(), np.zeros(c.shape, np.float32)
    for run in np.split(ks, np.flatnonzero(np.diff(ks // block)) + 1) if len(ks) else ():
        total += chain(a, b, run, zero, unit) * a_scales[..., run[0] // block] * b_scales[..., run[0] // block]
    return total
