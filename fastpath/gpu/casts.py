"""Elementwise casts between wide floats and narrow codes."""

from typing import Any

import torch
import triton
import triton.language as tl

from fastpath.gpu.codec import codec_for
from fastpath.gpu.numerics import cast_code, code_value
from fastpath.gpu.runtime import launch, target_of
from fastpath.gpu.tiles import flat_tile
from fastpath.gpu.transfer import Place
from fpsim.records import FormatLike, get_format
from fpsim.records.arguments import check_policy


@triton.jit
def encode_kernel(
    x: tl.tensor,
    random_bits: tl.tensor,
    codes: tl.tensor,
    count: tl.tensor,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    OVERFLOW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = index < count
    random = None if random_bits is None else tl.load(random_bits + index, inside)
    code = cast_code(tl.load(x + index, inside), random, FORMAT, ROUNDING, OVERFLOW)
    tl.store(codes + index, code.to(tl.uint8), inside)


@triton.jit
def decode_kernel(
    codes: tl.tensor, values: tl.tensor, count: tl.tensor, FORMAT: tl.constexpr, TILE: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = index < count
    tl.store(values + index, code_value(tl.load(codes + index, inside), FORMAT), inside)


def encode(
    x: Any, format: FormatLike, *, rounding: str = "nearest-even", overflow: str = "saturate", random_bits: Any = None
) -> Any:
    """The uint8 code of each value, rounded once."""
    fmt, place = get_format(format), Place.of(x, random_bits)
    x = place.floats(x, cast=True).contiguous()
    rounding, overflow = check_policy(rounding, overflow, random_bits, x.shape)
    random = None if random_bits is None else place.tensor(random_bits).contiguous()
    codes, count = place.empty(x.shape, torch.uint8), x.numel()
    programs, tile = flat_tile(count)
    codec = codec_for(fmt, target_of(place.device))
    launch(encode_kernel, programs, place.device, x, random, codes, count, codec, rounding, overflow, tile)
    return place.back(codes)


def decode(codes: Any, format: FormatLike) -> Any:
    """The float32 value of each code."""
    fmt, place = get_format(format), Place.of(codes)
    codes = place.codes(codes, fmt)
    values, count = place.empty(codes.shape, torch.float32), codes.numel()
    programs, tile = flat_tile(count)
    launch(decode_kernel, programs, place.device, codes, values, count, codec_for(fmt, None), tile)
    return place.back(values)
