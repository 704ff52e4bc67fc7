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
# The `input_recipe` of a layer that quantizes only its weight.
FLOAT = "float"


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


def linear_recipes(
    recipe: RecipeLike, input_recipe: RecipeLike | None, pretraining: bool
) -> tuple[Recipe | None, Recipe]:
    """The recipes of a linear layer's input and weight. An input that stays in float has None."""
    weight = get_recipe(recipe)
    if pretraining:
        if not weight.scheme.two_level or input_recipe is not None:
            raise ValueError(f"pretraining is an NVFP4 recipe: give recipe='nvfp4' and no input_recipe; got {recipe}")
        names_dialect = isinstance(recipe, Recipe) or (isinstance(recipe, str) and ":" in recipe)
        if names_dialect and weight.dialect != PRETRAINING_ROWS.dialect:
            raise ValueError(
                f"pretraining has only TransformerEngine's arithmetic: give recipe='nvfp4' or 'nvfp4:te'; got {recipe}"
            )
        return PRETRAINING_ROWS, PRETRAINING_TILES
    if isinstance(input_recipe, str) and input_recipe.strip().lower() == FLOAT:
        return None, weight
    inputs = weight if input_recipe is None else get_recipe(input_recipe)
    _check_pair(inputs, "inputs", weight, "weights")
    return inputs, weight


def gradient_recipe(
    grad_recipe: RecipeLike | None, inputs: Recipe | None, weight: Recipe, pretraining: bool
) -> Recipe | None:
    """The recipe of the output's gradient, or None if the backward products are not quantized."""
    if grad_recipe is None:
        return PRETRAINING_ROWS if pretraining else None
    if pretraining:
        raise ValueError("pretraining quantizes gradients in its own way, so it takes no grad_recipe")
    if inputs is None:
        raise ValueError("grad_recipe quantizes both operands of the backward products, so inputs cannot stay in float")
    gradients = get_recipe(grad_recipe)
    _check_pair(gradients, "gradients", weight, "weights")
    _check_pair(gradients, "gradients", inputs, "inputs")
    return gradients


def is_mixed(left: Recipe | None, right: Recipe) -> bool:
    """Whether no scaled product takes the pair, so that they are dequantized and multiplied as floats."""
    return left is None or left.scheme.block[1] != right.scheme.block[1]


def _check_pair(left: Recipe, left_role: str, right: Recipe, right_role: str) -> None:
    if is_mixed(left, right) and left.scheme.element.bits < 8:
        raise ValueError(
            f"{left.scheme} {left_role} cannot meet {right.scheme} {right_role}: their blocks differ in width, "
            f"which only 8-bit {left_role} allow"
        )


def has_tensor_scale(recipe: Recipe | None) -> bool:
    """Whether one scale depends on the whole tensor: a global scale, or a per-tensor one."""
    return recipe is not None and (recipe.scheme.two_level or recipe.scheme.per_tensor)


def check_static(inputs: Recipe | None, pretraining: bool) -> None:
    if pretraining:
        raise ValueError("pretraining takes every scale from the step's own tensors, so it takes no input_amax")
    if not has_tensor_scale(inputs):
        raise ValueError(f"input_amax fixes a global or per-tensor scale, and {inputs or FLOAT} inputs have neither")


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
