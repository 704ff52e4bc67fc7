"""Block quantization and its inverse: what all recipes share, around their dialect's arithmetic."""

from typing import Any

import numpy as np

from fpsim.blocks import Grid, block_amax
from fpsim.codec import chunks, code_values
from fpsim.dialects import dialect_of
from fpsim.dialects.base import ONE, Dialect
from fpsim.records import Packed, Quantized, Recipe, RecipeLike, Scheme, get_recipe
from fpsim.records.arguments import as_global_scale, as_input, as_scales, wide_dtype


@np.errstate(invalid="ignore")
def amax(x: Any) -> np.ndarray:
    """The largest finite magnitude, as a float32 of shape (); 0 if there is none."""
    largest = np.float32(0)
    for (piece,) in chunks(as_input(x, cast=False)):
        magnitude = np.abs(piece.astype(np.float32, copy=False))
        largest = np.maximum(largest, magnitude.max(where=magnitude < np.inf, initial=0))
    return np.asarray(largest)


def expert_scales(x: Any, recipe: RecipeLike) -> np.ndarray:
    """For a 3-D tensor, the global scale that each expert would get alone; pass it to `quantize`."""
    x, recipe = as_input(x, cast=False), get_recipe(recipe)
    if x.ndim != 3 or not recipe.scheme.two_level:
        raise ValueError(f"per-expert scales need a 3-D tensor and a two-level recipe, got {x.shape} and {recipe}")
    return automatic_scale(dialect_of(recipe, x.dtype), np.array([amax(expert) for expert in x], np.float32))


@np.errstate(all="ignore")
def automatic_scale(dialect: Dialect, tensor_amax: np.ndarray) -> np.ndarray:
    return np.where(tensor_amax == 0, dialect.global_scale_of_zeros, dialect.global_scale(tensor_amax))


def quantize(x: Any, recipe: RecipeLike, *, global_scale: Any = None, scales: Any = None) -> Quantized:
    """Quantize in the scheme's blocks. The block `scales` and the `global_scale` come from `x` unless given."""
    x = as_input(x, cast=False)
    return quantize_with(dialect_of(get_recipe(recipe), x.dtype), x, global_scale, scales)


@np.errstate(all="ignore")
def quantize_with(dialect: Dialect, x: np.ndarray, global_scale: Any = None, scales: Any = None) -> Quantized:
    recipe, scheme = dialect.recipe, dialect.recipe.scheme
    grid, static = Grid(scheme, x.shape), scales is not None
    if global_scale is not None:
        global_scale = as_global_scale(global_scale, recipe, x.shape)
    if static:
        scales = as_scales(scales, recipe, x.shape).reshape(grid.stacked_scales)
    else:
        of_zeros = dialect.stored_scale(_limited(np.zeros(1, np.float32), recipe), np.ones(1, np.float32))
        scales = np.full(grid.stacked_scales, of_zeros)
    stacked, codes = x.reshape(grid.stacked), np.empty(grid.stacked, np.uint8)
    largest = block_amax(x, scheme).reshape(grid.stacked_scales)
    if global_scale is None and scheme.two_level:
        global_scale = automatic_scale(dialect, _shared_amax(x, largest, scheme))
    lifted_scale, lift = _lifted(_per_matrix(global_scale, grid), dialect)

    nan_scale: Any = np.float32("nan") if scheme.scale_format is None else scheme.scale_format.nan_code
    if static and scheme.element.nan_code is not None:
        largest[...] = 0  # no block is lost: each NaN has a code of its own, and infinity saturates
    for window in grid.windows():
        blocks, a = window.cut(stacked).astype(np.float32, copy=False), window.per_block(largest)
        g, factor, finite = lifted_scale[window.blocks[0]], lift[window.blocks[0]], np.isfinite(a)
        if not finite.all():
            blocks, a = np.where(finite, blocks, np.float32(0)), np.where(finite, a, np.float32(0))
        if (factor != 1).any():
            blocks, a = blocks * factor, a * factor
        if static:
            stored = window.per_block(scales)
            scaled = dialect.scaled_by_given(blocks, dialect.scale_value(stored), g)
            scaled = np.where(np.isnan(scaled) & ~np.isnan(blocks), blocks * 0, scaled)  # 0/0, under a zero scale
        else:
            a = _limited(a, recipe)
            stored = dialect.chosen_scale(blocks, a, g)
            scaled = dialect.scaled(blocks, a, dialect.scale_value(stored), g)
        block_codes = dialect.codes(scaled)
        if not finite.all():
            block_codes, stored = block_codes * finite, np.where(finite, stored, nan_scale)
        window.paste(block_codes, codes)
        window.per_block(scales)[...] = stored
    return Quantized(codes.reshape(x.shape), scales.reshape(grid.scales_shape), global_scale, recipe)


def _limited(a: np.ndarray, recipe: Recipe) -> np.ndarray:
    return np.clip(a, np.float32(recipe.floor or 0), np.float32(recipe.bound or np.inf)) if recipe.limits else a


def _shared_amax(x: np.ndarray, largest: np.ndarray, scheme: Scheme) -> np.ndarray:
    """The largest finite magnitude under each global scale, from those of the blocks where they are finite."""
    if not scheme.global_per_row:
        top = np.asarray(largest.max(initial=0))
        return top if np.isfinite(top) else amax(x)
    tops = largest.max(axis=(1, 2), initial=0).reshape(x.shape[:-1])
    for row in map(tuple, np.argwhere(~np.isfinite(tops))):
        tops[row] = amax(x[row])
    return tops


def _per_matrix(global_scale: np.ndarray | None, grid: Grid) -> np.ndarray:
    g = ONE if global_scale is None else global_scale
    return np.broadcast_to(np.reshape(g, (-1, 1, 1, 1, 1)), (grid.stacked[0], 1, 1, 1, 1))


def _lifted(g: np.ndarray, dialect: Dialect) -> tuple[np.ndarray, np.ndarray]:
    """An extreme global scale moved to mid-range, and the power of two that moves the elements with it.

    The libraries' reciprocals overflow there. Moving both keeps every quotient, and so their order of operations.
    """
    divides = dialect.recipe.global_divides
    small, large = (g > 2.0**110, g < 2.0**-120) if divides else (g < 2.0**-110, g > 2.0**120)
    lift = np.where(small & dialect.lifts_vanishing, np.float32(2.0**64), np.where(large, np.float32(2.0**-64), ONE))
    return (g / lift if divides else g * lift), lift


def dequantize(q: Quantized | Packed, dtype: Any = "float32") -> np.ndarray:
    """Element times scale in float32, then rounded to `dtype`: float32, float16 or bfloat16."""
    if not isinstance(q, Quantized | Packed):
        raise TypeError(f"dequantize takes a Quantized or a Packed, got {type(q).__name__}")
    q = (q.unpack() if isinstance(q, Packed) else q).checked()
    return dequantize_with(dialect_of(q.recipe, wide_dtype(dtype)), q)


@np.errstate(all="ignore")
def dequantize_with(dialect: Dialect, q: Quantized) -> np.ndarray:
    grid = Grid(q.recipe.scheme, q.shape)
    codes, scales = q.codes.reshape(grid.stacked), q.scales.reshape(grid.stacked_scales)
    g, out = _per_matrix(q.global_scale, grid), np.empty(grid.stacked, dialect.dtype)
    for window in grid.windows():
        elements = code_values(dialect.element).take(window.cut(codes))
        s = dialect.scale_value(window.per_block(scales))
        window.paste(dialect.dequantized(elements, s, g[window.blocks[0]]), out)
    return out.reshape(q.shape)
