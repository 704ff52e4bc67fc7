"""How programs share out a tensor, seen as [matrices, rows, columns], and where its scales are stored."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

import torch
import triton
import triton.language as tl

from fastpath.gpu.constant import Constant
from fastpath.gpu.runtime import INTERPRETED
from fpsim.records import Scheme

# Elements a program. The interpreter's cost is by the operation, so there one program takes all it can.
ELEMENTS = 8192
FEW_ELEMENTS = 2048
INTERPRETED_ELEMENTS = 1 << 17
BYTES_PER_WARP = 4096
# A tile's width where there are rows enough to fill it: long runs of memory, yet little waste at a ragged edge.
USUAL_WIDTH = 256
# Below this many elements a tile fitted to the tensor's shape would not repay its compilation.
SMALL = 1 << 18
# Longer rows under one scale do not fit a program's registers, and are read twice.
LONGEST_ROW = 16384

# Kernel arguments whose values must not each cost a compilation.
COUNTS = ("rows", "down", "across", "scale_rows", "scale_columns")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least one that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def flat_tile(count: int) -> tuple[int, int]:
    """The number of programs for an elementwise kernel, and the elements of each."""
    size = min(power_of_two(count), INTERPRETED_ELEMENTS) if INTERPRETED else FEW_ELEMENTS
    return ceil_div(count, size), size


@dataclass(frozen=True)
class Tile(Constant):
    """A program's elements: `down` by `across` blocks of `height` by `width`, or one part of a larger block."""

    rows: int
    columns: int
    down: int
    height: int
    across: int
    width: int


@dataclass(frozen=True)
class Tiling:
    shape: tuple[int, int, int]
    tile: Tile
    down: int
    across: int
    scale_rows: int
    scale_columns: int

    @property
    def programs(self) -> int:
        return self.shape[0] * self.down * self.across

    def warps(self, itemsize: int) -> int:
        return min(max(self.tile.rows * self.tile.columns * itemsize // BYTES_PER_WARP, 4), 16)

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """The kernel arguments `rows`, `columns`, `down` and `across`."""
        return self.shape[1], self.shape[2], self.down, self.across


def strides(x: torch.Tensor) -> list[int]:
    """With 0 for an axis of length one, whose arbitrary stride would cost a compilation or hide an alignment."""
    return [stride if length > 1 else 0 for length, stride in zip(x.shape, x.stride(), strict=True)]


def stacked(shape: tuple[int, ...], scheme: Scheme, by_matrix: bool) -> tuple[int, int, int]:
    """Leading axes count as more rows, unless tiles or `by_matrix` keep the matrices apart."""
    *leading, rows, columns = (1, 1, *shape)
    return (prod(leading), rows, columns) if by_matrix or scheme.tiled else (1, prod(leading) * rows, columns)


@lru_cache(maxsize=1024)
def tiling(shape: tuple[int, int, int], block: tuple[int | None, int | None], enlarge: int = 1) -> Tiling:
    """Tiles that hold whole blocks, except those of a whole tensor, a column or a very long row."""
    (_, rows, columns), (height, width) = shape, block
    fitted = INTERPRETED or prod(shape) >= SMALL
    elements = INTERPRETED_ELEMENTS if INTERPRETED else ELEMENTS * enlarge if fitted else FEW_ELEMENTS
    most_rows, most_columns = (power_of_two(rows), power_of_two(max(columns, 2))) if fitted else (SMALL, SMALL)
    if block == (1, None) and columns <= LONGEST_ROW:
        tile_columns = most_columns if fitted else max(power_of_two(columns), USUAL_WIDTH)
    elif height is not None and width is not None and height > 1:
        tile_columns = min(most_columns, max(width, elements // min(height, most_rows)))
    else:
        tile_columns = min(most_columns, max(USUAL_WIDTH, elements // most_rows))
    tile_columns = max(tile_columns, min(most_columns, width or 1))
    tile_rows = min(most_rows, max(height or 1, elements // tile_columns))
    part_rows, part_columns = min(height or tile_rows, tile_rows), min(width or tile_columns, tile_columns)
    return Tiling(
        shape,
        Tile(tile_rows, tile_columns, tile_rows // part_rows, part_rows, tile_columns // part_columns, part_columns),
        down=ceil_div(rows, tile_rows),
        across=ceil_div(columns, tile_columns),
        scale_rows=ceil_div(rows, height) if height else 1,
        scale_columns=ceil_div(columns, width) if width else 1,
    )


@triton.jit
def locate(down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's matrix, and its tile's place down and across it. All are int64, as are offsets made from them."""
    program = tl.program_id(0).to(tl.uint32)
    band = program // across.to(tl.uint32)
    matrix = band // down.to(tl.uint32)
    return matrix.to(tl.int64), (band - matrix * down).to(tl.int64), (program - band * across).to(tl.int64)


@triton.jit
def within(index: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """start + index < end, with one int64 operation for the program and only int32 ones for each element."""
    return index < tl.minimum(end - start, 1 << 30).to(tl.int32)


@triton.jit
def scale_offsets(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor, SWIZZLED: tl.constexpr
) -> tl.tensor:
    """Where scales lie among matrices of `rows` by `columns` of them. `row` and `column` broadcast."""
    if SWIZZLED:
        band = (matrix * ((rows + 127) >> 7) + (row >> 7)) * ((columns + 3) >> 2)
        offsets = ((band << 9) + ((row & 31) << 4) + ((row & 96) >> 3)) + (((column >> 2) << 9) + (column & 3))
    else:
        offsets = (matrix * rows + row) * columns + column
    return offsets


@triton.jit
def stored_offsets(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """`scale_offsets` in any of `DEVICE_LAYOUTS`, by its name."""
    padded_rows, quads = ((rows + 3) >> 2) << 2, (columns + 3) >> 2
    if LAYOUT == "column-major":
        offsets = (matrix * columns + column) * rows + row
    elif LAYOUT == "tma-aligned" or LAYOUT == "te-1d":
        offsets = (matrix * columns + column) * padded_rows + row
    elif LAYOUT == "te-2d":
        offsets = (matrix * rows + row) * (quads << 2) + column
    elif LAYOUT == "ue8m0x4":
        offsets = (((matrix * quads + (column >> 2)) * padded_rows + row) << 2) + (column & 3)
    else:
        offsets = scale_offsets(matrix, row, column, rows, columns, LAYOUT == "swizzled")
    return offsets
