"""One row of a norm or a gated activation, in float32."""

from math import factorial, log
from typing import Any, NamedTuple

import numpy as np
from numba.types import float32, int32

from fastpath.cpu.floats import Dealing, narrow, widen
from fastpath.cpu.lanes import Lanes, full, loop, maximum, minimum, multiply_add, square_root, switch, where
from fastpath.cpu.memory import Memory
from fastpath.cpu.tracing import traced
from fpsim.records.producers import Producer

STEP = 64  # elements worked on together
_CACHE_LINE = 64
# Adding this rounds a float32 to a whole number, which then stands in its low bits.
_ROUNDER = 1.5 * 2**23
# The terms of 2^f after these are under 2^-22 for |f| <= 1/2.
_POWER_SERIES = [log(2) ** n / factorial(n) for n in range(7)]
_NORM, _ADD_NORM, _HALVES, _ALTERNATING = range(4)


class Rows(NamedTuple):
    """The flat arrays and the constants of one call. Arrays that a producer does not use may be any."""

    kind: Any
    columns: Any  # of y
    x: Any
    residual: Any
    summed: Any
    gain: Any  # the weight plus the offset, in float32
    eps: Any
    limit: Any
    alpha: Any
    offset: Any


def kind_of(producer: Producer) -> int:
    if producer.kind == "gate":
        return _ALTERNATING if producer.interleaved else _HALVES
    return _ADD_NORM if producer.adds_residual else _NORM


def aligned_row(columns: int) -> np.ndarray:
    """float32 that starts a cache line, with room for a whole last step."""
    room = np.empty(columns + 2 * STEP, np.float32)
    return room[-room.ctypes.data % _CACHE_LINE // room.itemsize :]


def gain_of(weight: np.ndarray, offset: float) -> np.ndarray:
    gain = aligned_row(weight.size)
    gain[: weight.size], gain[weight.size :] = weight, 0
    return np.add(gain, np.float32(offset), out=gain) if offset else gain


@traced
def produce_row(rows: Rows, row: Lanes, y: Memory) -> None:
    ways = [
        lambda: _norm(rows, row, y, adds=False),
        lambda: _norm(rows, row, y, adds=True),
        lambda: _gate(rows, row, y, alternating=False),
        lambda: _gate(rows, row, y, alternating=True),
    ]
    switch(rows.kind, ways)


def _norm(rows: Rows, row: Lanes, y: Memory, *, adds: bool) -> None:
    """The second pass finds the row in the cache. Each pass fetches half of the next row."""
    first, stop = row * rows.columns, (row + 1) * rows.columns

    def fetch(column: Lanes) -> None:
        for source in (rows.x, rows.residual)[: 1 + adds]:
            source.prefetch(stop + column, STEP // 2)

    squares = Memory.on_stack(float32, STEP)
    squares.store(0, full(0, float32, STEP))
    for column in loop(0, rows.columns, STEP):
        fetch(column >> 1)
        x = rows.x.load(first + column, STEP, stop)
        h = widen(x) if adds else Dealing(x.dtype).values(x)
        if adds:
            h = h + widen(rows.residual.load(first + column, STEP, stop))
            rows.summed.store(first + column, narrow(h, rows.summed.dtype), stop)
            y.store(column, h)
        squares.store(0, multiply_add(h, h, squares.load(0, STEP)))
    total = squares.load(0, STEP)
    while total.count > 1:
        total = total[: total.count // 2] + total[total.count // 2 :]
    r = (1 / square_root(total / rows.columns + rows.eps)).first()
    for column in loop(0, rows.columns, STEP):
        fetch((rows.columns + column) >> 1)
        h = y.load(column, STEP) if adds else widen(rows.x.load(first + column, STEP, stop))
        y.store(column, h * r * rows.gain.load(column, STEP))


def _gate(rows: Rows, row: Lanes, y: Memory, *, alternating: bool) -> None:
    first, stop = 2 * row * rows.columns, 2 * (row + 1) * rows.columns
    limit, slope = full(rows.limit, float32), full(rows.alpha * (-1 / log(2)), float32)
    for column in loop(0, rows.columns, STEP):
        rows.x.prefetch(stop + 2 * column, 2 * STEP)
        if alternating:
            pairs = rows.x.load(first + 2 * column, 2 * STEP, stop)
            gate, up = widen(pairs[0::2]), widen(pairs[1::2])
        else:
            gate, up = (widen(rows.x.load(first + start + column, STEP, stop)) for start in (0, rows.columns))
        gate, up = _at_most(gate, limit), _at_most(where(up < limit * -1.0, limit * -1.0, up), limit)
        y.store(column, gate / (1 + _power_of_two(gate * slope)) * (up + rows.offset))


def _at_most(values: Lanes, limit: Lanes) -> Lanes:
    """NaN stays."""
    return where(values > limit, limit, values)


def _power_of_two(exponent: Lanes) -> Lanes:
    """Infinity from 127.5 up, and never under 2^-64."""
    exponent = minimum(maximum(exponent, -64.0), 128.0)
    shifted = exponent + _ROUNDER
    fraction, series = exponent - (shifted - _ROUNDER), full(_POWER_SERIES[-1], float32, exponent.count)
    for coefficient in reversed(_POWER_SERIES[:-1]):
        series = multiply_add(series, fraction, full(coefficient, float32, exponent.count))
    return series * ((shifted.view(int32) + 127) << 23).view(float32)
