"""Linear layers. Every product is the true sum, rounded once."""

from math import prod
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from fpsim.gradients.pretraining import hadamard, quantize_stochastic
from fpsim.matmul import scaled_mm
from fpsim.matmul.exact import EVERY_PAIR, Sliced, exact_sums
from fpsim.quantizer import dequantize, quantize
from fpsim.records import FormatLike, Quantized, Recipe, RecipeLike
from fpsim.records.arguments import as_input
from fpsim.records.operands import output_dtype
from fpsim.records.training import (
    INPUT_STREAM,
    PRETRAINING_ROWS,
    PRETRAINING_TILES,
    WEIGHT_STREAM,
    blockwise_recipes,
    check_linear,
    check_static,
    gradient_recipe,
    is_mixed,
    linear_recipes,
)


class Step(NamedTuple):
    output: np.ndarray
    grad_input: np.ndarray
    grad_weight: np.ndarray
    grad_bias: np.ndarray | None


def fake_quantize(x: Any, recipe: RecipeLike) -> np.ndarray:
    """The values that `quantize` stores, in the dtype of `x`."""
    x = as_input(x, cast=False)
    return dequantize(quantize(x, recipe), x.dtype)


def linear_step(
    x: Any,
    weight: Any,
    grad_output: Any,
    recipe: RecipeLike,
    *,
    bias: Any = None,
    input_recipe: RecipeLike | None = None,
    seed: int | None = None,
    grad_recipe: RecipeLike | None = None,
    input_amax: float | None = None,
) -> Step:
    """One forward and backward pass of a quantized linear layer. The results have the dtype of `x`.

    Gradients go straight through the quantizers: dx = dy @ dq(W) and dW = dy.T @ dq(x). With a `grad_recipe` both
    operands of those products are quantized afresh, in blocks along the axis that is summed. With a `seed` the step is
    that of the NVFP4 pretraining recipe. `input_amax` stands in for the input's own in its tensor-wide scale.
    """
    x, weight, dy = (as_input(array, cast=False) for array in (x, weight, grad_output))
    check_linear(x.shape, weight.shape)
    if dy.shape != (shape := (*x.shape[:-1], len(weight))):
        raise ValueError(f"grad_output must have the output's shape {shape}, got {dy.shape}")
    rows, dy = as_rows(x), as_rows(dy.astype(x.dtype))
    for_input, for_weight = linear_recipes(recipe, input_recipe, pretraining=seed is not None)
    for_gradient = gradient_recipe(grad_recipe, for_input, for_weight, pretraining=seed is not None)
    if input_amax is not None:
        check_static(for_input, pretraining=seed is not None)
    qx, qw = _input_operand(rows, for_input, input_amax), quantize(weight, for_weight)
    output = _operand_product(qx, qw, x.dtype, bias)
    if seed is not None:
        dx, dw = (scaled_mm(a, b, out_dtype=x.dtype) for a, b in pretraining_operands(rows, weight, dy, seed))
    elif for_gradient is not None:
        dx = _operand_product(quantize(dy, for_gradient), quantize(weight.T, for_weight), x.dtype)
        dw = _operand_product(quantize(dy.T, for_gradient), _input_operand(rows.T, for_input, input_amax), x.dtype)
    else:
        dx, dw = product(dy, dequantize(qw, x.dtype)), product(dy.T, _values(qx, x.dtype))
    db = None if bias is None else product(np.ones((1, len(dy)), x.dtype), dy)[0]
    return Step(output.reshape(shape), dx.reshape(x.shape), dw, db)


def _input_operand(x: np.ndarray, recipe: Recipe | None, static_amax: float | None) -> Any:
    if recipe is None:
        return x
    if static_amax is None:
        return quantize(x, recipe)
    if not 0 < np.float32(static_amax) < np.inf:
        raise ValueError(f"input_amax must be finite and positive in float32, got {static_amax}")
    amax = np.array([[min(np.float32(static_amax), np.float32(ml_dtypes.finfo(x.dtype).max))]]).astype(x.dtype)
    if recipe.scheme.two_level:
        return quantize(x, recipe, global_scale=quantize(amax, recipe).global_scale)
    clipped = np.where(np.isfinite(x) & (np.abs(x) > amax), np.copysign(amax, x), x)
    with_amax = quantize(np.append(clipped, amax), recipe)
    return Quantized(with_amax.codes[:-1].reshape(x.shape), with_amax.scales, None, recipe)


def _values(operand: Any, dtype: np.dtype) -> np.ndarray:
    return dequantize(operand, dtype) if isinstance(operand, Quantized) else operand


def _operand_product(a: Any, b: Quantized, dtype: np.dtype, bias: Any = None) -> np.ndarray:
    """a @ b.T + bias. In a mixed product, the operands and the bias are first rounded to `dtype`."""
    if not is_mixed(a.recipe if isinstance(a, Quantized) else None, b.recipe):
        return scaled_mm(a, b, bias=bias, out_dtype=dtype)
    addend = None if bias is None else as_input(bias, cast=False).astype(dtype)
    return product(_values(a, dtype), dequantize(b, dtype).T, addend)


def pretraining_operands(
    x: np.ndarray, weight: np.ndarray, dy: np.ndarray, seed: int
) -> list[tuple[Quantized, Quantized]]:
    """The operands of dx and of dW. Square tiles give the weight's transpose the values that the forward pass used."""
    return [
        (quantize_stochastic(dy, seed=seed, stream=INPUT_STREAM), quantize(weight.T, PRETRAINING_TILES)),
        (
            quantize_stochastic(hadamard(dy.T), seed=seed, stream=WEIGHT_STREAM),
            quantize(hadamard(x.T), PRETRAINING_ROWS),
        ),
    ]


def blockwise_linear(x: Any, weight: Any, dtype: FormatLike, *, bias: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """The output for 1x128 inputs and 128x128 weights in an FP8 `dtype`, and the weight's elements as stored."""
    x, weight = as_input(x, cast=False), as_input(weight, cast=False)
    check_linear(x.shape, weight.shape)
    for_input, for_weight = blockwise_recipes(dtype)
    stored = quantize(weight, for_weight)
    output = scaled_mm(quantize(as_rows(x), for_input), stored, bias=bias, out_dtype=x.dtype)
    return output.reshape(*x.shape[:-1], len(weight)), stored.codes.view(output_dtype(for_weight.scheme.element))


def as_rows(x: np.ndarray) -> np.ndarray:
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


@np.errstate(all="ignore")
def product(a: np.ndarray, b: np.ndarray, addend: np.ndarray | None = None) -> np.ndarray:
    """a @ b + addend in the dtype of `a`."""
    left, right = Sliced(a.astype(np.float64)), Sliced(b.T.astype(np.float64))
    return exact_sums(left, right, EVERY_PAIR, np.zeros(1) if addend is None else addend, a.dtype)
