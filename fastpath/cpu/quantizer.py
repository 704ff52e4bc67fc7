"""quantize. Each span goes through three stages: its blocks' maxima, their scales, and its elements' codes."""

from typing import Any, NamedTuple

import numpy as np
from numba.types import float32, int32, uint8, uint16

from fastpath.cpu import pool
from fastpath.cpu.arrays import as_floats, source, target, to_torch
from fastpath.cpu.dialects import TIES_AWAY, TIES_TO_EVEN, Block, Dialect, automatic_scale, block_scale, dialect_of
from fastpath.cpu.floats import INFINITY, MAGNITUDE, SIGN, fold_maximum, magnitude_bits, nearest_codes, widen
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes, Memory, full, maximum, switch, where
from fastpath.cpu.reductions import largest_magnitude
from fastpath.cpu.spans import LANES, SPAN, STEP, Grid, Span, grid_of, per_block, span_at, span_size, spread, supported
from fastpath.cpu.swizzling import swizzled
from fastpath.cpu.tracing import traced
from fpsim.records import Packed, RecipeLike, packed_shapes
from fpsim.records.arguments import as_global_scale, is_torch

_UNIT_SCALE = source(np.ones(1, np.float32))
# How an element meets its block's factor. The last is slower, and does whatever a dialect or a lift needs.
MULTIPLY, DIVIDE, ANYTHING = range(3)


def quantize(x: Any, recipe: RecipeLike, *, global_scale: Any = None, swizzle: bool = False) -> Packed:
    """Quantize in blocks along the last axis. A two-level recipe takes its global scale from `x` unless given one."""
    values, recipe = as_floats(x, cast=False), supported(recipe)
    scheme, shape, flat = recipe.scheme, values.shape, source(values)
    data = np.empty(packed_shapes(recipe, shape, swizzle)[0], np.uint8)
    scales = np.empty(scheme.scales_shape(shape), np.uint8 if scheme.scale_format else np.float32)
    if global_scale is not None:
        global_scale = as_global_scale(global_scale, recipe, shape)
    elif scheme.two_level:
        global_scale = np.asarray(automatic_scale(recipe, largest_magnitude(flat, finite_only=True), values.dtype))
    tensor_amax = largest_magnitude(flat, finite_only=False) if scheme.per_tensor else -1.0

    filled = shape
    if not flat.size:  # a row or a tensor with no elements still has a scale, which is that of a zero
        flat, filled = source(np.zeros(scales.size, values.dtype)), (scales.size, 1)
    if flat.size:
        global_scales = _UNIT_SCALE if global_scale is None else source(global_scale)
        grid = grid_of(scheme, filled, scheme.element.bits == 4, global_scales.size > 1)
        outputs = target(data) if data.size else np.empty(flat.size, np.uint8), target(scales).view(np.uint8)
        given = global_scales, tensor_amax, scales.itemsize == 4
        pool.run(_quantize, grid.spans, span_size(grid), flat, *outputs, *given, grid, dialect_of(recipe))

    parts = data, swizzled(scales) if swizzle else scales, global_scale
    if is_torch(x):
        parts = to_torch(data), to_torch(parts[1]), None if global_scale is None else to_torch(global_scale)
    return Packed(*parts, recipe, shape, swizzle)


class Global(NamedTuple):
    """An extreme global scale is moved to mid-range, and the elements are lifted by the same power of two."""

    g: Any
    lift: Any


@traced
def _per_lane_of_block(x: Memory) -> Memory:
    return Memory.on_stack(magnitude_bits(full(0, x.dtype)).dtype, LANES * LANES)


@traced
def _lift(g: Lanes, divides: Lanes) -> Lanes:
    small, large = where(divides, g > 2.0**110, g < 2.0**-110), where(divides, g < 2.0**-120, g > 2.0**120)
    return where(small, 2.0**64, where(large, 2.0**-64, full(1, float32)))


@traced
def _fill(memory: Memory, at: Any, value: Any) -> None:
    memory.store(at, full(value, memory.dtype, LANES))


@traced
def _raise_maxima(maxima: Memory, block: Any, x: Memory, magnitudes: Lanes) -> None:
    largest = widen(fold_maximum(magnitudes, magnitudes.count // LANES).view(x.dtype))
    maxima.store(block, maximum(largest.view(int32), maxima.view(int32).load(block, LANES)))


@traced
def _magnitudes(x: Memory, at: Lanes, count: int, stop: Lanes) -> Lanes:
    return magnitude_bits(x.load(at, count, stop))


@traced
def _raise_lanes(lanes: Memory, block: Lanes, magnitudes: Lanes) -> None:
    largest = lanes.load(block * LANES, LANES)
    for lane in range(0, magnitudes.count, LANES):
        largest = maximum(magnitudes[lane : lane + LANES], largest)
    lanes.store(block * LANES, largest)


@traced
def _take_lanes(lanes: Memory) -> Lanes:
    taken = lanes.load(0, LANES * LANES)
    lanes.store(0, full(0, lanes.dtype, LANES * LANES))
    return taken


@traced
def _scale_blocks(
    x: Memory, maxima: Memory, factors: Memory, block: Lanes, scales: Memory, wide: Lanes, span: Span, *rest: Any
) -> Lanes:
    """Store the scales and the factors of `LANES` blocks, and tell whether any of them is not finite."""
    level, dialect = rest
    a = maxima.load(block, LANES)
    stored, factor = block_scale(Block(a * level.lift, level.g, dialect, x.dtype))
    broken = a.view(int32) >= INFINITY
    stored, at, stop = (
        where(broken, dialect.nan_scale, stored),
        span.first_block + block,
        span.first_block + span.blocks,
    )
    factors.store(block, factor)
    switch(
        wide,
        [lambda: scales.store(at, stored.to(uint8), stop), lambda: scales.view(int32).store(at, stored, stop)],
    )
    return broken.any()


def _any_scaling(x: Lanes, factor: Lanes, level: Global, dialect: Dialect) -> Lanes:
    x = x * level.lift * where(dialect.unscales_first, 1 / level.g, 1)
    (scaled,) = switch(dialect.divides, [lambda: [x * factor], lambda: [x / factor]])
    bits = (scaled + dialect.zero).view(int32)
    magnitude = bits & MAGNITUDE
    # A tie's last bit is clear, so an odd neighbour of each value breaks ties and changes nothing else.
    odd = where(dialect.ties == TIES_AWAY, magnitude, maximum(magnitude - 1, 0)) | 1
    sign = where(dialect.negates_zero, where(magnitude == 0, SIGN, bits), bits) & SIGN
    return (where(dialect.ties == TIES_TO_EVEN, magnitude, odd) | sign).view(float32)


@traced
def _encode_step(
    x: Memory, data: Memory, factors: Memory, row: Lanes, column: Lanes, span: Span, scaling: int, *rest: Any
) -> None:
    grid, level, dialect = rest
    first = row * grid.columns + span.column
    for line in range(0, STEP, 512 // x.dtype.bitwidth):
        x.prefetch(first + column + line + SPAN)
    values, factor = widen(x.load(first + column, STEP, first + span.columns)), spread(factors, column, grid.shift)
    if scaling == ANYTHING:
        scaled = _any_scaling(values, factor, level, dialect)
    else:
        scaled = (values / factor if scaling == DIVIDE else values * factor) + dialect.zero
    codes = nearest_codes(scaled, dialect.element)
    pairs, above = codes.view(uint16), row * grid.row_bytes
    at, stop = above + ((span.column + column) >> grid.nibbles), above + grid.row_bytes
    switch(
        grid.nibbles,
        [
            lambda: data.store(at, codes, stop),
            lambda: data.store(at, (pairs | (pairs >> 4)).to(uint8), stop),
        ],
    )


@kernel
def _quantize(
    x: Any,
    data: Any,
    scales: Any,
    global_scales: Any,
    tensor_amax: float,
    wide_scales: bool,
    grid: Grid,
    dialect: Dialect,
    start: int,
    stop: int,
) -> None:
    maxima, factors, lanes = per_block(), per_block(), _per_lane_of_block(x)
    _take_lanes(lanes)
    for index in range(start, stop):
        span = span_at(grid, index)
        g = global_scales[min(span.matrix, len(global_scales) - 1)]
        lift = _lift(g, dialect.global_divides)
        level = Global(g / lift if dialect.global_divides else g * lift, lift)

        for block in range(0, span.blocks, LANES):
            _fill(maxima, block, 0.0)
        if tensor_amax >= 0:
            maxima[0] = tensor_amax
        else:
            for row in range(span.first_row, span.stop_row):
                first = row * grid.columns + span.column
                end = first + span.columns
                if grid.shift == 4:
                    for block in range(0, span.blocks, LANES):
                        _raise_maxima(maxima, block, x, _magnitudes(x, first + 16 * block, 256, end))
                elif grid.shift == 5:
                    for block in range(0, span.blocks, LANES):
                        _raise_maxima(maxima, block, x, _magnitudes(x, first + 32 * block, 512, end))
                else:
                    for column in range(0, span.columns, 128):
                        _raise_lanes(lanes, column >> grid.shift, _magnitudes(x, first + column, 128, end))
            if grid.shift > 5:
                _raise_maxima(maxima, 0, x, _take_lanes(lanes))

        broken = False
        for block in range(0, span.blocks, LANES):
            broken |= _scale_blocks(x, maxima, factors, block, scales, wide_scales, span, level, dialect)

        for row in range(span.first_row, span.stop_row):
            if lift != 1 or dialect.unscales_first or dialect.ties != TIES_TO_EVEN:
                for column in range(0, span.columns, STEP):
                    _encode_step(x, data, factors, row, column, span, ANYTHING, grid, level, dialect)
            elif dialect.divides:
                for column in range(0, span.columns, STEP):
                    _encode_step(x, data, factors, row, column, span, DIVIDE, grid, level, dialect)
            else:
                for column in range(0, span.columns, STEP):
                    _encode_step(x, data, factors, row, column, span, MULTIPLY, grid, level, dialect)
            if grid.nibbles & span.columns:
                data[(row + 1) * grid.row_bytes - 1] &= 0xF
            if broken:
                for column in range(span.columns):
                    if not maxima[column >> grid.shift] < np.inf:
                        data[row * grid.row_bytes + ((span.column + column) >> grid.nibbles)] = 0
