"""The constants of quantized training, and the checks on its arguments."""

import operator
from typing import Any

from fpsim.records.formats import Format, FormatLike, get_format
from fpsim.records.operands import FP8_OUTPUTS
from fpsim.records.recipes import Recipe, RecipeLike, get_recipe

# NVIDIA's pretraining recipe, with TransformerEngine's arithmetic and its fixed signs for the Hadamard transform.
PRETRAINING_ROWS, PRETRAINING_TILES = get_recipe("nvfp4:te"), get_recipe("nvfp4-2d:te")
HADAMARD_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)
# A step rounds the output's gradient twice, with a stream of noise for each product.
INPUT_STREAM, WEIGHT_STREAM = 0, 1


def check_word(value: Any, what: str, bits: int) -> int:
    """A seed or a stream number as an unsigned integer."""
    try:
        word = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, got {value!r}") from None
    if not 0 <= word < 1 << bits:
        raise ValueError(f"{what} must be from 0 to 2**{bits} - 1, got {word}")
    return word


def signed_word(value: Any, what: str, bits: int) -> int:
    """The same bits as a signed integer, which is how torch and Triton carry them."""
    word = check_word(value, what, bits)
    return word - (word >> (bits - 1) << bits)


def linear_recipes(recipe: RecipeLike, input_recipe: RecipeLike | None, pretraining: bool) -> tuple[Recipe, Recipe]:
    """The recipes of a linear layer's input and weight."""
    weight = get_recipe(recipe)
    if pretraining:
        if not weight.scheme.two_level or input_recipe is not None:
            raise ValueError(f"pretraining is an NVFP4 recipe: give recipe='nvfp4' and no input_recipe; got {recipe}")
        return PRETRAINING_ROWS, PRETRAINING_TILES
    inputs = weight if input_recipe is None else get_recipe(input_recipe)
    if inputs.scheme.block[1] != weight.scheme.block[1]:
        raise ValueError(f"{inputs.scheme} inputs cannot meet {weight.scheme} weights: their blocks differ in width")
    return inputs, weight


def check_linear(x_shape: tuple[int, ...], weight_shape: tuple[int, ...]) -> None:
    if len(weight_shape) != 2:
        raise ValueError(f"the weight must be [out_features, in_features], got shape {tuple(weight_shape)}")
    if not x_shape or x_shape[-1] != weight_shape[1]:
        raise ValueError(f"the input's last axis must be in_features = {weight_shape[1]}, got shape {tuple(x_shape)}")


def fp8_format(dtype: FormatLike) -> Format:
    """One of the four FP8 types that matrix units take."""
    try:
        if (fmt := get_format(dtype)) in FP8_OUTPUTS.values():
            return fmt
    except ValueError:
        pass
    raise ValueError(f"unsupported dtype {dtype}; choose from {', '.join(FP8_OUTPUTS)}")


def blockwise_recipes(dtype: FormatLike) -> tuple[Recipe, Recipe]:
    """The recipes of a blockwise FP8 layer's input and weight."""
    fmt = fp8_format(dtype)
    return get_recipe(f"fp8-{fmt}-1x128"), get_recipe(f"fp8-{fmt}-128x128")
