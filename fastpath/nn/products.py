"""A linear layer's three products, as one operator with its derivatives. `fpsim.linear_step` defines the results."""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastpath.nn import operands
from fastpath.nn.operands import Groups
from fastpath.operators import kernels
from fastpath.operators.defining import detached, differentiable, operator, refuse_second_derivatives
from fpsim.records import get_recipe
from fpsim.records.training import INPUT_STREAM, WEIGHT_STREAM, check_linear


class Recipes(NamedTuple):
    input: str
    weight: str
    gradient: str | None = None  # None: the backward products are not quantized


class Sharding(NamedTuple):
    """The process groups over which each axis of the product is sharded."""

    rows: Groups = ()
    outputs: Groups = ()
    inputs: Groups = ()


UNSHARDED = Sharding()


def rowwise_linear(
    x: Tensor,
    weight: Tensor | list[Tensor],
    bias: Tensor | None,
    recipes: Recipes,
    seed: Tensor | None = None,
    input_amax: Tensor | None = None,
    sharding: Sharding = UNSHARDED,
    *,
    weight_amax: Tensor | None = None,
    input_global_scale: Tensor | None = None,
) -> Tensor:
    """For any leading axes, and a weight that is wide or a frozen operand. A `seed` means NVFP4 pretraining.

    Under autocast the output has autocast's dtype. The operands are left as they are, since narrowing them before they
    are quantized would round twice.
    """
    refuse_second_derivatives("a quantized linear layer")
    if isinstance(weight, list):
        wide, qw, shape = None, weight, _shape_of(weight, recipes.weight)
        check_linear(x.shape, shape)
    else:
        check_linear(x.shape, weight.shape)
        wide, shape = weight, weight.shape
        qw = operands.quantized(weight.detach(), recipes.weight, sharding.outputs, sharding.inputs, weight_amax)
    device, leading = x.device.type, x.shape[:-1]
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else x.dtype
    rows, input_amax = x.reshape(prod(leading), x.shape[-1]), detached(input_amax)
    if input_global_scale is None:
        qx = operands.quantized(rows.detach(), recipes.input, sharding.rows, sharding.inputs, input_amax)
    else:
        qx = kernels.quantize(rows.detach(), recipes.input, input_global_scale)
    groups = ";".join([",".join(names) for names in sharding])
    output = _linear(rows, wide, bias, *_as_three(qx), *_as_three(qw), seed, input_amax, *recipes, groups, dtype)
    return output.reshape(*leading, shape[0])


def _shape_of(operand: list[Tensor], recipe: str) -> tuple[int, int]:
    rows, row_bytes = operand[0].shape
    return rows, row_bytes * (2 if get_recipe(recipe).scheme.element.bits == 4 else 1)


def _as_three(operand: list[Tensor]) -> list[Tensor | None]:
    return [*operand, None, None][:3]


def _operand(*parts: Tensor | None) -> list[Tensor]:
    return [part for part in parts if part is not None]


@operator(lambda x, *rest: x.new_empty((x.shape[0], rest[5].shape[0]), dtype=rest[-1]))  # rest[5] is weight_data
def linear(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    x_data: Tensor,
    x_scales: Tensor | None,
    x_global_scale: Tensor | None,
    weight_data: Tensor,
    weight_scales: Tensor,
    weight_global_scale: Tensor | None,
    seed: Tensor | None,
    input_amax: Tensor | None,
    input_recipe: str,
    weight_recipe: str,
    grad_recipe: str | None,
    groups: str,
    dtype: torch.dtype,
) -> Tensor:
    """The product of two operands. The wide `x` and `weight` that they came from are there to take the gradients."""
    qx, qw = _operand(x_data, x_scales, x_global_scale), _operand(weight_data, weight_scales, weight_global_scale)
    return operands.product(qx, input_recipe, qw, weight_recipe, x.shape[1], detached(bias), dtype)


class _Derivatives:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _, *parts, seed, input_amax, for_input, for_weight, for_gradient, groups, ctx.dtype = inputs
        qx, qw = _operand(*parts[:3]), _operand(*parts[3:])
        ctx.recipes, ctx.k, ctx.outputs = Recipes(for_input, for_weight, for_gradient), x.shape[1], output.shape[1]
        ctx.sharding = Sharding(*(axis.split(",") if axis else () for axis in groups.split(";")))
        ctx.rows, ctx.weight_parts = x.shape[0], len(qw)
        ctx.save_for_forward(*qw, *qx)
        if not any(ctx.needs_input_grad[:3]):
            return
        for_dx, for_dw = qw if ctx.needs_input_grad[0] else [], qx if ctx.needs_input_grad[1] else []
        # A quantized backward product sums along another axis, so it needs operands blocked that way.
        recipes, (rows, outputs, inner) = ctx.recipes, ctx.sharding
        if recipes.gradient and for_dx:
            for_dx = operands.quantized(weight.detach().T, recipes.weight, inner, outputs)
        if recipes.gradient and for_dw:
            turned = x.detach().T if seed is None else kernels.hadamard(x.detach().T)
            for_dw = operands.quantized(turned, recipes.input, inner, rows, input_amax)
        ctx.split = len(for_dx)
        ctx.save_for_backward(seed, *for_dx, *for_dw)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        seed, *saved = ctx.saved_tensors
        for_dx, for_dw, dy = saved[: ctx.split], saved[ctx.split :], dy.detach()
        recipes, (rows, outputs, _) = ctx.recipes, ctx.sharding

        def product(gradient: Tensor, groups: tuple[Groups, Groups], stream: int, other: Any, recipe: str) -> Tensor:
            if recipes.gradient is None:
                return kernels.matmul(gradient, operands.values(other, recipe, ctx.k, dy.dtype))
            if seed is None:
                rounded = operands.quantized(gradient, recipes.gradient, *groups)
            else:
                gradient = kernels.hadamard(gradient) if stream == WEIGHT_STREAM else gradient
                rounded = operands.stochastic(gradient, seed, stream, [*rows, *outputs])
            return operands.product(rounded, recipes.gradient, other, recipe, gradient.shape[1], None, dy.dtype)

        dx = product(dy, (rows, outputs), INPUT_STREAM, for_dx, recipes.weight) if for_dx else None
        dw = product(dy.T, (outputs, rows), WEIGHT_STREAM, for_dw, recipes.input) if for_dw else None
        return dx, dw, dy.sum(0) if ctx.needs_input_grad[2] else None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor | None, dw: Tensor | None, db: Tensor | None, *_: Any) -> Tensor:
        """Tangents go straight through the quantizers, whatever the backward pass does."""
        saved, recipes, dtype = list(ctx.saved_tensors), ctx.recipes, ctx.dtype
        tangent = saved[0].new_zeros((ctx.rows, ctx.outputs), dtype=dtype)
        if dx is not None:
            tangent = (
                tangent + dx.to(dtype) @ operands.values(saved[: ctx.weight_parts], recipes.weight, ctx.k, dtype).T
            )
        if dw is not None:
            tangent = tangent + operands.values(saved[ctx.weight_parts :], recipes.input, ctx.k, dtype) @ dw.to(dtype).T
        return tangent if db is None else tangent + db.to(dtype)


_linear = differentiable(linear, _Derivatives)
