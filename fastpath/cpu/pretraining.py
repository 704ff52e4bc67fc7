"""Stochastic rounding and the Hadamard transform, for NVFP4 pretraining."""

from math import prod
from typing import Any

import numpy as np
from numba import float32, int32, uint32, uint64
from numba.extending import register_jitable

from fastpath.cpu import pool
from fastpath.cpu.arrays import allocate, as_floats, source, target
from fastpath.cpu.casts import value_table
from fastpath.cpu.dialects import LARGEST
from fastpath.cpu.floats import narrow, widen
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes
from fastpath.cpu.memory import Memory
from fastpath.cpu.quantizer import quantize
from fastpath.cpu.tracing import traced
from fpsim.records import Packed
from fpsim.records.arguments import is_torch, to_torch
from fpsim.records.formats import E4M3FN
from fpsim.records.training import HADAMARD_SIGNS, PRETRAINING_ROWS, check_word

BLOCK = 16
DISTANCES = (1, 2, 4, 8)
# The factors of the transform: D / 4, and then the sign that each butterfly gives a lane's own value.
_FACTORS = source(
    np.array([np.divide(HADAMARD_SIGNS, 4), *(np.where(np.arange(BLOCK) & d, -1, 1) for d in DISTANCES)], np.float32)
)


def quantize_stochastic(x: Any, *, seed: Any, stream: int = 0, global_scale: Any = None) -> Packed:
    """`quantize` to nvfp4:te with stochastic elements. A `seed` in an int64 tensor is read as unsigned."""
    key = check_word(seed.item() % 2**64 if is_torch(seed) else seed, "seed", 64)
    counter = uint64(key), uint64(check_word(stream, "stream", 32))
    values = as_floats(x, cast=False)
    q = quantize(values, PRETRAINING_ROWS, global_scale=global_scale)
    if values.size:
        g = np.float32(q.global_scale.item())
        lift = np.float32(2.0**64 if g > 2.0**110 else 1)
        with np.errstate(all="ignore"):
            factors = np.minimum(1 / (value_table(E4M3FN) * (1 / (g / lift))), np.float32(LARGEST))
        wide, columns = source(values).view(values.dtype).astype(np.float32, copy=False), values.shape[-1]
        arrays = source(wide), source(q.scales), factors, target(q.data)
        pool.run(_round, values.size // columns, 8 * columns, *arrays, lift, columns, *counter)
    return q.to("cpu") if is_torch(x) else q


@register_jitable
def _philox(counter: Any, seed: Any, stream: Any) -> tuple[Any, Any]:
    """Philox4x32-10, as two little-endian 64-bit words."""
    half = uint64(32)
    c0, c1, c2, c3 = uint32(counter), uint32(counter >> half), uint32(stream), uint32(0)
    k0, k1 = uint32(seed), uint32(seed >> half)
    for _ in range(10):
        p0, p1 = uint64(c0) * uint64(0xD2511F53), uint64(c2) * uint64(0xCD9E8D57)
        c0, c1, c2, c3 = uint32((p1 >> half) ^ c1 ^ k0), uint32(p1), uint32((p0 >> half) ^ c3 ^ k1), uint32(p0)
        k0, k1 = uint32(k0 + uint32(0x9E3779B9)), uint32(k1 + uint32(0xBB67AE85))
    return uint64(c0) | uint64(c1) << half, uint64(c2) | uint64(c3) << half


@register_jitable
def _stochastic_code(scaled: Any, random: Any) -> Any:
    """E2M1's three spacings are three lines, the lowest of which places a magnitude among the codes, in 256ths."""
    size = min(abs(scaled), float32(6))
    place = min(int32(size * float32(512)), int32(size * float32(256)) + 512, int32(size * float32(128)) + 1024)
    return (place + int32(random & uint64(0xFF))) >> 8 | 8 * (scaled < 0)


@kernel
def _round(
    x: Any, scales: Any, factors: Any, data: Any, lift: Any, columns: int, seed: Any, stream: Any, start: int, stop: int
) -> None:
    blocks, row_bytes = (columns + BLOCK - 1) // BLOCK, (columns + 1) // 2
    for row in range(start, stop):
        for block in range(blocks):
            factor = factors[scales[row * blocks + block]]
            if np.isnan(factor):
                continue  # its codes are zero already
            random, later = _philox(uint64(row * blocks + block), seed, stream)
            for column in range(block * BLOCK, min(block * BLOCK + BLOCK, columns), 2):
                at = uint64(row * columns + column)
                byte = _stochastic_code(x[at] * lift * factor, random)
                if column + 1 < columns:
                    byte |= _stochastic_code(x[at + uint64(1)] * lift * factor, random >> uint64(8)) << 4
                data[uint64(row * row_bytes + column // 2)] = byte
                random, later = random >> uint64(16) | later << uint64(48), later >> uint64(16)


def hadamard(x: Any) -> Any:
    """The random Hadamard transform of each 16 elements of the last axis, which zeros fill out to whole blocks."""
    values = as_floats(x, cast=False)
    *leading, blocks = PRETRAINING_ROWS.scheme.scales_shape(values.shape)
    out = allocate((*leading, blocks * BLOCK), values.dtype)
    pool.run(_transform, prod(leading), 2 * out.shape[-1], source(values), _FACTORS, target(out), values.shape[-1])
    return to_torch(out) if is_torch(x) else out


@kernel
def _transform(x: Any, factors: Any, out: Any, columns: int, start: int, stop: int) -> None:
    width = (columns + BLOCK - 1) // BLOCK * BLOCK
    for row in range(start, stop):
        for column in range(0, columns, BLOCK):
            _transform_block(x, factors, out, row * columns + column, (row + 1) * columns, row * width + column)


@traced
def _transform_block(x: Memory, factors: Memory, out: Memory, at: Lanes, stop: Lanes, to: Lanes) -> None:
    v = widen(x.load(at, BLOCK, stop)) * factors.load(0, BLOCK)
    for stage, apart in enumerate(DISTANCES, 1):
        v = v[[lane ^ apart for lane in range(BLOCK)]] + v * factors.load(stage * BLOCK, BLOCK)
    out.store(to, narrow(v, out.dtype))
