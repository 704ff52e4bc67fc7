"""An operator for each kernel. None has a derivative, so they take detached tensors."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastpath.dispatch import kernels_for
from fastpath.fusing import output_shape
from fastpath.operators.defining import operator
from fastpath.operators.records import empty_parts, packed, parts_of, unspelled
from fpsim.records.arguments import to_numpy, to_torch
from fpsim.records.groups import check_groups
from fpsim.records.layouts import get_layout
from fpsim.records.layouts.grouped import GroupLayout
from fpsim.records.operands import check_product
from fpsim.records.producers import get_producer
from fpsim.records.training import PRETRAINING_ROWS
from fpsim.records.wire import wire_format


@operator(lambda x, *_: x.new_empty(x.shape, dtype=torch.uint8))
def encode(x: Tensor, format: str, rounding: str, overflow: str, random_bits: Tensor | None) -> Tensor:
    return kernels_for(x).encode(x, unspelled(format), rounding=rounding, overflow=overflow, random_bits=random_bits)


@operator(lambda codes, _: codes.new_empty(codes.shape, dtype=torch.float32))
def decode(codes: Tensor, format: str) -> Tensor:
    return kernels_for(codes).decode(codes, unspelled(format))


@operator(lambda x: x.new_empty((), dtype=torch.float32))
def amax(x: Tensor) -> Tensor:
    return kernels_for(x).amax(x)


@operator(empty_parts)
def quantize(
    x: Tensor,
    recipe: str,
    global_scale: Tensor | None = None,
    swizzle: bool = False,
    scales: Tensor | None = None,
    layout: str | None = None,
) -> list[Tensor]:
    options = {"global_scale": global_scale, "scales": scales, "swizzle": swizzle, "layout": layout}
    return parts_of(kernels_for(x).quantize(x, recipe, **options))


def _empty_fused(
    x: Tensor,
    recipe: str,
    producer: str,
    weight: Tensor | None,
    eps: float | None,
    residual: Tensor | None,
    *options: Any,
) -> list[Tensor]:
    shape = output_shape(get_producer(producer), x, weight, eps, residual)
    return empty_parts(x.new_empty(shape), recipe, *options) + ([] if residual is None else [x.new_empty(shape)])


@operator(_empty_fused)
def fused_quantize(
    x: Tensor,
    recipe: str,
    producer: str,
    weight: Tensor | None,
    eps: float | None,
    residual: Tensor | None,
    global_scale: Tensor | None,
    swizzle: bool,
    scales: Tensor | None,
    layout: str | None,
) -> list[Tensor]:
    """With a residual, the sum comes last."""
    options = {"global_scale": global_scale, "scales": scales, "swizzle": swizzle, "layout": layout}
    result = kernels_for(x).fused_quantize(x, recipe, producer, weight=weight, eps=eps, residual=residual, **options)
    return parts_of(result) if residual is None else [*parts_of(result[0]), result[1]]


@operator(lambda x, seed, stream, global_scale=None: empty_parts(x, PRETRAINING_ROWS.name))
def quantize_stochastic(x: Tensor, seed: Tensor, stream: int, global_scale: Tensor | None = None) -> list[Tensor]:
    pretraining = kernels_for(x, "pretraining")
    return parts_of(pretraining.quantize_stochastic(x, seed=seed, stream=stream, global_scale=global_scale))


@operator(lambda x: x.new_empty((*x.shape[:-1], (x.shape[-1] + 15) // 16 * 16)))
def hadamard(x: Tensor) -> Tensor:
    return kernels_for(x, "pretraining").hadamard(x)


@operator(lambda q, recipe, columns, dtype, *_: q[0].new_empty(packed(q, recipe, columns).shape, dtype=dtype))
def dequantize(q: list[Tensor], recipe: str, columns: int, dtype: torch.dtype, swizzled: bool = False) -> Tensor:
    return kernels_for(q[0]).dequantize(packed(q, recipe, columns, swizzled), dtype)


def _empty_product(
    a: list[Tensor],
    a_recipe: str,
    b: list[Tensor],
    b_recipe: str,
    k: int,
    bias: Tensor | None,
    dtype: torch.dtype,
    a_swizzled: bool = False,
    b_swizzled: bool = False,
    *_: Any,
) -> Tensor:
    check_product(packed(a, a_recipe, k, a_swizzled), packed(b, b_recipe, k, b_swizzled), bias=bias, out_dtype=dtype)
    return a[0].new_empty((a[0].shape[0], b[0].shape[0]), dtype=dtype)


@operator(_empty_product)
def scaled_mm(
    a: list[Tensor],
    a_recipe: str,
    b: list[Tensor],
    b_recipe: str,
    k: int,
    bias: Tensor | None,
    dtype: torch.dtype,
    a_swizzled: bool = False,
    b_swizzled: bool = False,
    out_scale: Tensor | None = None,
    unit: str | None = None,
    fast_accum: bool = False,
    split_k: int = 1,
    like_torch: bool = False,
) -> Tensor:
    """`like_torch` is for `fastpath.functional`: any global scale will do, on any device and with any unit."""
    left, right = packed(a, a_recipe, k, a_swizzled), packed(b, b_recipe, k, b_swizzled)
    options = {"bias": bias, "out_dtype": dtype, "out_scale": out_scale, "fast_accum": fast_accum, "split_k": split_k}
    if not like_torch or (a[0].is_cuda and unit is None):
        return kernels_for(left).scaled_mm(left, right, unit=unspelled(unit), **options)
    from fastpath.cpu.matmul import multiply

    return multiply(left, right, any_global_scale=True, unit=unspelled(unit), **options).to(a[0].device)


def _grouped_call(
    a: list[Tensor],
    a_recipe: str,
    a_layout: str,
    a_ends: Tensor | None,
    b: list[Tensor],
    b_recipe: str,
    b_layout: str,
    b_ends: Tensor | None,
    k: int,
    index_name: str,
    index: Tensor,
    alpha: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    unit: str | None,
) -> dict[str, Any]:
    sides = {"a": (a, a_recipe, a_layout, a_ends), "b": (b, b_recipe, b_layout, b_ends)}
    operands = {
        name: replace(
            packed(parts, recipe, k), other_layout=get_layout(layout) if ends is None else GroupLayout(layout, ends)
        )
        for name, (parts, recipe, layout, ends) in sides.items()
    }
    return operands | {index_name: index, "alpha": alpha, "bias": bias, "out_dtype": dtype, "unit": unspelled(unit)}


def _empty_grouped_product(*arguments: Any) -> Tensor:
    product = check_groups(**_grouped_call(*arguments), values=False)
    return arguments[0][0].new_empty(product.shape, dtype=getattr(torch, product.out_dtype.name))


@operator(_empty_grouped_product)
def grouped_mm(
    a: list[Tensor],
    a_recipe: str,
    a_layout: str,
    a_ends: Tensor | None,
    b: list[Tensor],
    b_recipe: str,
    b_layout: str,
    b_ends: Tensor | None,
    k: int,
    index_name: str,
    index: Tensor,
    alpha: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    unit: str | None,
) -> Tensor:
    """A layout of groups comes with its ends. A unit, or a device that has no kernels, goes through the CPU."""
    sides = (a, a_recipe, a_layout, a_ends, b, b_recipe, b_layout, b_ends)
    call = _grouped_call(*sides, k, index_name, index, alpha, bias, dtype, unit)
    if unit is None and a[0].device.type in ("cpu", "cuda"):
        return kernels_for(a[0]).grouped_mm(**call)
    from fastpath.cpu import matmul

    return matmul.grouped_mm(**call).to(a[0].device)


def _empty_dot(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    a_scales: Tensor | None,
    b_scales: Tensor | None,
    dtype: torch.dtype,
    *_: Any,
) -> Tensor:
    leading = [part.shape[:-1] for part in (a, b, a_scales, b_scales) if part is not None]
    return a.new_empty(torch.broadcast_shapes(*leading, () if c is None else c.shape), dtype=dtype, device="cpu")


@operator(_empty_dot)
def dot(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    a_scales: Tensor | None,
    b_scales: Tensor | None,
    accumulator: torch.dtype,
    a_format: str,
    b_format: str,
    scale_format: str | None,
    unit: str | None,
) -> Tensor:
    from fastpath.cpu import matmul

    scaling = {"a_scales": a_scales, "b_scales": b_scales, "scale_format": unspelled(scale_format)}
    formats = unspelled(a_format), unspelled(b_format)
    return matmul.dot(a, b, *formats, c=c, unit=unspelled(unit), accumulator=accumulator, **scaling)


@operator(lambda a, b: a.new_empty((a.shape[0], b.shape[1])))
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b. On a CPU, float32 goes to the BLAS that `scaled_mm` uses."""
    if a.device.type != "cpu" or a.dtype != torch.float32:
        return a @ b
    from fastpath.cpu.matmul.blas import product

    a = a if a.T.is_contiguous() else a.contiguous()  # BLAS takes either order, but no other strides
    return to_torch(product(to_numpy(a), to_numpy(b).T))


@operator(lambda x, codec: x.new_empty((x.shape[0], wire_format(codec, int(x.shape[1])).row_bytes), dtype=torch.uint8))
def hfp8_encode(x: Tensor, codec: str) -> Tensor:
    layout = wire_format(codec, x.shape[1])
    return kernels_for(x, "hfp8").encode_rows(x, layout.codec, layout.row_bytes)


@operator(lambda wire, codec, row_dim, dtype: wire.new_empty((wire.shape[0], row_dim), dtype=dtype))
def hfp8_decode(wire: Tensor, codec: str, row_dim: int, dtype: torch.dtype) -> Tensor:
    return kernels_for(wire, "hfp8").decode_rows(wire, wire_format(codec, row_dim).codec, row_dim, dtype)


@operator(lambda x, recipe: x.new_empty(x.shape))
def fake_quantize(x: Tensor, recipe: str) -> Tensor:
    """`fastpath.nn` gives this one its derivative."""
    return kernels_for(x).dequantize(kernels_for(x).quantize(x, recipe), x.dtype)
