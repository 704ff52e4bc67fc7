"""How a tensor is cut into spans: runs of whole blocks, small enough to stay in cache between a kernel's stages."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastpath.cpu.arrays import allocate, source
from fastpath.cpu.lanes import Lanes, concatenate, full, loop, minimum, switch, where
from fastpath.cpu.memory import Memory
from fastpath.cpu.strides import copy_into
from fastpath.limits import kernel_recipe
from fpsim.records import Recipe, Scheme
from fpsim.records.recipes import is_named

LANES = 16  # the narrowest block, and the number of blocks whose scales are worked out together
STEP = 128  # elements converted together: enough independent work to hide the latency of each operation
SPAN = 2048  # columns, unless one block is wider
TILE_SPAN = 4096  # wider, because memory is slow to start on each of a tile's rows
NEAR = 1024  # elements: far enough along a row for a prefetch to arrive in time
TALL = 128  # the rows of a tile whose span is larger than a core's own cache
MOST_BLOCKS = TILE_SPAN // LANES
_WHOLE_AXIS = 62  # as `Grid.shift`
_UNIT_SCALE = source(np.ones(1, np.float32))


class Layout(NamedTuple):
    """How codes and blocks lie within one step."""

    nibbles: Any  # 1 if a byte holds two codes
    shift: Any  # log2 of the columns that share a block


# Those of NVFP4, MXFP4, MXFP6 and MXFP8, and FP8. Each gets a loop of its own.
_USUAL_LAYOUTS = [Layout(1, 4), Layout(1, 5), Layout(0, 5), Layout(0, 7)]


class Grid(NamedTuple):
    """A tensor seen as matrices of `rows` by `columns`, under blocks of `height` by 2^`shift`."""

    rows: Any
    columns: Any
    height: Any
    shift: Any
    nibbles: Any
    row_bytes: Any
    blocks_down: Any
    blocks_across: Any
    span: Any
    spans_across: Any
    spans: Any
    per_expert: Any  # 1 if each matrix has a global scale of its own
    usual_layout: Any  # an index into `_USUAL_LAYOUTS`, or -1


class Span(NamedTuple):
    expert: Lanes  # whose global scale it takes
    first_row: Lanes  # counted through all the matrices
    stop_row: Lanes
    column: Lanes
    columns: Lanes
    first_block: Lanes
    blocks: Lanes


class Step(NamedTuple):
    """`STEP` elements of one row. In a usual step the layout is a constant, and there are no stops to watch for."""

    usual: bool
    layout: Layout
    block: Lanes  # counted from the start of the span
    element: Lanes
    element_stop: Lanes | None
    byte: Lanes
    byte_stop: Lanes | None

    def spread(self, by_block: Memory) -> Lanes:
        """For each element, its block's value."""
        values = [by_block.load(self.block + (lane >> self.layout.shift)) for lane in range(0, STEP, LANES)]
        return concatenate([full(value, value.dtype, LANES) for value in values])


@lru_cache(maxsize=256)
def supported(recipe: Recipe) -> Recipe:
    if not is_named(recipe):
        raise NotImplementedError(f"the fastpath has only the built-in recipes, and {recipe} is not one of them")
    return kernel_recipe(recipe)


def along_rows(recipe: Recipe) -> Recipe:
    """For blocks down columns, which the kernels cannot walk: the recipe of the transposed tensor."""
    return replace(recipe, scheme=replace(recipe.scheme, block=recipe.scheme.block[::-1]))


def transposed(array: np.ndarray) -> np.ndarray:
    """A row-major copy with the last two axes swapped."""
    copy = allocate(array.swapaxes(-1, -2).shape, array.dtype)
    bits = f"u{array.itemsize}"
    if copy.size:
        copy_into(copy.view(bits), array.view(bits).swapaxes(-1, -2))
    return copy


def global_scales(global_scale: np.ndarray | None) -> np.ndarray:
    return _UNIT_SCALE if global_scale is None else source(global_scale)


@lru_cache(maxsize=256)
def grid_of(scheme: Scheme, shape: tuple[int, ...], nibbles: bool, per_expert: bool) -> Grid:
    *leading, rows, columns = (1, 1, *map(int, shape))
    matrices, (height, width) = prod(leading), scheme.block
    if not (scheme.tiled or per_expert):
        matrices, rows = 1, matrices * rows
    if height is None or (height == 1 and width and columns % width == 0):
        rows, columns = 1, rows * columns  # no block ends with a row, so short rows need not make short spans
    span = columns if scheme.block == (1, None) else TILE_SPAN if scheme.tiled else SPAN
    shift = _WHOLE_AXIS if width is None else width.bit_length() - 1
    layout, down, across = Layout(int(nibbles), min(shift, 7)), -(-rows // (height or 1)), -(-columns // span)
    return Grid(
        rows=rows,
        columns=columns,
        height=height or 1,
        shift=shift,
        nibbles=layout.nibbles,
        row_bytes=-(-columns >> nibbles),
        blocks_down=down,
        blocks_across=-(-columns >> shift),
        span=span,
        spans_across=across,
        spans=matrices * down * across,
        per_expert=int(per_expert),
        usual_layout=_USUAL_LAYOUTS.index(layout) if layout in _USUAL_LAYOUTS else -1,
    )


def span_size(grid: Grid) -> int:
    return min(grid.height, grid.rows) * min(grid.span, grid.columns)


def span_at(grid: Grid, index: Lanes) -> Span:
    band = index // grid.spans_across
    matrix = band // grid.blocks_down
    row = (band - matrix * grid.blocks_down) * grid.height
    column = (index - band * grid.spans_across) * grid.span
    columns = minimum(grid.span, grid.columns - column)
    return Span(
        expert=matrix * grid.per_expert,
        first_row=matrix * grid.rows + row,
        stop_row=matrix * grid.rows + minimum(row + grid.height, grid.rows),
        column=column,
        columns=columns,
        first_block=band * grid.blocks_across + (column >> grid.shift),
        blocks=((columns - 1) >> grid.shift) + 1,
    )


def sweep(grid: Grid, span: Span, row: Lanes, usual: Lanes, convert: Callable[[Step], None]) -> None:
    """Convert one row of a span: in usual steps as far as they go, if the caller allows them, and then in any."""
    element, above = row * grid.columns + span.column, row * grid.row_bytes
    whole = where(usual & (grid.usual_layout >= 0), span.columns & -STEP, 0)

    def steps(layout: Layout, start: Any, stop: Lanes, element_stop: Any = None, byte_stop: Any = None) -> None:
        byte = above + (span.column >> layout.nibbles)
        for column in loop(start, stop, STEP):
            elements, codes = (element + column, element_stop), (byte + (column >> layout.nibbles), byte_stop)
            convert(Step(element_stop is None, layout, column >> grid.shift, *elements, *codes))

    switch(grid.usual_layout, [partial(steps, layout, 0, whole) for layout in _USUAL_LAYOUTS])
    steps(Layout(grid.nibbles, grid.shift), whole, span.columns, element + span.columns, above + grid.row_bytes)
