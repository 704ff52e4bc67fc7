"""FBGEMM's rowwise FP8 messages. The caller has checked the arguments."""

from typing import Any

import torch
import triton
import triton.language as tl

from fastpath.gpu.codec import codec_for
from fastpath.gpu.numerics import INFINITY, MAGNITUDE, QUIET_NAN, finite_value, narrow, nearest_code, widen
from fastpath.gpu.reduction import largest_magnitude
from fastpath.gpu.runtime import launch
from fastpath.gpu.tiles import LONGEST_ROW, locate, tiling
from fpsim.records.wire import HFP8_EPSILON, Hfp8

EPSILON = tl.constexpr(HFP8_EPSILON)
COUNTS = ("rows", "down", "across")


@triton.jit
def _indices(down: tl.tensor, across: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    _, tile_row, tile_column = locate(down, across)
    row = tile_row * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    return row, tile_column.to(tl.int32) * TILE.columns + tl.arange(0, TILE.columns)[None, :]


@triton.jit(do_not_specialize=COUNTS)
def hfp8_encode_kernel(
    x: tl.tensor,
    row_amax: tl.tensor,  # None where a tile holds whole rows
    wire: tl.tensor,
    words: tl.tensor,  # the same memory
    columns: tl.tensor,
    row_words: tl.tensor,
    rows: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    FORMAT: tl.constexpr,
    TOP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = _indices(down, across, TILE)
    values = widen(tl.load(x + row * columns + column, (row < rows) & (column < columns), 0.0))
    if row_amax is None:
        largest = tl.max(values.to(tl.int32, bitcast=True) & MAGNITUDE, 1, keep_dims=True)
    else:
        largest = tl.load(row_amax + row, row < rows, 0)
    finite = largest < INFINITY
    multiplier = tl.div_rn(TOP, largest.to(tl.float32, bitcast=True) + EPSILON)
    codes = nearest_code(tl.where(finite, values * multiplier, 0.0), FORMAT, TOP)
    # Zeros were read past the row's end, and their codes are its padding.
    tl.store(wire + row * row_words * 4 + column, codes.to(tl.uint8), (row < rows) & (column < (row_words - 2) * 4))
    tail = words + (row + 1) * row_words - 2  # the programs that share a long row all write the same here
    tl.store(tail, tl.where(finite, multiplier.to(tl.int32, bitcast=True), QUIET_NAN), row < rows)
    tl.store(tail + 1, tl.zeros_like(largest), row < rows)


@triton.jit(do_not_specialize=COUNTS)
def hfp8_decode_kernel(
    wire: tl.tensor,
    words: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    row_words: tl.tensor,
    rows: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = _indices(down, across, TILE)
    inside = (row < rows) & (column < columns)
    values = finite_value(tl.load(wire + row * row_words * 4 + column, inside, 0).to(tl.int32), FORMAT)
    multiplier = tl.load(words + (row + 1) * row_words - 2, row < rows, 0).to(tl.float32, bitcast=True)
    tl.store(out + row * columns + column, narrow(tl.div_rn(values, multiplier), out.dtype.element_ty), inside)


def encode_rows(x: torch.Tensor, hfp8: Hfp8, row_bytes: int) -> torch.Tensor:
    """A tensor [rows, row_dim] as bytes [rows, row_bytes]."""
    (rows, columns), x = x.shape, x.resolve_neg().contiguous()
    wire = x.new_empty((rows, row_bytes), dtype=torch.uint8)
    plan = tiling((1, rows, row_bytes - 8), (1, None))
    row_amax = largest_magnitude(x, by_row=True) if columns > LONGEST_ROW else None
    sizes = columns, row_bytes // 4, rows, plan.down, plan.across
    arguments = x, row_amax, wire, wire.view(torch.int32), *sizes, codec_for(hfp8.element, None), hfp8.top, plan.tile
    launch(hfp8_encode_kernel, plan.programs, x.device, *arguments, num_warps=plan.warps(x.itemsize))
    return wire


def decode_rows(wire: torch.Tensor, hfp8: Hfp8, row_dim: int, dtype: Any) -> torch.Tensor:
    """Bytes [rows, row_bytes] as a tensor [rows, row_dim]."""
    (rows, row_bytes), wire = wire.shape, wire.contiguous()
    wire = wire.clone() if wire.storage_offset() % 4 else wire
    out = wire.new_empty((rows, row_dim), dtype=dtype)
    plan = tiling((1, rows, row_dim), (1, None))
    sizes = row_dim, row_bytes // 4, rows, plan.down, plan.across
    arguments = wire, wire.view(-1).view(torch.int32), out, *sizes, codec_for(hfp8.element, None), plan.tile
    launch(hfp8_decode_kernel, plan.programs, wire.device, *arguments, num_warps=plan.warps(out.itemsize))
    return out
