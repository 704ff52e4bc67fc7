"""The 128x4 tiled order of one-byte scales."""

from math import prod
from typing import Any

import numpy as np

from fastpath.cpu import pool
from fastpath.cpu.arrays import source, target
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes
from fastpath.cpu.memory import Memory
from fastpath.cpu.tracing import traced
from fpsim.records.packing import swizzled_shape


def swizzled(scales: np.ndarray) -> np.ndarray:
    return _moved(scales, np.zeros(swizzled_shape(scales.shape), np.uint8), scales.shape, to_tiles=True)


def unswizzled(tiles: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return _moved(tiles, np.empty(shape, np.uint8), shape, to_tiles=False)


def _moved(old: np.ndarray, new: np.ndarray, shape: tuple[int, ...], *, to_tiles: bool) -> np.ndarray:
    *leading, rows, columns = (1, *shape)
    if new.size:
        pool.run(_move_rows, prod(leading) * rows, columns, source(old), target(new), rows, columns, to_tiles)
    return new


@traced
def _move_four(old: Memory, old_at: Lanes, new: Memory, new_at: Lanes, left: Lanes) -> None:
    new.store(new_at, old.load(old_at, 4, old_at + left), new_at + left)


@kernel
def _move_rows(old: Any, new: Any, rows: int, columns: int, to_tiles: bool, start: int, stop: int) -> None:
    down, across = (rows + 127) // 128, (columns + 3) // 4
    for index in range(start, stop):
        matrix, row = index // rows, index % rows
        first = (matrix * down + row // 128) * across * 512 + row % 32 * 16 + row % 128 // 32 * 4
        for tile in range(across):
            plain, tiled = index * columns + 4 * tile, first + 512 * tile
            _move_four(old, plain if to_tiles else tiled, new, tiled if to_tiles else plain, columns - 4 * tile)
