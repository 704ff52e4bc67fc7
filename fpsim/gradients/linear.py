"""Linear layers. Every product is the true sum, rounded once."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from fpsim.gradients.pretraining import hadamard, quantize_stochastic
from fpsim.matmul import scaled_mm
from fpsim.matmul.exact import EVERY_PAIR, Sliced, exact_sums
from fpsim.quantizer import dequantize, quantize
from fpsim.records import FormatLike, Quantized, RecipeLike
from fpsim.records.arguments import as_input
from fpsim.records.operands import output_dtype
from fpsim.records.training import (
    INPUT_STREAM,
    PRETRAINING_ROWS,
    PRETRAINING_TILES,
    WEIGHT_STREAM,
    blockwise_recipes,
    check_linear,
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
) -> Step:
    """One forward and backward pass of a quantized linear layer. The results have the dtype of `x`.

    Gradients go straight through the quantizers: dx = dy @ dq(W) and dW = dy.T @ dq(x). With a `seed` the step is that
    of the NVFP4 pretraining recipe, whose backward products are quantized too.
    """
    x, weight, dy = (as_input(array, cast=False) for array in (x, weight, grad_output))
    check_linear(x.shape, weight.shape)
    if dy.shape != (shape := (*x.shape[:-1], len(weight))):
        raise ValueError(f"grad_output must have the output's shape {shape}, got {dy.shape}")
    rows, dy = as_rows(x), as_rows(dy.astype(x.dtype))
    for_input, for_weight = linear_recipes(recipe, input_recipe, pretraining=seed is not None)
    qx, qw = quantize(rows, for_input), quantize(weight, for_weight)
    output = scaled_mm(qx, qw, bias=bias, out_dtype=x.dtype)
    if seed is None:
        dx, dw = product(dy, dequantize(qw, x.dtype)), product(dy.T, dequantize(qx, x.dtype))
    else:
        dx, dw = (scaled_mm(a, b, out_dtype=x.dtype) for a, b in pretraining_operands(rows, weight, dy, seed))
    db = None if bias is None else product(np.ones((1, len(dy)), x.dtype), dy)[0]
    return Step(output.reshape(shape), dx.reshape(x.shape), dw, db)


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
def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b in the dtype of `a`."""
    left, right = Sliced(a.astype(np.float64)), Sliced(b.T.astype(np.float64))
    return exact_sums(left, right, EVERY_PAIR, np.zeros(1), a.dtype)
