"""dequantize. Each span goes through two stages: its blocks' factors, and its elements' values."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba.types import float32, int32, uint8, uint16

from fastpath.cpu import pool
from fastpath.cpu.arrays import source, target, to_torch
from fastpath.cpu.dialects import E4M3
from fastpath.cpu.floats import (
    BFLOAT16,
    INFINITY,
    MAGNITUDE,
    QUIET_NAN,
    SIGN,
    Minifloat,
    finite_values,
    minifloat,
    narrow,
)
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes, Memory, maximum, switch, where
from fastpath.cpu.spans import LANES, STEP, Grid, Span, grid_of, per_block, span_at, span_size, spread, supported
from fastpath.cpu.swizzling import unswizzled
from fastpath.cpu.tracing import traced
from fpsim.records import Packed, Quantized, Recipe, packed_shapes
from fpsim.records.arguments import as_codes, as_global_scale, is_torch, to_numpy, wide_dtype

_UNIT_SCALE = source(np.ones(1, np.float32))
_FAMILIES = ("nvfp4", "mx", "fp8")


class Decoding(NamedTuple):
    """A recipe as numbers that a kernel can take."""

    family: Any  # an index into `_FAMILIES`
    global_divides: Any
    element: Minifloat
    special_mask: Any  # a code is not a number if it has all these bits
    special_bits: Any  # and none of these beside them
    inf_code: Any


def dequantize(q: Quantized | Packed, dtype: Any = "float32") -> Any:
    """Element times scale in float32, then rounded to `dtype`: float32, float16 or bfloat16."""
    if not isinstance(q, Quantized | Packed):
        raise TypeError(f"dequantize takes a Quantized or a Packed, got {type(q).__name__}")
    recipe = supported(q.recipe)
    data, scales, global_scale, nibbles = _parts(q)
    out = np.empty(q.shape, wide_dtype(dtype))
    if out.size:
        global_scales = _UNIT_SCALE if global_scale is None else source(global_scale)
        grid = grid_of(recipe.scheme, out.shape, nibbles, global_scales.size > 1)
        arrays = source(data), source(scales).view(np.uint8), global_scales, target(out)
        pool.run(_dequantize, grid.spans, span_size(grid), *arrays, grid, _decoding(recipe))
    return to_torch(out) if is_torch(q.data if isinstance(q, Packed) else q.codes) else out


def _parts(q: Quantized | Packed) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, bool]:
    """Checked data, row-major scales and global scale, and whether a byte of the data holds two codes."""
    if isinstance(q, Packed):
        scheme, data, scales = q.recipe.scheme, to_numpy(q.data), to_numpy(q.scales)
        usual = packed_shapes(q.recipe, q.shape, q.swizzled), np.uint8, np.uint8 if scheme.scale_format else np.float32
        if ((data.shape, scales.shape), data.dtype, scales.dtype) == usual and scheme.two_level == (
            q.global_scale is not None
        ):
            nibbles = scheme.element.bits == 4
            return (
                data if nibbles else as_codes(data, scheme.element),
                unswizzled(scales, scheme.scales_shape(q.shape)) if q.swizzled else scales,
                as_global_scale(q.global_scale, q.recipe, q.shape) if scheme.two_level else None,
                nibbles,
            )
        q = q.unpack()  # which converts what is merely unusual, and refuses the rest
    q = q.checked()
    return q.codes, q.scales, q.global_scale, False


@lru_cache(maxsize=256)
def _decoding(recipe: Recipe) -> Decoding:
    fmt = recipe.scheme.element
    least_special = fmt.max_code + 1
    masks = {"none": (0, 1), "fnuz": (0xFF, least_special)}.get(fmt.specials, (least_special, least_special))
    family = _FAMILIES.index(recipe.scheme.family)
    return Decoding(family, recipe.global_divides, minifloat(fmt), *masks, fmt.inf_code or 0xFF)


def _signed(magnitude: Any, codes: Lanes) -> Lanes:
    """float32 bits under the signs of 8-bit codes."""
    return (((codes.to(int32) << 24) & SIGN) | magnitude).view(float32)


@traced
def _scale_blocks(
    scales: Memory, factors: Memory, block: Lanes, span: Span, g: Lanes, decoding: Decoding, out: Memory
) -> None:
    at, stop = span.first_block + block, span.first_block + span.blocks

    def e4m3() -> list[Lanes]:
        codes = scales.load(at, LANES, stop)
        s = where((codes & 0x7F) == 0x7F, _signed(QUIET_NAN, codes), finite_values(codes, E4M3))
        return switch(decoding.global_divides, [lambda: [s * g], lambda: [s / g]])

    def e8m0() -> list[Lanes]:
        codes = scales.load(at, LANES, stop).to(int32)
        return [where(codes == 0xFF, QUIET_NAN, maximum(codes << 23, 1 << 22)).view(float32)]

    def wide() -> list[Lanes]:
        bits = scales.view(int32).load(at, LANES, stop)
        if out.dtype == BFLOAT16:  # rounding would carry a NaN's payload into its sign
            bits = where((bits & MAGNITUDE) > INFINITY, (bits & SIGN) | QUIET_NAN, bits)
        return [bits.view(float32)]

    factors.store(block, *switch(decoding.family, [e4m3, e8m0, wide]))


@traced
def _decode_step(
    data: Memory, factors: Memory, out: Memory, row: Lanes, column: Lanes, span: Span, grid: Grid, decoding: Decoding
) -> None:
    above = row * grid.row_bytes
    at, stop = above + ((span.column + column) >> grid.nibbles), above + grid.row_bytes

    def nibbles() -> list[Lanes]:
        pairs = data.load(at, STEP // 2, stop).to(uint16)
        return [((pairs | (pairs << 4)) & 0x0F0F).view(uint8)]

    (codes,) = switch(grid.nibbles, [lambda: [data.load(at, STEP, stop)], nibbles])
    factor, special = spread(factors, column, grid.shift), (codes & decoding.special_mask) == decoding.special_bits
    products = finite_values(codes, decoding.element) * factor

    def with_specials() -> list[Lanes]:
        infinite = (codes & 0x7F) == decoding.inf_code
        return [where(special, where(infinite, _signed(INFINITY, codes) * factor, _signed(QUIET_NAN, codes)), products)]

    (values,) = switch(special.any(), [lambda: [products], with_specials])
    first = row * grid.columns + span.column
    out.store(first + column, narrow(values, out.dtype), first + span.columns)


@kernel
def _dequantize(
    data: Any, scales: Any, global_scales: Any, out: Any, grid: Grid, decoding: Decoding, start: int, stop: int
) -> None:
    factors = per_block()
    for index in range(start, stop):
        span = span_at(grid, index)
        g = global_scales[min(span.matrix, len(global_scales) - 1)]
        for block in range(0, span.blocks, LANES):
            _scale_blocks(scales, factors, block, span, g, decoding, out)
        for row in range(span.first_row, span.stop_row):
            for column in range(0, span.columns, STEP):
                _decode_step(data, factors, out, row, column, span, grid, decoding)
