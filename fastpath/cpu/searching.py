"""NVFP4's 4/6: each block's largest magnitude is scaled to 6 or to 4, whichever loses less."""

from typing import Any

import numpy as np
from numba.types import boolean, float32, int32, uint8

from fastpath.cpu import floats, pool
from fastpath.cpu.dialects import E4M3, level_of, te_factor
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes, full, loop, where
from fastpath.cpu.memory import Memory
from fastpath.cpu.reductions import block_maxima
from fastpath.cpu.spans import LANES, MOST_BLOCKS, Grid, span_at, span_size
from fastpath.cpu.tracing import traced
from fpsim.records.formats import E2M1

_ELEMENT = floats.minifloat(E2M1)


def four_or_six(x: np.ndarray, grid: Grid, global_scales: np.ndarray, scales: np.ndarray, *, squared: bool) -> None:
    """Fill `scales`, by the sum of each block's absolute or squared errors. The arrays are flat."""
    pool.run(_search, grid.spans, span_size(grid), x, grid, global_scales, scales, squared)


@kernel
def _search(x: Any, grid: Grid, global_scales: Any, scales: Any, squared: bool, start: int, stop: int) -> None:
    for index in range(start, stop):
        _search_span(x, grid, global_scales, scales, squared, index)


@traced
def _search_span(x: Memory, grid: Grid, global_scales: Memory, scales: Memory, squared: Lanes, index: Lanes) -> None:
    span, maxima = span_at(grid, index), Memory.on_stack(int32, MOST_BLOCKS)
    g, lift = level_of(global_scales.load(span.expert), full(1, boolean))
    block_maxima(x, grid, span, maxima)
    first = span.first_row * grid.columns + span.column
    for block in loop(0, span.blocks):
        size = floats.magnitudes(x.load(first + block * LANES, LANES, first + span.columns)) * lift
        ratio = full(maxima.load(block), int32, LANES).view(float32) * lift / 6 * g
        six, four = (floats.round_magnitudes(candidate, E4M3) for candidate in (ratio, ratio * 1.5))
        better = where(_loss(size, four, g, squared) < _loss(size, six, g, squared), four, six)
        scales.store(span.first_block + block, better.first().to(uint8))


def _loss(size: Lanes, code: Lanes, g: Lanes, squared: Lanes) -> Lanes:
    """Summed in order, as the libraries do."""
    s = floats.finite_values(code, E4M3)
    q = floats.finite_values(floats.round_magnitudes(size * te_factor(s, g), _ELEMENT), _ELEMENT)
    error = floats.magnitudes(q * s * (1 / g) - size)
    penalty = where(squared, error * error, error)
    return sum((penalty[[lane]].first() for lane in range(1, LANES)), penalty.first())
