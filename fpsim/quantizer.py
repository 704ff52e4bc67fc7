"""Block quantization and its inverse: what all recipes share, around their dialect's arithmetic."""

from typing import Any

import numpy as np

from fpsim.blocks import Grid, block_amax
from fpsim.codec import chunks, code_values
from fpsim.dialects import dialect_of
from fpsim.dialects.base import ONE, Dialect
from fpsim.records import Packed, Quantized, RecipeLike, get_recipe
from fpsim.records.arguments import as_global_scale, as_input, wide_dtype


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
    return np.where(tensor_amax == 0, ONE, dialect.global_scale(tensor_amax))


def quantize(x: Any, recipe: RecipeLike, *, global_scale: Any = None) -> Quantized:
    """Quantize in blocks along the last axis. A two-level recipe takes its global scale from `x` unless given one."""
    x = as_input(x, cast=False)
    return quantize_with(dialect_of(get_recipe(recipe), x.dtype), x, global_scale)


@np.errstate(all="ignore")
def quantize_with(dialect: Dialect, x: np.ndarray, global_scale: Any = None) -> Quantized:
    recipe, scheme = dialect.recipe, dialect.recipe.scheme
    grid = Grid(scheme, x.shape)
    if global_scale is not None:
        global_scale = as_global_scale(global_scale, recipe, x.shape)
    largest = block_amax(x, scheme).reshape(grid.stacked_scales)
    if global_scale is None and scheme.two_level:
        top = np.asarray(largest.max(initial=0))
        global_scale = automatic_scale(dialect, top if np.isfinite(top) else amax(x))
    lifted_scale, lift = _lifted(_per_matrix(global_scale, grid), recipe.global_divides)

    stacked, codes = x.reshape(grid.stacked), np.empty(grid.stacked, np.uint8)
    scales = np.full(grid.stacked_scales, dialect.stored_scale(np.zeros(1, np.float32), np.ones(1, np.float32)))
    nan_scale: Any = np.float32("nan") if scheme.scale_format is None else scheme.scale_format.nan_code
    for window in grid.windows():
        blocks, a = window.cut(stacked).astype(np.float32, copy=False), window.per_block(largest)
        g, factor, finite = lifted_scale[window.blocks[0]], lift[window.blocks[0]], np.isfinite(a)
        if not finite.all():
            blocks, a = np.where(finite, blocks, np.float32(0)), np.where(finite, a, np.float32(0))
        if (factor != 1).any():
            blocks, a = blocks * factor, a * factor
        stored = dialect.stored_scale(a, g)
        block_codes = dialect.codes(dialect.scaled(blocks, a, dialect.scale_value(stored), g))
        if not finite.all():
            block_codes, stored = block_codes * finite, np.where(finite, stored, nan_scale)
        window.paste(block_codes, codes)
        window.per_block(scales)[...] = stored
    return Quantized(codes.reshape(x.shape), scales.reshape(grid.scales_shape), global_scale, recipe)


def _per_matrix(global_scale: np.ndarray | None, grid: Grid) -> np.ndarray:
    g = ONE if global_scale is None else global_scale
    return np.broadcast_to(np.reshape(g, (-1, 1, 1, 1, 1)), (grid.stacked[0], 1, 1, 1, 1))


def _lifted(g: np.ndarray, divides: bool) -> tuple[np.ndarray, np.ndarray]:
    """An extreme global scale moved to mid-range, and the power of two that moves the elements with it.

    The libraries' reciprocals overflow there. Moving both keeps every quotient, and so their order of operations.
    """
    small, large = (g > 2.0**110, g < 2.0**-120) if divides else (g < 2.0**-110, g > 2.0**120)
    lift = np.where(small, np.float32(2.0**64), np.where(large, np.float32(2.0**-64), ONE))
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
