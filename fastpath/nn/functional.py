"""Quantized products and their gradients. `fpsim.linear_step` defines the results."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastpath import dispatch
from fastpath.nn import ops
from fpsim.records import RecipeLike, get_recipe
from fpsim.records.arguments import as_input
from fpsim.records.training import (
    INPUT_STREAM,
    PRETRAINING_ROWS,
    PRETRAINING_TILES,
    WEIGHT_STREAM,
    check_linear,
    linear_recipes,
    signed_word,
)

ROWS, TILES = PRETRAINING_ROWS.name, PRETRAINING_TILES.name


def fake_quantize(x: Any, recipe: RecipeLike) -> Any:
    """`dequantize(quantize(x))` in the dtype of `x`. The gradient passes through unchanged."""
    if isinstance(x, Tensor):
        return ops.fake_quantize(x, get_recipe(recipe).name)
    x = as_input(x, cast=False)
    return dispatch.dequantize(dispatch.quantize(x, recipe), x.dtype)


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    recipe: RecipeLike = "nvfp4",
    *,
    input_recipe: RecipeLike | None = None,
    seed: int | Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.linear` on quantized operands. A `seed` selects the NVFP4 pretraining recipe."""
    for_input, for_weight = linear_recipes(recipe, input_recipe, seed is not None)
    if seed is None or not torch.is_grad_enabled():
        return over_rows(_StraightThrough.apply, x, weight, bias, for_input.name, for_weight.name)
    if not isinstance(seed, Tensor):
        seed = torch.full((), signed_word(seed, "seed", 64), dtype=torch.int64, device=x.device)
    elif seed.dtype != torch.int64 or seed.numel() != 1:
        raise TypeError(f"a seed tensor must hold one int64, got {seed.dtype} of shape {tuple(seed.shape)}")
    return over_rows(_Pretraining.apply, x, weight, bias, seed)


def over_rows(product: Callable[..., Tensor], x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    """`product(rows, weight, *others, dtype)` for any leading axes. Under autocast the output has autocast's dtype.

    The operands are left as they are, since narrowing them before they are quantized would round twice.
    """
    check_linear(x.shape, weight.shape)
    device, leading = x.device.type, x.shape[:-1]
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else x.dtype
    return product(x.reshape(prod(leading), x.shape[-1]), weight, *others, dtype).reshape(*leading, weight.shape[0])


def detached(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.detach()


def _save(ctx: Any, for_dx: list[Tensor], for_dw: list[Tensor]) -> None:
    ctx.split = len(for_dx)
    ctx.save_for_backward(*for_dx, *for_dw)


def _saved(ctx: Any) -> tuple[list[Tensor], list[Tensor]]:
    tensors = list(ctx.saved_tensors)
    return tensors[: ctx.split], tensors[ctx.split :]


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, for_input: str, for_weight: str, dtype: torch.dtype
    ) -> Tensor:
        qx, qw = ops.quantize(x.detach(), for_input), ops.quantize(weight.detach(), for_weight)
        ctx.for_input, ctx.for_weight, ctx.k = for_input, for_weight, weight.shape[1]
        _save(ctx, qw if ctx.needs_input_grad[0] else [], qx if ctx.needs_input_grad[1] else [])
        return ops.scaled_mm(qx, for_input, qw, for_weight, ctx.k, detached(bias), dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        qw, qx = _saved(ctx)
        dx = ops.matmul(dy, ops.dequantize(qw, ctx.for_weight, ctx.k, dy.dtype)) if qw else None
        dw = ops.matmul(dy.T, ops.dequantize(qx, ctx.for_input, ctx.k, dy.dtype)) if qx else None
        return dx, dw, dy.sum(0) if ctx.needs_input_grad[2] else None, None, None, None


class _Pretraining(torch.autograd.Function):
    """Each backward product sums along another axis than the forward one, so it needs operands blocked that way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, seed: Tensor, dtype: torch.dtype) -> Tensor:
        x, weight = x.detach(), weight.detach()
        for_dx = [seed, *ops.quantize(weight.T, TILES)] if ctx.needs_input_grad[0] else []
        for_dw = [seed, *ops.quantize(ops.hadamard(x.T), ROWS)] if ctx.needs_input_grad[1] else []
        _save(ctx, for_dx, for_dw)
        qx, qw = ops.quantize(x, ROWS), ops.quantize(weight, TILES)
        return ops.scaled_mm(qx, ROWS, qw, TILES, weight.shape[1], detached(bias), dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        def product(gradient: Tensor, stream: int, recipe: str, seed: Tensor, *other: Tensor) -> Tensor:
            rounded = ops.quantize_stochastic(gradient, seed, stream)
            return ops.scaled_mm(rounded, ROWS, list(other), recipe, gradient.shape[1], None, dy.dtype)

        (for_dx, for_dw), dy = _saved(ctx), dy.detach()
        dx = product(dy, INPUT_STREAM, TILES, *for_dx) if for_dx else None
        dw = product(ops.hadamard(dy.T), WEIGHT_STREAM, ROWS, *for_dw) if for_dw else None
        return dx, dw, dy.sum(0) if ctx.needs_input_grad[2] else None, None, None
