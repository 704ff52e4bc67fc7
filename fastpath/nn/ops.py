"""The kernels as `torch.library` operators, which torch.compile calls without tracing into them.

A packed tensor travels as a list: its data, its scales, and its global scale if it has one. Only `fake_quantize` has a
gradient, so the others take detached tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastpath import dispatch
from fpsim.records import Packed, get_recipe, packed_shapes
from fpsim.records.arguments import check_input_dtype
from fpsim.records.training import PRETRAINING_ROWS


def _operator(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """`torch.library.custom_op` would import the compiler at the first call, which takes seconds."""

    def register(function: Callable[..., Any]) -> Any:
        name = f"fastpath::{function.__name__}"
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(name, schema, tags=torch.Tag.pt2_compliant_tag)
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)
        return getattr(torch.ops.fastpath, function.__name__).default

    return register


def _parts(q: Packed) -> list[Tensor]:
    return [part for part in (q.data, q.scales, q.global_scale) if part is not None]


def _packed(parts: list[Tensor], recipe: str, columns: int) -> Packed:
    data, scales, *global_scale = parts
    return Packed(data, scales, next(iter(global_scale), None), recipe, (*data.shape[:-1], columns))


def _empty_parts(x: Tensor, recipe: str) -> list[Tensor]:
    check_input_dtype(x.dtype, cast=False)
    scheme, (data, scales) = get_recipe(recipe).scheme, packed_shapes(get_recipe(recipe), tuple(x.shape), False)
    scale_dtype = torch.uint8 if scheme.scale_format else torch.float32
    parts = [x.new_empty(data, dtype=torch.uint8), x.new_empty(scales, dtype=scale_dtype)]
    return [*parts, x.new_empty((), dtype=torch.float32)] if scheme.two_level else parts


@_operator(_empty_parts)
def quantize(x: Tensor, recipe: str) -> list[Tensor]:
    return _parts(dispatch.quantize(x, recipe))


@_operator(lambda x, seed, stream: _empty_parts(x, PRETRAINING_ROWS.name))
def quantize_stochastic(x: Tensor, seed: Tensor, stream: int) -> list[Tensor]:
    return _parts(dispatch.kernels_for(x, "pretraining").quantize_stochastic(x, seed=seed, stream=stream))


@_operator(lambda x: x.new_empty((*x.shape[:-1], (x.shape[-1] + 15) // 16 * 16)))
def hadamard(x: Tensor) -> Tensor:
    return dispatch.kernels_for(x, "pretraining").hadamard(x)


@_operator(lambda q, recipe, columns, dtype: q[0].new_empty((*q[0].shape[:-1], columns), dtype=dtype))
def dequantize(q: list[Tensor], recipe: str, columns: int, dtype: torch.dtype) -> Tensor:
    return dispatch.dequantize(_packed(q, recipe, columns), dtype)


@_operator(lambda a, a_recipe, b, b_recipe, k, bias, dtype: a[0].new_empty((a[0].shape[0], b[0].shape[0]), dtype=dtype))
def scaled_mm(
    a: list[Tensor], a_recipe: str, b: list[Tensor], b_recipe: str, k: int, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return dispatch.scaled_mm(_packed(a, a_recipe, k), _packed(b, b_recipe, k), bias=bias, out_dtype=dtype)


@_operator(lambda a, b: a.new_empty((a.shape[0], b.shape[1])))
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b. On a CPU it stays on the fastpath's threads, which torch's would compete with between kernels."""
    if a.device.type != "cpu" or a.dtype != torch.float32:
        return a @ b
    from fastpath.cpu.matmul.blas import product

    a = a if a.T.is_contiguous() else a.contiguous()  # BLAS takes either order, but no other strides
    return torch.from_numpy(product(a.detach().numpy(), b.detach().numpy().T))


@_operator(lambda x, recipe: x.new_empty(x.shape))
def fake_quantize(x: Tensor, recipe: str) -> Tensor:
    return dispatch.dequantize(dispatch.quantize(x, recipe), x.dtype)


torch.library.register_autograd(fake_quantize, lambda ctx, grad: (grad, None))
