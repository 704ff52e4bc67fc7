"""The largest magnitude of a whole tensor, and of each block."""

from functools import partial
from typing import Any

import numpy as np
from numba.types import float32, int32

from fastpath.cpu import pool
from fastpath.cpu.arrays import as_floats, source
from fastpath.cpu.floats import BFLOAT16, FLOAT16, INFINITY, magnitude_bits, widen
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes, full, loop, maximum, switch, where
from fastpath.cpu.memory import Memory
from fastpath.cpu.spans import LANES, MOST_BLOCKS, NEAR, SPAN, STEP, Grid, Span
from fastpath.cpu.tracing import traced
from fastpath.dispatch import compilable
from fpsim.records.arguments import is_torch, to_torch

_INFINITIES = {float32: INFINITY, BFLOAT16: INFINITY >> 16, FLOAT16: 0x7C00}


@compilable
def amax(x: Any) -> Any:
    """The largest finite magnitude, as a float32 of shape (); 0 if there is none."""
    largest = np.asarray(largest_magnitude(source(as_floats(x, cast=False)), finite_only=True), np.float32)
    return to_torch(largest) if is_torch(x) else largest


def largest_magnitude(flat: np.ndarray, *, finite_only: bool) -> float:
    """Infinity stands for NaN too."""
    return max(pool.run(_largest, flat.size, 1, flat, finite_only))


@kernel
def _largest(x: Any, finite_only: bool, start: int, stop: int) -> Any:
    start, stop = len(x) - stop, len(x) - start  # last piece first, so that a pass after this finds its start in cache
    largest = _magnitudes(x, finite_only, start, stop)
    for at in range(start + STEP, stop, STEP):
        largest = _larger(largest, _magnitudes(x, finite_only, at, stop))
    return _largest_lane(x, largest)


@traced
def _magnitudes(x: Memory, finite_only: Lanes, at: Lanes, stop: Lanes) -> Lanes:
    x.prefetch(at + SPAN // 2, STEP)
    bits, infinity = magnitude_bits(x.load(at, STEP, stop)), _INFINITIES[x.dtype]
    return where(bits < infinity, bits, where(finite_only, 0, full(infinity, bits.dtype)))


@traced
def _larger(a: Lanes, b: Lanes) -> Lanes:
    return maximum(a, b)


@traced
def _largest_lane(x: Memory, bits: Lanes) -> Lanes:
    return widen(_fold(bits, STEP, 1).view(x.dtype)).first()


def block_maxima(x: Memory, grid: Grid, span: Span, maxima: Memory) -> None:
    """Store the float32 bits of each block's largest magnitude, by way of `LANES` candidates a block."""

    def candidates(row: Lanes, column: Lanes, count: int, width: int) -> Lanes:
        first = row * grid.columns + span.column
        return _fold(magnitude_bits(x.load(first + column, count, first + span.columns)), width, LANES)

    def finish(block: Lanes, found: Lanes) -> None:
        maxima.store(block, widen(_fold(found, LANES, 1).view(x.dtype)).view(int32))

    def in_registers(width: int) -> None:
        for block in loop(0, span.blocks, LANES):
            finish(block, candidates(span.first_row, block * width, LANES * width, width))

    def through_memory(width: int) -> None:
        held = Memory.on_stack(magnitude_bits(full(0, x.dtype)).dtype, MOST_BLOCKS * LANES)
        for block in loop(0, span.blocks, LANES):
            held.store(block * LANES, full(0, held.dtype, LANES * LANES))
        for row in loop(span.first_row, span.stop_row):
            for column in loop(0, span.columns, width):
                x.prefetch(row * grid.columns + span.column + column + NEAR, width)
                at = (column >> grid.shift) * LANES
                held.store(at, maximum(held.load(at, LANES), candidates(row, column, width, width)))
        for block in loop(0, span.blocks, LANES):
            finish(block, held.load(block * LANES, LANES * LANES))

    # For 1x16, 1x32, blocks of any height that are at least 128 wide, and all others.
    ways = [
        partial(in_registers, 16),
        partial(in_registers, 32),
        partial(through_memory, 128),
        partial(through_memory, 16),
    ]
    switch(where(grid.shift >= 7, 2, where((grid.shift == 6) | (grid.height > 1), 3, grid.shift - 4)), ways)


def _fold(lanes: Lanes, width: int, keep: int) -> Lanes:
    """Each `width` neighbours brought down to `keep`, among which is their largest."""
    while width > keep:
        low = [lane for lane in range(lanes.count) if lane % width < width // 2]
        width //= 2
        lanes = maximum(lanes[low], lanes[[lane + width for lane in low]])
    return lanes
