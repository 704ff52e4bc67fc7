"""Row-major copies of strided arrays."""

from typing import Any

import numpy as np

from fastpath.cpu import pool
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes, concatenate, loop, minimum
from fastpath.cpu.memory import Memory
from fastpath.cpu.tracing import traced

SIDE = 16  # of the squares that are turned over in registers
BAND = 64  # rows of the copy that are filled together


def copy_into(copy: np.ndarray, array: np.ndarray) -> None:
    """Both hold unsigned integers. NumPy would copy a transposed matrix ten times slower, one cache line an element."""
    if array.size >= pool.LEAST_PIECE and min((1, *array.shape)[-2:]) >= SIDE and array.mT.flags.c_contiguous:
        original, (rows, columns) = array.mT.ravel(), array.shape[-2:]
        original.setflags(write=False)
        bands = array.size // (rows * columns) * -(-rows // BAND)
        pool.run(_transpose, bands, BAND * columns, original, copy.ravel(), rows, columns)
    else:
        pool.run(lambda i, j: np.copyto(copy[i:j], array[i:j]), len(array), array.size // len(array))


@kernel
def _transpose(original: Any, copy: Any, rows: int, columns: int, start: int, stop: int) -> None:
    bands = (rows + BAND - 1) // BAND
    for index in range(start, stop):
        _transpose_band(original, copy, index // bands * rows * columns, index % bands * BAND, rows, columns)


@traced
def _transpose_band(original: Memory, copy: Memory, matrix: Lanes, top: Lanes, rows: Lanes, columns: Lanes) -> None:
    """A square at the edge is moved back to fit. It may then overlap another thread's, which writes the same values."""
    for left in loop(0, columns, SIDE):
        for below in loop(top, minimum(top + BAND, rows), SIDE):
            row, column = minimum(below, rows - SIDE), minimum(left, columns - SIDE)
            lines = [original.load(matrix + (column + line) * rows + row, SIDE) for line in range(SIDE)]
            for _ in range(SIDE.bit_length() - 1):  # each round moves one bit of the lane's number into the line's
                pairs = [concatenate(lines[line : line + 2]) for line in range(0, SIDE, 2)]
                lines = [pair[odd::2] for odd in (0, 1) for pair in pairs]
            for line, lanes in enumerate(lines):
                copy.store(matrix + (row + line) * columns + column, lanes)
