"""Operands of a linear layer on which neither the dialect nor the order of a sum can change a bit."""

from math import frexp, prod

import numpy as np

from fpsim.blocks import spread
from fpsim.golden.values import random_words, signs
from fpsim.records import Recipe


def summable(label: str, recipe: Recipe, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Values that quantize to zero, half or all of their block's top, under a power-of-two gain.

    Most lie 1/64 short of where they round to, so a quantizer that is skipped shows. So do the maxima of blocks whose
    scale is rounded.
    """
    scheme, (rows, columns) = recipe.scheme, (prod(shape[:-1]), shape[-1])
    shares = np.array([0, 0.5, 1, 0])[random_words(label, (rows, columns), "uint8") % 4] * (63 / 64)
    shares[:: scheme.block[0] or rows, :: scheme.block[1] or columns] = 63 / 64 if scheme.scale_format else 1
    gains = np.array(0.5 ** (random_words(label + "/gain", scheme.scales_shape(shares.shape), "uint8") % 3))
    shares[0, 0] = gains.flat[0] = 1  # the global scale is a power of two
    top = 8 * frexp(recipe.element_max * (recipe.facts.largest_scale if scheme.family == "nvfp4" else 1))[0]
    values = top * shares * spread(gains, scheme, shares.shape) * signs(label + "/sign", shares.shape) + 0.0
    return values.astype(dtype).reshape(shape)


def small_integers(label: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return ((1 + random_words(label, shape, "uint8") % 5) * signs(label + "/sign", shape)).astype(dtype)


def linear_inputs(
    for_input: Recipe, for_weight: Recipe, shape: tuple[int, ...], outputs: int, dtype: np.dtype
) -> dict[str, np.ndarray]:
    """The array arguments of `linear_step`, for an input of `shape`."""
    label = f"{for_weight.scheme}/{shape}"
    return {
        "x": summable(label + "/x", for_input, shape, dtype),
        "weight": summable(label + "/weight", for_weight, (outputs, shape[-1]), dtype),
        "grad_output": small_integers(label + "/dy", (*shape[:-1], outputs), dtype),
        "bias": small_integers(label + "/bias", (outputs,), dtype),
    }
