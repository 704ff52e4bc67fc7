"""How a tensor is cut into spans: runs of whole blocks, small enough to stay in cache between a kernel's stages."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from numba.extending import register_jitable
from numba.types import float32

from fastpath.cpu.lanes import Lanes, Memory, concatenate, full
from fastpath.cpu.tracing import traced
from fpsim.records import RECIPES, Recipe, RecipeLike, Scheme, get_recipe

LANES = 16  # the narrowest block, and the blocks whose scales are worked out together
STEP = 4 * LANES  # elements converted together
SPAN = 2048  # columns, unless one block is wider
WHOLE_AXIS = 62  # as `Grid.shift`


class Grid(NamedTuple):
    """A tensor seen as matrices of `rows` by `columns`, under blocks of `height` by 2^`shift`."""

    rows: int
    columns: int
    height: int
    shift: int
    span: int
    spans_across: int
    blocks_down: int
    blocks_across: int
    row_bytes: int
    nibbles: int  # 1 if a byte holds two codes
    spans: int


class Span(NamedTuple):
    matrix: Any
    first_row: Any  # counted through all the matrices
    stop_row: Any
    column: Any
    columns: Any
    first_block: Any
    blocks: Any


def supported(recipe: RecipeLike) -> Recipe:
    """The record of a built-in recipe: the kernels know no other block shapes."""
    recipe = get_recipe(recipe)
    if RECIPES.get(recipe.name) != recipe:
        raise NotImplementedError(f"the fastpath has only the built-in recipes, and {recipe} is not one of them")
    return recipe


@lru_cache(maxsize=256)
def grid_of(scheme: Scheme, shape: tuple[int, ...], nibbles: bool, per_expert: bool) -> Grid:
    *leading, rows, columns = (1, 1, *shape)
    matrices, (height, width) = prod(leading), scheme.block
    if not (scheme.tiled or per_expert):
        matrices, rows = 1, matrices * rows
    if height is None or (height == 1 and width and columns % width == 0):
        rows, columns = 1, rows * columns  # no block ends with a row, so short rows need not make short spans
    span = max(columns, 1) if scheme.block == (1, None) else SPAN
    shift = WHOLE_AXIS if width is None else width.bit_length() - 1
    down, across, blocks_across = -(-rows // (height or 1)), -(-columns // span), -(-columns >> shift)
    row_bytes, spans = -(-columns >> nibbles), matrices * down * across
    return Grid(rows, columns, height or 1, shift, span, across, down, blocks_across, row_bytes, int(nibbles), spans)


def span_size(grid: Grid) -> int:
    return min(grid.height, grid.rows) * min(grid.span, grid.columns)


@register_jitable(error_model="numpy")
def span_at(grid: Grid, index: int) -> Span:
    band = index // grid.spans_across
    matrix = band // grid.blocks_down
    row = (band - matrix * grid.blocks_down) * grid.height
    column = (index - band * grid.spans_across) * grid.span
    columns, above = min(grid.span, grid.columns - column), matrix * grid.rows
    first_block, blocks = band * grid.blocks_across + (column >> grid.shift), ((columns - 1) >> grid.shift) + 1
    return Span(matrix, above + row, above + min(row + grid.height, grid.rows), column, columns, first_block, blocks)


@traced
def per_block() -> Memory:
    """Room on the stack for a float32 for each block of a span."""
    return Memory.on_stack(float32, SPAN // LANES)


def spread(by_block: Memory, column: Lanes, shift: Any) -> Lanes:
    """For each of the `STEP` elements from a span's `column` on, its block's value."""
    values = [by_block.load((column + lane) >> shift) for lane in range(0, STEP, LANES)]
    return concatenate([full(value, value.dtype, LANES) for value in values])
