"""Largest magnitudes that take more than one program to find."""

from typing import Any

import torch
import triton
import triton.language as tl

from fastpath.dispatch import compilable
from fastpath.gpu.numerics import INFINITY, MAGNITUDE, widen
from fastpath.gpu.runtime import launch
from fastpath.gpu.tiles import COUNTS, locate, strides, tiling, within
from fastpath.gpu.transfer import Place


@triton.jit(do_not_specialize=COUNTS)
def amax_kernel(
    x: tl.tensor,
    largest: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    TILE: tl.constexpr,
    BY_ROW: tl.constexpr,
    FINITE_ONLY: tl.constexpr,
) -> None:
    _, tile_row, tile_column = locate(down, across)
    top, left = tile_row * TILE.rows, tile_column * TILE.columns
    row, column = tl.arange(0, TILE.rows)[:, None], tl.arange(0, TILE.columns)[None, :]
    source = x + (top + row) * row_stride + (left + column) * column_stride
    values = tl.load(source, within(row, top, rows) & within(column, left, columns), 0.0)
    # Magnitudes order as their bit patterns do, with NaN on top.
    bits = widen(values).to(tl.int32, bitcast=True) & MAGNITUDE
    if FINITE_ONLY:
        bits = tl.where(bits < INFINITY, bits, 0)
    if BY_ROW:
        tl.atomic_max(largest + top + row, tl.max(bits, 1, keep_dims=True), top + row < rows, sem="relaxed")
    else:
        tl.atomic_max(largest, tl.max(bits), sem="relaxed")


def largest_magnitude(x: torch.Tensor, *, by_row: bool = False, finite_only: bool = False) -> torch.Tensor:
    """Of the tensor or of each row, as the int32 bit pattern of a float32."""
    largest = torch.zeros(x.shape[:-1] if by_row else (), dtype=torch.int32, device=x.device)
    if not x.numel():
        return largest
    x = x.reshape(1, -1) if x.is_contiguous() and not by_row else x.reshape(-1, x.shape[-1])
    # Large tiles, because their atomics queue up at one address.
    plan = tiling((1, *x.shape), (1 if by_row else None, None), enlarge=2)
    arguments = (x, largest, *strides(x), *plan.extents, plan.tile, by_row, finite_only)
    launch(amax_kernel, plan.programs, x.device, *arguments, num_warps=plan.warps(x.itemsize))
    return largest


@compilable
def amax(x: Any) -> Any:
    """The largest finite magnitude, as a float32 of shape (); 0 if there is none."""
    place = Place.of(x)
    return place.back(largest_magnitude(place.floats(x, cast=False), finite_only=True).view(torch.float32))
