"""quantize. Each span goes through three stages: its blocks' maxima, their scales, and its elements' codes."""

from typing import Any, NamedTuple

import numpy as np
from numba.types import float32, int32, uint8, uint16

from fastpath.cpu import floats, pool
from fastpath.cpu.arrays import allocate, as_floats, as_scale, source, target
from fastpath.cpu.dialects import TIES_AWAY, TIES_TO_EVEN, Block, Dialect, automatic_scale, block_scale, dialect_of
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes, full, loop, maximum, only_if, switch, when, where
from fastpath.cpu.memory import Memory
from fastpath.cpu.reductions import block_maxima, largest_magnitude
from fastpath.cpu.spans import (
    LANES,
    MOST_BLOCKS,
    NEAR,
    STEP,
    TALL,
    Grid,
    Span,
    Step,
    global_scales,
    grid_of,
    span_at,
    span_size,
    supported,
    sweep,
)
from fastpath.cpu.swizzling import swizzled
from fastpath.cpu.tracing import traced
from fastpath.dispatch import compilable
from fpsim.records import Packed, RecipeLike, packed_shapes
from fpsim.records.arguments import is_torch, to_torch


class Job(NamedTuple):
    """The flat arrays of one call."""

    x: Any
    data: Any
    scales: Any  # as bytes, whatever their type
    global_scales: Any
    tensor_amax: Any  # if one block is the whole tensor; negative otherwise


class Level(NamedTuple):
    """An extreme global scale is moved to mid-range, and the elements are lifted by the same power of two."""

    g: Lanes
    lift: Lanes


@compilable
def quantize(x: Any, recipe: RecipeLike, *, global_scale: Any = None, swizzle: bool = False) -> Packed:
    """Quantize in blocks along the last axis. A two-level recipe takes its global scale from `x` unless given one."""
    values, recipe = as_floats(x, cast=False), supported(recipe)
    scheme, shape, flat = recipe.scheme, values.shape, source(values)
    data = allocate(packed_shapes(recipe, shape, swizzle)[0], np.uint8)
    scales = allocate(scheme.scales_shape(shape), np.uint8 if scheme.scale_format else np.float32)
    if global_scale is not None:
        global_scale = as_scale(global_scale, recipe, shape)
    elif scheme.two_level:
        global_scale = np.asarray(automatic_scale(recipe, largest_magnitude(flat, finite_only=True), values.dtype))

    if flat.size:
        tensor_amax = largest_magnitude(flat, finite_only=False) if scheme.per_tensor else -1.0
        job = Job(flat, target(data), target(scales).view(np.uint8), global_scales(global_scale), tensor_amax)
        grid = grid_of(scheme, shape, scheme.element.bits == 4, job.global_scales.size > 1)
        pool.run(_quantize, grid.spans, span_size(grid), job, grid, dialect_of(recipe))
    elif scales.size:  # a row or a tensor with no elements still has a scale, which is that of a zero
        scales[...] = quantize(np.zeros(1, values.dtype), recipe).scales.item()

    parts: list[Any] = [data, swizzled(scales) if swizzle else scales, global_scale]
    if is_torch(x):
        parts = [None if part is None else to_torch(part) for part in parts]
    return Packed(parts[0], parts[1], parts[2], recipe, shape, swizzle)


@kernel
def _quantize(job: Job, grid: Grid, dialect: Dialect, start: int, stop: int) -> None:
    for index in range(start, stop):
        _quantize_span(job, grid, dialect, index)


@traced
def _quantize_span(job: Job, grid: Grid, dialect: Dialect, index: Lanes) -> None:
    span = span_at(grid, index)
    level = _level(job.global_scales.load(span.expert), dialect.global_divides)
    maxima, factors = Memory.on_stack(int32, MOST_BLOCKS), Memory.on_stack(float32, MOST_BLOCKS)
    given = full(job.tensor_amax, float32, LANES)
    switch(job.tensor_amax < 0, [lambda: maxima.store(0, given), lambda: block_maxima(job.x, grid, span, maxima)])
    not_finite, extreme = _scale_blocks(job, span, level, dialect, maxima, factors)

    # Memory would stand idle while codes are worked out, so the same place in the next span is fetched meanwhile.
    ahead = where(span.column + span.columns < grid.columns, grid.span, grid.height * grid.columns - span.column)
    ahead = where(grid.height >= TALL, NEAR, ahead)  # there the next span would push this one out of the cache

    def convert(step: Step) -> None:
        job.x.prefetch(step.element + ahead, STEP)
        x = job.x.load(step.element, STEP, step.element_stop)
        _store(job.data, step, _codes(x, step, step.spread(factors), level, dialect))

    usual = (level.lift == 1) & ~dialect.unscales_first & (dialect.ties == TIES_TO_EVEN)
    usual &= ~(extreme & dialect.divides)
    for row in loop(span.first_row, span.stop_row):
        sweep(grid, span, row, usual, convert)
        with only_if((grid.nibbles & span.columns) != 0):  # an odd row's padding is zero, whatever a zero's code
            last = (row + 1) * grid.row_bytes - 1
            job.data.store(last, job.data.load(last) & 0xF)
        with only_if(not_finite):
            for column in loop(0, span.columns):
                with only_if(maxima.load(column >> grid.shift) >= floats.INFINITY):
                    job.data.store(row * grid.row_bytes + ((span.column + column) >> grid.nibbles), full(0, uint8))


def _level(g: Lanes, divides: Lanes) -> Level:
    small, large = where(divides, g > 2.0**110, g < 2.0**-110), where(divides, g < 2.0**-120, g > 2.0**120)
    lift = where(small, 2.0**64, where(large, 2.0**-64, full(1, float32)))
    return Level(where(divides, g / lift, g * lift), lift)


def _scale_blocks(
    job: Job, span: Span, level: Level, dialect: Dialect, maxima: Memory, factors: Memory
) -> tuple[Lanes, Lanes]:
    """Store each block's scale and the factor for its elements.

    Tell whether any block is not finite, and whether any float32 scale is extreme.
    """
    highest, extreme = Memory.on_stack(int32, LANES), Memory.on_stack(int32, 1)
    highest.store(0, full(0, int32, LANES))
    extreme.store(0, full(0, int32))
    for block in loop(0, span.blocks, LANES):
        a = maxima.load(block, LANES)
        highest.store(0, maximum(highest.load(0, LANES), a))
        stored, factor = block_scale(Block(a.view(float32) * level.lift, level.g, dialect, job.x.dtype))
        factors.store(block, factor)
        stored = where(a < floats.INFINITY, stored, dialect.nan_scale)
        at, stop = span.first_block + block, span.first_block + span.blocks
        with only_if(dialect.wide_scales):
            job.scales.view(int32).store(at, stored, stop)
            moderate = (factor >= floats.MODERATE[0]) & (factor <= floats.MODERATE[1])
            extreme.store(0, extreme.load(0) | (~moderate).any().to(int32))
        with only_if(~dialect.wide_scales):
            job.scales.store(at, stored.to(uint8), stop)
    return (highest.load(0, LANES) >= floats.INFINITY).any(), extreme.load(0) != 0


def _codes(x: Lanes, step: Step, factor: Lanes, level: Level, dialect: Dialect) -> Lanes:
    """Factors are positive, so magnitudes are scaled and rounded by themselves, and the signs are added last."""
    size, signs = floats.magnitudes(x), floats.sign_bytes(x)
    if not step.usual:
        size = size * level.lift * where(dialect.unscales_first, 1 / level.g, 1)
    one_scale = step.usual and 1 << step.layout.shift == STEP  # which only FP8 has

    def divided() -> list[Lanes]:
        return [floats.quotients_for_fp8(size, factor.first()) if one_scale else size / factor]

    bits = switch(dialect.divides, [lambda: [size * factor], divided])[0].view(int32)
    if not step.usual or step.layout.nibbles:
        signs = when(dialect.zero_sign != 0, lambda: where(bits == 0, dialect.zero_sign, signs), signs)
    if not step.usual:
        # A tie's last bit is clear, so an odd neighbour of each value breaks ties and changes nothing else.
        bits = when(dialect.ties != TIES_TO_EVEN, lambda: maximum(bits - (dialect.ties != TIES_AWAY), 0) | 1, bits)
    return floats.nearest_codes(bits, signs, dialect.element)


def _store(data: Memory, step: Step, codes: Lanes) -> None:
    def in_pairs() -> None:
        pairs = codes.view(uint16)
        data.store(step.byte, floats.part(pairs | (pairs >> 4), 0, uint8), step.byte_stop)

    switch(step.layout.nibbles, [lambda: data.store(step.byte, codes, step.byte_stop), in_pairs])
