"""The inverse of block quantization, in every dialect."""

from typing import Any

import torch
import triton
import triton.language as tl

from fastpath.dispatch import compilable
from fastpath.gpu.dialects import rule_for
from fastpath.gpu.numerics import narrow, operand_value
from fastpath.gpu.runtime import launch, target_of
from fastpath.gpu.tiles import COUNTS, locate, scale_offsets, stacked, tiling, within
from fastpath.gpu.transfer import Place, stored_elements
from fastpath.limits import kernel_recipe
from fpsim.records import Packed, Quantized
from fpsim.records.arguments import wide_dtype


@triton.jit(do_not_specialize=COUNTS)
def dequantize_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    out: tl.tensor,
    row_bytes: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    scale_rows: tl.tensor,
    scale_columns: tl.tensor,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    GLOBAL_DIVIDES: tl.constexpr,
    TILE: tl.constexpr,
    PER_EXPERT: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> None:
    matrix, tile_row, tile_column = locate(down, across)
    BYTES: tl.constexpr = TILE.columns // 2 if ELEMENT.bits == 4 else TILE.columns
    top, left, first = tile_row * TILE.rows, tile_column * TILE.columns, tile_column * BYTES
    row, byte = tl.arange(0, TILE.rows)[:, None], tl.arange(0, BYTES)[None, :]
    line, in_rows = matrix * rows + top, within(row, top, rows)
    source = data + (line * row_bytes + first) + row.to(tl.int64) * row_bytes + byte
    codes = tl.load(source, in_rows & within(byte, first, row_bytes))
    if ELEMENT.bits == 4:
        codes = tl.join(codes.to(tl.int32), codes.to(tl.int32) >> 4)
    elements = operand_value(codes.reshape(TILE.down, TILE.height, TILE.across, TILE.width), ELEMENT)

    # Clamping finds the one scale of a block that is larger than a tile.
    block_row = tl.minimum(tile_row * TILE.down, scale_rows - 1) + tl.arange(0, TILE.down)[:, None, None, None]
    block_column = (
        tl.minimum(tile_column * TILE.across, scale_columns - 1) + tl.arange(0, TILE.across)[None, None, :, None]
    )
    offsets = scale_offsets(matrix, block_row, block_column, scale_rows, scale_columns, SWIZZLED)
    s = operand_value(tl.load(scales + offsets, (block_row < scale_rows) & (block_column < scale_columns)), SCALE)
    if global_scale is not None:
        g = tl.load(global_scale + matrix if PER_EXPERT else global_scale)
        s = tl.div_rn(s, g) if GLOBAL_DIVIDES else s * g

    values = narrow(elements * s, out.dtype.element_ty).reshape(TILE.rows, TILE.columns)
    column = tl.arange(0, TILE.columns)[None, :]
    target = out + (line * columns + left) + row.to(tl.int64) * columns + column
    tl.store(target, values, in_rows & within(column, left, columns))


@compilable
def dequantize(q: Quantized | Packed, dtype: Any = "float32") -> Any:
    """Element times scale in float32, then rounded to `dtype`: float32, float16 or bfloat16."""
    if not isinstance(q, Quantized | Packed):
        raise TypeError(f"dequantize takes a Quantized or a Packed, got {type(q).__name__}")
    place = Place.of(stored_elements(q))
    q, scheme = place.packed(q), kernel_recipe(q.recipe).scheme
    out = place.empty(q.shape, getattr(torch, wide_dtype(dtype).name))
    if out.numel():
        per_expert = q.global_scale is not None and q.global_scale.ndim == 1
        shape = (1, 1, out.numel()) if scheme.per_tensor else stacked(q.shape, scheme, q.swizzled or per_expert)
        plan, rule = tiling(shape, scheme.block), rule_for(q.recipe, target_of(place.device))
        launch(
            dequantize_kernel,
            plan.programs,
            place.device,
            *(q.data, q.scales, q.global_scale, out, q.data.numel() // (shape[0] * shape[1])),
            *(*plan.extents, plan.scale_rows, plan.scale_columns),
            *(rule.element, rule.scale, rule.global_divides, plan.tile, per_expert, q.swizzled),
            num_warps=plan.warps(out.itemsize),
        )
    return place.back(out)
