"""FBGEMM's rowwise FP8 messages, each row in one pass through the cache. The caller has checked the arguments."""

from typing import Any

import numpy as np
from numba.types import float32, int32, uint8

from fastpath.cpu import floats, pool
from fastpath.cpu.arrays import allocate, as_floats, source, target
from fastpath.cpu.floats import INFINITY, QUIET_NAN, Minifloat, minifloat, narrow
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes, full, loop, maximum, where
from fastpath.cpu.memory import Memory
from fastpath.cpu.tracing import traced
from fpsim.records.arguments import to_numpy, to_torch, wide_dtype
from fpsim.records.wire import HFP8_EPSILON, Hfp8

STEP = 32


def encode_rows(x: Any, hfp8: Hfp8, row_bytes: int) -> Any:
    """A tensor [rows, row_dim] as bytes [rows, row_bytes]."""
    values = as_floats(x, cast=False)
    rows, columns = values.shape
    wire = allocate((rows, row_bytes), np.uint8)
    arguments = source(values), target(wire), columns, row_bytes, np.float32(hfp8.top), minifloat(hfp8.element)
    pool.run(_encode, rows, columns, *arguments)
    return to_torch(wire)


def decode_rows(wire: Any, hfp8: Hfp8, row_dim: int, dtype: Any) -> Any:
    """Bytes [rows, row_bytes] as a tensor [rows, row_dim]."""
    rows, row_bytes = wire.shape
    out = allocate((rows, row_dim), wide_dtype(dtype))
    pool.run(_decode, rows, row_dim, source(to_numpy(wire)), target(out), row_dim, row_bytes, minifloat(hfp8.element))
    return to_torch(out)


@kernel
def _encode(x: Any, wire: Any, columns: int, row_bytes: int, top: Any, fmt: Minifloat, start: int, stop: int) -> None:
    for row in range(start, stop):
        _encode_row(x, wire, row * columns, columns, row * row_bytes, row_bytes, top, fmt)


@traced
def _encode_row(
    x: Memory, wire: Memory, at: Lanes, columns: Lanes, to: Lanes, row_bytes: Lanes, top: Lanes, fmt: Minifloat
) -> None:
    a, tail = _largest(x, at, at + columns), to + row_bytes - 8
    finite = a < INFINITY
    multiplier = top / (a.view(float32) + float(np.float32(HFP8_EPSILON)))
    for column in loop(0, columns, STEP):  # zeros are read past the row's end, and their codes are its padding
        values, order = x.load(at + column, STEP, at + columns), floats.Dealing(x.dtype)
        codes = order.nearest_codes(order.magnitudes(values) * multiplier, floats.sign_bytes(values), fmt)
        wire.store(to + column, where(finite, codes, full(0, uint8, STEP)), tail)
    wire.store(tail, full(where(finite, multiplier.view(int32), QUIET_NAN), int32, 1).view(uint8))
    wire.store(tail + 4, full(0, uint8, 4))


def _largest(x: Memory, start: Lanes, stop: Lanes) -> Lanes:
    """As float32 bits, which put NaN on top."""
    held = Memory.on_stack(int32, STEP)
    held.store(0, full(0, int32, STEP))
    for at in loop(start, stop, STEP):
        held.store(0, maximum(held.load(0, STEP), floats.magnitudes(x.load(at, STEP, stop)).view(int32)))
    bits, count = held.load(0, STEP), STEP
    while (count := count // 2) > 0:
        bits = maximum(bits[:count], bits[count:])
    return bits.first()


@kernel
def _decode(wire: Any, out: Any, columns: int, row_bytes: int, fmt: Minifloat, start: int, stop: int) -> None:
    for row in range(start, stop):
        _decode_row(wire, out, row * row_bytes, row_bytes, row * columns, columns, fmt)


@traced
def _decode_row(
    wire: Memory, out: Memory, at: Lanes, row_bytes: Lanes, to: Lanes, columns: Lanes, fmt: Minifloat
) -> None:
    multiplier = wire.load(at + row_bytes - 8, 4).view(float32).first()
    multiplier = where(multiplier == multiplier, multiplier, full(QUIET_NAN, int32).view(float32))
    for column in loop(0, columns, STEP):
        values = floats.finite_values(wire.load(at + column, STEP, at + columns), fmt) / multiplier
        out.store(to + column, narrow(values, out.dtype), to + columns)
