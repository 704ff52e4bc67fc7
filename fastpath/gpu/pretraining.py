"""Stochastic rounding and the Hadamard transform, for NVFP4 pretraining."""

from typing import Any

import torch
import triton
import triton.language as tl

from fastpath.gpu.dialects import FLT_MAX, lifted, rule_for
from fastpath.gpu.numerics import narrow, operand_value, widen
from fastpath.gpu.quantizer import quantize
from fastpath.gpu.runtime import launch, target_of
from fastpath.gpu.tiles import flat_tile
from fastpath.gpu.transfer import Place
from fpsim.records import Packed
from fpsim.records.arguments import is_torch
from fpsim.records.training import HADAMARD_SIGNS, PRETRAINING_ROWS, signed_word

BLOCK = tl.constexpr(16)
NEGATED_LANES = tl.constexpr(sum(1 << lane for lane, sign in enumerate(HADAMARD_SIGNS) if sign < 0))


@triton.jit
def _load_blocks(x: tl.tensor, count: tl.tensor, columns: tl.tensor, BLOCKS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's blocks as float32 [BLOCKS, 16]; and for each its number, its row and its first column."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    across = (columns + BLOCK - 1) // BLOCK
    row = block // across
    first = (block - row * across) * BLOCK
    column = first + tl.arange(0, BLOCK)[None, :]
    return widen(tl.load(x + row * columns + column, (block < count) & (column < columns), 0.0)), block, row, first


@triton.jit(do_not_specialize=("count", "stream"))
def stochastic_kernel(
    x: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    seed: tl.tensor,
    data: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    stream: tl.tensor,
    RULE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    values, block, row, first = _load_blocks(x, count, columns, BLOCKS)
    g, lift = lifted(tl.load(global_scale), RULE)
    SCALE: tl.constexpr = RULE.scale
    s = operand_value(tl.load(scales + block, block < count, 0), SCALE)
    scaled = (values * lift) * tl.minimum(tl.div_rn(1.0, s * tl.div_rn(1.0, g)), FLT_MAX)

    zero = tl.zeros_like(block).to(tl.uint32)
    counter = block.to(tl.uint32), (block >> 32).to(tl.uint32), zero + stream.to(tl.uint32), zero
    r0, r1, r2, r3 = tl.philox(tl.load(seed), counter[0], counter[1], counter[2], counter[3])
    lane = tl.arange(0, BLOCK)[None, :]
    word = tl.where(lane < 8, tl.where(lane < 4, r0, r1), tl.where(lane < 12, r2, r3))
    random = (word >> ((lane & 3) * 8).to(tl.uint32)).to(tl.int32) & 0xFF

    # The lowest of E2M1's three lines places a magnitude among the codes, in 256ths.
    scaled = tl.where(s == s, scaled, 0.0)
    steps = (tl.minimum(tl.abs(scaled), 6.0) * 512.0).to(tl.int32)
    place = tl.minimum(steps, tl.minimum((steps >> 1) + 512, (steps >> 2) + 1024))
    codes = (place + random) >> 8 | tl.where(scaled < 0, 8, 0)
    even, odd = codes.reshape(BLOCKS, BLOCK // 2, 2).split()
    byte, row_bytes = first // 2 + tl.arange(0, BLOCK // 2)[None, :], (columns + 1) // 2
    tl.store(data + row * row_bytes + byte, (even + (odd << 4)).to(tl.uint8), (block < count) & (byte < row_bytes))


@triton.jit(do_not_specialize=("count",))
def hadamard_kernel(x: tl.tensor, out: tl.tensor, count: tl.tensor, columns: tl.tensor, BLOCKS: tl.constexpr) -> None:
    values, block, _, _ = _load_blocks(x, count, columns, BLOCKS)
    lane = tl.arange(0, BLOCK)[None, :]
    v = values * tl.where((tl.full([1, BLOCK], NEGATED_LANES, tl.int32) >> lane) & 1 != 0, -0.25, 0.25)
    # Each round combines neighbours and moves their differences to the upper half, so four rounds restore the order.
    for _stage in tl.static_range(4):
        even, odd = v.reshape(BLOCKS, BLOCK // 2, 2).split()
        v = tl.join(even + odd, even - odd).permute(0, 2, 1).reshape(BLOCKS, BLOCK)
    tl.store(out + block * BLOCK + lane, narrow(v, out.dtype.element_ty), block < count)


def quantize_stochastic(x: Any, *, seed: Any, stream: int = 0, global_scale: Any = None) -> Packed:
    """`quantize` to nvfp4:te with stochastic elements. A `seed` in an int64 tensor is read as unsigned."""
    place, stream = Place.of(x), signed_word(stream, "stream", 32)
    if not is_torch(seed):
        seed = torch.full((), signed_word(seed, "seed", 64), dtype=torch.int64, device=place.device)
    x = place.floats(x, cast=False).contiguous()
    q = quantize(x, PRETRAINING_ROWS, global_scale=global_scale)
    programs, tile = flat_tile((count := q.scales.numel()) * BLOCK.value)
    arguments = x, q.scales, q.global_scale, place.tensor(seed), q.data, count, x.shape[-1], stream
    rule = rule_for(PRETRAINING_ROWS, target_of(place.device))
    launch(stochastic_kernel, programs, place.device, *arguments, rule, tile // BLOCK.value)
    return Packed(place.back(q.data), place.back(q.scales), place.back(q.global_scale), q.recipe, q.shape)


def hadamard(x: Any) -> Any:
    """The random Hadamard transform of each 16 elements of the last axis, which zeros fill out to whole blocks."""
    place = Place.of(x)
    x = place.floats(x, cast=False).contiguous()
    *leading, blocks = PRETRAINING_ROWS.scheme.scales_shape(tuple(x.shape))
    out = place.empty((*leading, blocks * BLOCK.value), x.dtype)
    programs, tile = flat_tile(out.numel())
    arguments = x, out, out.numel() // BLOCK.value, x.shape[-1], tile // BLOCK.value
    launch(hadamard_kernel, programs, place.device, *arguments)
    return place.back(out)
