"""Some rows times packed weights, which are decoded a panel at a time and multiplied while they are still in cache.

BLAS would copy each panel into an order of its own, which for an expert's few rows costs more than multiplying it.
"""

from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numba.types import float32

from fastpath.cpu import floats
from fastpath.cpu.arrays import source, target
from fastpath.cpu.dequantizer import Decoding, Job, checked_parts, decoding_of, dequantize_spans
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes, concatenate, full, loop, minimum, multiply_add, only_if, switch
from fastpath.cpu.memory import Memory
from fastpath.cpu.spans import Grid, global_scales, grid_of, supported
from fastpath.cpu.tracing import traced
from fpsim.records import Recipe, Scheme
from fpsim.records.operands import Operand

# A tile's sums, and the vectors that feed them, fill the registers: 32 of 16 lanes, or else 16 of 8.
WIDTH, TILE_ROWS = (16, 6) if floats.has_wide_vectors() else (8, 3)
TILE_COLUMNS = 4
# Of float32. A panel and the rows that pass it fit a core's own cache together.
PANEL_ELEMENTS, BAND_ELEMENTS = 1 << 15, 1 << 17
CACHE_LINE = 64


class Matrix(NamedTuple):
    """Checked codes, with a row of block scales for each row. Scales that are constant along K are left out."""

    data: np.ndarray
    scales: np.ndarray
    recipe: Recipe
    nibbles: bool
    k: int

    @classmethod
    def of(cls, q: Operand) -> "Matrix":
        (data, scales, _, nibbles), (height, width) = checked_parts(q), supported(q.recipe).scheme.block
        if width is None:
            scales = np.ones((len(data), 1), np.float32)
        elif height != 1:
            scales = scales.repeat(height or len(data), axis=0)[: len(data)]
        return cls(data, scales, q.recipe, nibbles, q.shape[1])

    def rows(self, span: Any) -> "Matrix":
        return self._replace(data=self.data[span], scales=self.scales[span])

    def job(self, out: np.ndarray) -> Job:
        return Job(source(self.data), source(self.scales).view(np.uint8), global_scales(None), target(out))

    def grid(self, rows: int) -> Grid:
        return grid_of(_in_rows(self.recipe.scheme), (rows, self.k), self.nibbles, False)

    def values(self) -> np.ndarray:
        """float32, decoded on the caller's thread."""
        out = _aligned(len(self.data), self.k)
        if out.size:
            grid = self.grid(len(out))
            dequantize_spans(self.job(out), grid, decoding_of(self.recipe), 0, grid.spans)
        return out


@cache
def _in_rows(scheme: Scheme) -> Scheme:
    return replace(scheme, block=(1, scheme.block[1]))


def _aligned(rows: int, columns: int) -> np.ndarray:
    """A vector that straddles two cache lines takes two loads."""
    room = np.empty(rows * columns + CACHE_LINE // 4, np.float32)
    start = -room.ctypes.data % CACHE_LINE // 4
    return room[start : start + rows * columns].reshape(rows, columns)


def product(rows: np.ndarray, weights: Matrix) -> np.ndarray:
    """rows @ weights.values().T in float32, on the caller's thread."""
    (m, k), n = rows.shape, len(weights.data)
    if not (m and n and k):
        return np.zeros((m, n), np.float32)
    height = min(max(PANEL_ELEMENTS // k // TILE_COLUMNS, 1) * TILE_COLUMNS, n)
    sums, band = np.empty((m, n), np.float32), max(BAND_ELEMENTS // k // TILE_ROWS, 8) * TILE_ROWS
    job, grids = weights.job(_aligned(height, k)), (weights.grid(height), weights.grid(n % height or height))
    _by_panels(source(rows), job, *grids, decoding_of(weights.recipe), target(sums), m, n, k, height, band)
    return sums


@kernel
def _by_panels(
    rows: Any,
    weights: Job,
    whole: Grid,
    last: Grid,
    decoding: Decoding,
    sums: Any,
    m: int,
    n: int,
    k: int,
    height: int,
    band: int,
) -> None:
    row_bytes, row_scales = len(weights.data) // n, len(weights.scales) // n
    for first in range(0, m, band):
        stop = min(first + band, m)
        for left in range(0, n, height):
            data, scales = weights.data[left * row_bytes :], weights.scales[left * row_scales :]
            grid, count = whole if left + height <= n else last, min(height, n - left)
            dequantize_spans(Job(data, scales, weights.global_scales, weights.out), grid, decoding, 0, grid.spans)
            for top in range(first, stop, TILE_ROWS):
                _band(rows[top * k :], min(TILE_ROWS, stop - top), weights.out, count, k, sums[top * n + left :], n)


@traced
def _band(rows: Memory, height: Lanes, panel: Memory, count: Lanes, k: Lanes, sums: Memory, n: Lanes) -> None:
    """Up to `TILE_ROWS` rows times each row of the panel."""

    def tiles(height: int) -> None:
        totals = [[Memory.on_stack(float32, WIDTH) for _ in range(TILE_COLUMNS)] for _ in range(height)]
        for left in loop(0, count, TILE_COLUMNS):
            # Past the edge the last row is read again, and the result is not stored.
            starts = [minimum(left + column, count - 1) * k for column in range(TILE_COLUMNS)]
            for total in (total for line in totals for total in line):
                total.store(0, full(0, float32, WIDTH))
            whole = k & -WIDTH
            for at in loop(0, whole, WIDTH):
                _step(totals, rows, panel, starts, k, at, ragged=False)
            with only_if(whole < k):
                _step(totals, rows, panel, starts, k, whole, ragged=True)
            for row, line in enumerate(totals):
                sums.store(row * n + left, _across([total.load(0, WIDTH) for total in line]), row * n + count)

    switch(height - 1, [partial(tiles, height) for height in range(1, TILE_ROWS + 1)])


def _step(
    totals: list[list[Memory]], rows: Memory, panel: Memory, starts: list[Lanes], k: Lanes, at: Lanes, *, ragged: bool
) -> None:
    def load(memory: Memory, start: Lanes) -> Lanes:
        return memory.load(start + at, WIDTH, start + k if ragged else None)

    # The tile's shorter side stays in registers while the other passes by: one register more, and the sums spill.
    held, passing = [(rows, row * k) for row in range(len(totals))], [(panel, start) for start in starts]
    if len(held) < len(passing):
        totals = [list(column) for column in zip(*totals, strict=True)]
    else:
        held, passing = passing, held
    vectors = [load(*place) for place in held]
    for place, line in zip(passing, totals, strict=True):
        x = load(*place)
        for total, vector in zip(line, vectors, strict=True):
            total.store(0, multiply_add(x, vector, total.load(0, WIDTH)))


def _across(vectors: list[Lanes]) -> Lanes:
    """The sum of each vector's lanes."""
    lanes = concatenate(vectors)
    while lanes.count > len(vectors):
        lanes = lanes[0::2] + lanes[1::2]
    return lanes
