"""Elementwise casts between wide floats and narrow codes."""

from typing import Any

import torch
import triton
import triton.language as tl

from fastpath.dispatch import compilable
from fastpath.gpu.codec import cast_for, codec_for
from fastpath.gpu.numerics import code_value, rounded_code, saturated_code
from fastpath.gpu.runtime import launch, target_of
from fastpath.gpu.tiles import SMALL, flat_tile
from fastpath.gpu.transfer import Place
from fastpath.limits import kernel_format, kernel_policy
from fpsim.records import FormatLike


@triton.jit
def encode_kernel(
    x: tl.tensor,
    random_bits: tl.tensor,
    codes: tl.tensor,
    count: tl.tensor,
    cast: tl.tensor,  # None for the default cast into FORMAT, which has a shorter way
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = index < count
    values = tl.load(x + index, inside)
    if cast is None:
        code = saturated_code(values, FORMAT)
    else:
        random = None if random_bits is None else tl.load(random_bits + index, inside)
        code = rounded_code(values, random, cast, ROUNDING)
    tl.store(codes + index, code.to(tl.uint8), inside)


@triton.jit
def decode_kernel(
    codes: tl.tensor, values: tl.tensor, count: tl.tensor, FORMAT: tl.constexpr, TILE: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = index < count
    tl.store(values + index, code_value(tl.load(codes + index, inside), FORMAT), inside)


@compilable
def encode(
    x: Any, format: FormatLike, *, rounding: str = "nearest-even", overflow: str = "saturate", random_bits: Any = None
) -> Any:
    """The uint8 code of each value, rounded once."""
    fmt, place = kernel_format(format), Place.of(x, random_bits)
    x = place.floats(x, cast=True).contiguous()
    rounding, overflow = kernel_policy(rounding, overflow, random_bits, x.shape)
    random = None if random_bits is None else place.tensor(random_bits).contiguous()
    codes, count = place.empty(x.shape, torch.uint8), x.numel()
    programs, tile = flat_tile(count)
    codec = codec_for(fmt, target_of(place.device))
    if codec.ordinary and (rounding, overflow) == ("nearest-even", "saturate") and x.dtype != torch.float64:
        how: tuple[Any, Any] = None, codec
    else:
        how = cast_for(fmt, overflow, constant=count >= SMALL), None
    launch(encode_kernel, programs, place.device, x, random, codes, count, *how, rounding, tile)
    return place.back(codes)


@compilable
def decode(codes: Any, format: FormatLike) -> Any:
    """The float32 value of each code."""
    fmt, place = kernel_format(format), Place.of(codes)
    codes = place.codes(codes, fmt)
    values, count = place.empty(codes.shape, torch.float32), codes.numel()
    programs, tile = flat_tile(count)
    launch(decode_kernel, programs, place.device, codes, values, count, codec_for(fmt, None), tile)
    return place.back(values)
