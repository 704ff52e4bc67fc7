"""Quantization with gradients, as functions. `fpsim.linear_step` and `fpsim.fake_quantize` define the results."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastpath import dispatch
from fastpath.nn.products import Recipes, rowwise_linear
from fastpath.operators import kernels
from fastpath.operators.defining import differentiable
from fastpath.operators.tracing import is_distributed
from fpsim.records import RecipeLike, get_recipe
from fpsim.records.arguments import as_input
from fpsim.records.training import FLOAT, check_static, gradient_recipe, linear_recipes, signed_word


class _StraightThrough:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor]:
        return (gradient,)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent.clone()


_fake_quantize = differentiable(kernels.fake_quantize, _StraightThrough)


def fake_quantize(x: Any, recipe: RecipeLike) -> Any:
    """`dequantize(quantize(x))` in the dtype of `x`. The gradient passes through unchanged."""
    if is_distributed(x):
        from fastpath.nn.sharded import on_whole

        return on_whole(lambda whole: fake_quantize(whole, recipe), x)
    if isinstance(x, Tensor):
        return _fake_quantize(x, get_recipe(recipe).name)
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
    grad_recipe: RecipeLike | None = None,
    input_amax: float | Tensor | None = None,
    weight_amax: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.linear` on quantized operands. A `seed` selects the NVFP4 pretraining recipe.

    `grad_recipe` quantizes the backward products too. `input_amax` fixes the input's global or per-tensor scale, and
    `weight_amax` the weight's global scale.
    """
    recipes = checked_recipes(recipe, input_recipe, grad_recipe, seed is not None)
    if input_amax is not None:
        check_static(None if recipes.input == FLOAT else get_recipe(recipes.input), seed is not None)
        input_amax = _amax_tensor(input_amax, x.device)
    if weight_amax is not None and (seed is not None or not get_recipe(recipes.weight).scheme.two_level):
        raise ValueError(
            f"weight_amax fixes a global scale outside pretraining, so {recipes.weight} cannot take it here"
        )
    seed = None if seed is None else _seed_tensor(seed, x.device)
    if is_distributed(x) or is_distributed(weight) or is_distributed(bias):
        from fastpath.nn.sharded import sharded_linear

        return sharded_linear(x, weight, bias, recipes, seed, input_amax, weight_amax)
    return rowwise_linear(x, weight, bias, recipes, seed, input_amax, weight_amax=weight_amax)


def checked_recipes(
    recipe: RecipeLike, input_recipe: RecipeLike | None, grad_recipe: RecipeLike | None, pretraining: bool
) -> Recipes:
    inputs, weight = linear_recipes(recipe, input_recipe, pretraining)
    gradient = gradient_recipe(grad_recipe, inputs, weight, pretraining)
    return Recipes(FLOAT if inputs is None else inputs.name, weight.name, None if gradient is None else gradient.name)


def _seed_tensor(seed: int | Tensor, device: torch.device) -> Tensor:
    if not isinstance(seed, Tensor):
        return torch.full((), signed_word(seed, "seed", 64), dtype=torch.int64, device=device)
    if seed.dtype != torch.int64 or seed.numel() != 1:
        raise TypeError(f"a seed tensor must hold one int64, got {seed.dtype} of shape {tuple(seed.shape)}")
    return seed


_LEAST_AMAX, _GREATEST_AMAX = 2.0**-149, float(np.finfo(np.float32).max)


def _amax_tensor(amax: float | Tensor, device: torch.device) -> Tensor:
    """A tensor's value is not read, since a GPU would be waited for."""
    if not isinstance(amax, Tensor):
        if not _LEAST_AMAX <= amax <= _GREATEST_AMAX:
            raise ValueError(f"input_amax must be finite and positive in float32, got {amax}")
        return torch.full((), amax, dtype=torch.float32, device=device)
    if not amax.is_floating_point() or amax.numel() != 1:
        raise TypeError(f"an input_amax tensor must hold one float, got {amax.dtype} of shape {tuple(amax.shape)}")
    return amax
