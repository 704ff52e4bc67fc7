"""quantize. Each span goes through three stages: its blocks' maxima, their scales, and its elements' codes."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba.types import float32, int32, uint8, uint16, uint32

from fastpath.cpu import floats, pool
from fastpath.cpu.arrays import allocate, as_floats, as_scale, source, target
from fastpath.cpu.dialects import (
    TIES_AWAY,
    TIES_TO_EVEN,
    Block,
    Dialect,
    Level,
    automatic_scale,
    block_scale,
    dialect_of,
    level_of,
)
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes, full, indices, loop, maximum, minimum, only_if, switch, when, where
from fastpath.cpu.memory import Memory
from fastpath.cpu.reductions import block_maxima, largest_magnitude
from fastpath.cpu.searching import four_or_six
from fastpath.cpu.spans import (
    LANES,
    MOST_BLOCKS,
    NEAR,
    STEP,
    TALL,
    Grid,
    Span,
    Step,
    along_rows,
    global_scales,
    grid_of,
    span_at,
    span_size,
    supported,
    sweep,
    transposed,
)
from fastpath.cpu.swizzling import swizzled
from fastpath.cpu.tracing import traced
from fastpath.dispatch import compilable
from fastpath.limits import kernel_layout
from fpsim.records import Packed, Recipe, RecipeLike, get_recipe, packed_shapes
from fpsim.records.arguments import as_scales, is_torch, to_torch
from fpsim.records.layouts import ROW_MAJOR, SWIZZLED, ScaleLayout

# Under a moderate scale, no quotient of a smaller element overflows.
_LARGE_BITS = floats.float32_bits(2.0**64)


class Job(NamedTuple):
    """The flat arrays of one call."""

    x: Any
    data: Any
    scales: Any  # as bytes, whatever their type
    global_scales: Any
    tensor_amax: Any  # if one block is the whole tensor; negative otherwise
    static: Any  # whether `scales` already holds the scales to use


@compilable
def quantize(
    x: Any,
    recipe: RecipeLike,
    *,
    global_scale: Any = None,
    scales: Any = None,
    swizzle: bool = False,
    layout: str | ScaleLayout | None = None,
) -> Packed:
    """Quantize in the scheme's blocks. The block `scales` and the `global_scale` come from `x` unless given."""
    values, recipe = as_floats(x, cast=False), supported(get_recipe(recipe))
    shape, layout = values.shape, kernel_layout(recipe, layout, swizzle)
    recipe.scheme.scales_shape(shape)  # which refuses a tensor without the axes that blocks run along
    global_scale = None if global_scale is None else as_scale(global_scale, recipe, shape)
    given = None if scales is None else as_scales(scales, recipe, shape)
    return packed_like(x, _row_major(values, recipe, global_scale, given), recipe, shape, layout)


def packed_like(
    x: Any, row_major: tuple[Any, ...], recipe: Recipe, shape: tuple[int, ...], layout: ScaleLayout
) -> Packed:
    """In the caller's kind of array, and with the scales in `layout`."""
    parts = list(row_major)
    if layout is not ROW_MAJOR:
        parts[1] = swizzled(parts[1]) if layout == SWIZZLED else layout.write(parts[1])
    if is_torch(x):
        parts = [None if part is None else to_torch(part) for part in parts]
    return Packed(parts[0], parts[1], parts[2], recipe, shape, other_layout=None if layout is ROW_MAJOR else layout)


def _row_major(
    values: np.ndarray, recipe: Recipe, global_scale: np.ndarray | None, given: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The data, the scales and the global scale. `given` is ours to write to."""
    scheme, shape = recipe.scheme, values.shape
    if scheme.block[1] == 1:
        given = None if given is None else transposed(given)
        data, scales, _ = _row_major(transposed(values), along_rows(recipe), None, given)
        return transposed(data), transposed(scales), None
    flat, data = source(values), allocate(packed_shapes(recipe, shape, False)[0], np.uint8)
    scales_dtype, static = np.uint8 if scheme.scale_format else np.float32, given is not None
    scales = allocate(scheme.scales_shape(shape), scales_dtype) if given is None else given
    if global_scale is None and scheme.two_level:
        global_scale = np.asarray(automatic_scale(recipe, largest_magnitude(flat, finite_only=True), values.dtype))

    if flat.size:
        each_g = global_scales(global_scale)
        grid = grid_of(scheme, shape, scheme.element.bits == 4, each_g.size > 1)
        tensor_amax = largest_magnitude(flat, finite_only=False) if scheme.per_tensor and not static else -1.0
        if recipe.facts.searches and not static:
            four_or_six(flat, grid, each_g, target(scales), squared=recipe.dialect.endswith("-mse"))
            static = True
        job = Job(flat, target(data), target(scales).view(np.uint8), each_g, tensor_amax, static)
        pool.run(quantize_spans, grid.spans, span_size(grid), job, grid, dialect_of(recipe))
    elif scales.size and not static:  # a row or a tensor with no elements still has a scale, which is that of a zero
        scales[...] = _row_major(np.zeros(1, values.dtype), recipe, None, None)[1].item()
    return data, scales, global_scale


@kernel
def quantize_spans(job: Job, grid: Grid, dialect: Dialect, start: int, stop: int) -> None:
    for index in range(start, stop):
        _quantize_span(job, grid, dialect, index)


@traced
def _quantize_span(job: Job, grid: Grid, dialect: Dialect, index: Lanes) -> None:
    span = span_at(grid, index)
    level = level_of(job.global_scales.load(span.expert), dialect.global_divides)
    maxima, factors = Memory.on_stack(int32, MOST_BLOCKS), Memory.on_stack(float32, MOST_BLOCKS)
    given = full(job.tensor_amax, float32, LANES)
    switch(job.tensor_amax < 0, [lambda: maxima.store(0, given), lambda: block_maxima(job.x, grid, span, maxima)])
    not_finite, extreme = _scale_blocks(job, span, level, dialect, maxima, factors)

    # Memory would stand idle while codes are worked out, so the same place in the next span is fetched meanwhile.
    ahead = where(span.column + span.columns < grid.columns, grid.span, grid.height * grid.columns - span.column)
    ahead = where(grid.height >= TALL, NEAR, ahead)  # there the next span would push this one out of the cache

    def convert(step: Step) -> None:
        job.x.prefetch(step.element + ahead, STEP)
        if step.usual:  # a branch within the arithmetic would spill all that is in flight
            ways = [dialect._replace(divides=False), dialect._replace(divides=True)]
            switch(dialect.divides, [partial(_convert, job, step, factors, level, way) for way in ways])
        else:
            _convert(job, step, factors, level, dialect)

    usual = (level.lift == 1) & ~dialect.unscales_first & (dialect.ties == TIES_TO_EVEN)
    usual &= ~(extreme & (dialect.divides | job.static)) & ~dialect.narrows
    for row in loop(span.first_row, span.stop_row):
        sweep(grid, span, row, usual, convert)
        with only_if((grid.nibbles & span.columns) != 0):  # an odd row's padding is zero, whatever a zero's code
            last = (row + 1) * grid.row_bytes - 1
            job.data.store(last, job.data.load(last) & 0xF)
        with only_if(not_finite & ~_keeps_blocks(job, dialect)):
            for column in loop(0, span.columns):
                with only_if(maxima.load(column >> grid.shift) >= floats.INFINITY):
                    job.data.store(row * grid.row_bytes + ((span.column + column) >> grid.nibbles), full(0, uint8))
        with only_if(not_finite & _keeps_blocks(job, dialect)):
            first = row * grid.columns + span.column
            _mark_nans(job, first, first + span.columns, dialect)


def _convert(job: Job, step: Step, factors: Memory, level: Level, dialect: Dialect) -> None:
    """With few registers, float32 goes half a step at a time."""
    count = STEP // 2 if step.usual and job.x.dtype == float32 and not floats.has_wide_vectors() else STEP
    factor = step.spread(factors)
    for first in range(0, STEP, count):
        x = job.x.load(step.element + first, count, step.element_stop)
        codes = _codes(x, step, factor[first : first + count], level, dialect)
        _store(job.data, step._replace(byte=step.byte + (first >> step.layout.nibbles)), codes)


def _keeps_blocks(job: Job, dialect: Dialect) -> Lanes:
    """Under a caller's scale infinity saturates, and NaN spoils no other element if it has a code of its own."""
    return job.static & (dialect.nan_code != 0)


def _mark_nans(job: Job, start: Lanes, stop: Lanes, dialect: Dialect) -> None:
    for at in loop(start, stop, LANES):
        x = job.x.load(at, LANES, stop)
        nan = (floats.sign_bytes(x) & 0x80) | dialect.nan_code
        is_nan = floats.magnitudes(x).view(int32) > floats.INFINITY
        job.data.store(at, where(is_nan, nan, job.data.load(at, LANES, stop)), stop)


def _scale_blocks(
    job: Job, span: Span, level: Level, dialect: Dialect, maxima: Memory, factors: Memory
) -> tuple[Lanes, Lanes]:
    """Store each block's scale and the factor for its elements.

    Tell whether any block is not finite, and whether any factor or element is extreme.
    """
    highest, extreme = Memory.on_stack(int32, LANES), Memory.on_stack(int32, 1)
    highest.store(0, full(0, int32, LANES))
    extreme.store(0, full(0, int32))
    for block in loop(0, span.blocks, LANES):
        a = maxima.load(block, LANES)
        highest.store(0, maximum(highest.load(0, LANES), a))
        at, stop = span.first_block + block, span.first_block + span.blocks
        given = when(job.static, partial(_given_scales, job, dialect, at, stop), full(0, int32, LANES))
        lifted = a.view(float32) * level.lift
        stored, factor = block_scale(Block(lifted, level.g, dialect, job.x.dtype, job.static, given))
        factors.store(block, factor)
        stored = where(a < floats.INFINITY, stored, dialect.nan_scale)
        with only_if(dialect.wide_scales | job.static):
            moderate = (factor >= floats.MODERATE[0]) & (factor <= floats.MODERATE[1]) & (a < _LARGE_BITS)
            in_span = indices(LANES) < (span.blocks - block)
            extreme.store(0, extreme.load(0) | (~moderate & in_span).any().to(int32))
        with only_if(dialect.wide_scales & ~_keeps_blocks(job, dialect)):
            job.scales.view(int32).store(at, stored, stop)
        with only_if(~dialect.wide_scales & ~_keeps_blocks(job, dialect)):
            job.scales.store(at, stored.to(uint8), stop)
    return (highest.load(0, LANES) >= floats.INFINITY).any(), extreme.load(0) != 0


def _given_scales(job: Job, dialect: Dialect, at: Lanes, stop: Lanes) -> Lanes:
    ways = [
        lambda: [job.scales.load(at, LANES, stop).to(int32)],
        lambda: [job.scales.view(int32).load(at, LANES, stop)],
    ]
    return switch(dialect.wide_scales, ways)[0]


def _codes(x: Lanes, step: Step, factor: Lanes, level: Level, dialect: Dialect) -> Lanes:
    """Factors are positive, so magnitudes are scaled and rounded by themselves, and the signs are added last."""
    order = floats.Dealing(x.dtype)
    size, signs, factor = order.magnitudes(x), floats.sign_bytes(x), order.dealt(factor)
    if not step.usual:
        size = size * level.lift * where(dialect.unscales_first, 1 / level.g, 1)
    one_scale = step.usual and 1 << step.layout.shift == STEP  # which only formats of a byte have

    def divided() -> list[Lanes]:
        return [floats.quotients_for_fp8(size, factor.first()) if one_scale else size / factor]

    def narrowed() -> Lanes:
        return (floats.widen(floats.narrow(bits.view(float32), x.dtype)) * level.g).view(int32)

    def with_zeros_signed() -> Lanes:
        return where(order.low_bytes(minimum(bits.view(uint32), 1).view(int32)) == 0, dialect.zero_sign, signs)

    bits = switch(dialect.divides, [lambda: [size * factor], divided])[0].view(int32)
    if not step.usual:
        bits = where(size == 0, 0, bits & floats.MAGNITUDE)  # a caller's scale may be zero
        bits = when(dialect.narrows, narrowed, bits)
    if not step.usual or step.layout.nibbles:
        signs = when(dialect.zero_sign != 0, with_zeros_signed, signs)
    if not step.usual:
        # A tie's last bit is clear, so an odd neighbour of each value breaks ties and changes nothing else.
        bits = when(dialect.ties != TIES_TO_EVEN, lambda: maximum(bits - (dialect.ties != TIES_AWAY), 0) | 1, bits)
    return order.nearest_codes(bits, signs, dialect.element)


def _store(data: Memory, step: Step, codes: Lanes) -> None:
    def in_pairs() -> None:
        pairs = codes.view(uint16)
        data.store(step.byte, floats.part(pairs | (pairs >> 4), 0, uint8), step.byte_stop)

    switch(step.layout.nibbles, [lambda: data.store(step.byte, codes, step.byte_stop), in_pairs])
