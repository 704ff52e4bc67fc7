"""Block quantization in one pass: block amax, scale, rounding, packing and swizzle."""

from typing import Any

import torch
import triton
import triton.language as tl

from fastpath.dispatch import compilable
from fastpath.gpu.dialects import (
    automatic_scale,
    check_quantizes,
    fp8_scaled,
    lifted,
    mx_carry,
    mx_scaled,
    nvfp4_scaled,
    rule_for,
)
from fastpath.gpu.numerics import INFINITY, MAGNITUDE, QUIET_NAN, nearest_code, widen
from fastpath.gpu.reduction import largest_magnitude
from fastpath.gpu.runtime import launch, target_of
from fastpath.gpu.tiles import COUNTS, LONGEST_ROW, locate, scale_offsets, stacked, strides, tiling, within
from fastpath.gpu.transfer import Place, on_device
from fpsim.records import Packed, RecipeLike, get_recipe, packed_shapes


@triton.jit
def _load_tile(
    corner: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """float32 [down, height, across, width], with zeros beyond `rows` and `columns` from the corner."""
    # Triton deals 8 of a load's 16-bit floats to each thread. Two loads of alternate runs of 8 give a thread more
    # neighbours, so that fewer threads repeat the work on each block's scale.
    PAIRED: tl.constexpr = corner.dtype.element_ty.primitive_bitwidth == 16 and TILE.columns >= 16
    row = tl.arange(0, TILE.rows)[:, None]
    column = tl.arange(0, TILE.columns // 2 if PAIRED else TILE.columns)[None, :]
    if PAIRED:
        column = column // 8 * 16 + column % 8
    source = corner + row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
    in_rows = within(row, 0, rows)
    values = tl.load(source, in_rows & within(column, 0, columns), 0.0)
    if PAIRED:
        others = tl.load(source + 8 * tl.cast(column_stride, tl.int64), in_rows & within(column, 8, columns), 0.0)
        values = tl.join(values, others).reshape(TILE.rows, TILE.columns // 16, 8, 2).permute(0, 1, 3, 2)
    return widen(values.reshape(TILE.down, TILE.height, TILE.across, TILE.width))


@triton.jit(do_not_specialize=(*COUNTS, "carry"))
def quantize_kernel(
    x: tl.tensor,
    block_amax: tl.tensor,  # None where a tile holds whole blocks
    tensor_amax: tl.tensor,  # None unless the global scale is to be derived from it, and written
    global_scale: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    row_bytes: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    scale_rows: tl.tensor,
    scale_columns: tl.tensor,
    carry: tl.tensor,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    PER_EXPERT: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.dtype.element_ty
    ELEMENT: tl.constexpr = RULE.element
    matrix, tile_row, tile_column = locate(down, across)
    top, left = tile_row * TILE.rows, tile_column * TILE.columns
    corner = x + (matrix * matrix_stride + top * row_stride + left * column_stride)
    values = _load_tile(corner, row_stride, column_stride, rows - top, columns - left, TILE)

    block_row = tile_row * TILE.down + tl.arange(0, TILE.down)[:, None, None, None]
    block_column = tile_column * TILE.across + tl.arange(0, TILE.across)[None, None, :, None]
    if block_amax is None:
        largest = tl.max(values.to(tl.int32, bitcast=True) & MAGNITUDE, 3, keep_dims=True)
        if TILE.height > 1:
            largest = tl.max(largest, 1, keep_dims=True)
    else:
        largest = tl.load(block_amax + tl.minimum(block_row, scale_rows - 1))
    finite = largest < INFINITY
    a = largest.to(tl.float32, bitcast=True)

    if RULE.family == "mx":
        scaled, stored = mx_scaled(values, a, carry, RULE)
    elif RULE.family == "fp8":
        scaled, stored = fp8_scaled(values, a, RULE, DTYPE)
    elif global_scale is None:
        scaled, stored = nvfp4_scaled(values, a, 1.0, 1.0, RULE, DTYPE)
    else:
        if tensor_amax is None:
            g = tl.load(global_scale + matrix if PER_EXPERT else global_scale)
        else:
            g = automatic_scale(tl.load(tensor_amax).to(tl.float32, bitcast=True), RULE, DTYPE)
            tl.store(global_scale, g, tl.program_id(0) == 0)
        g, lift = lifted(g, RULE)
        scaled, stored = nvfp4_scaled(values, a, g, lift, RULE, DTYPE)

    if RULE.scale is None:
        stored = tl.where(finite, stored.to(tl.int32, bitcast=True), QUIET_NAN).to(tl.float32, bitcast=True)
    else:
        stored = tl.where(finite, stored, RULE.scale.nan_code)
    # Of the programs that share a block, only the first finds its index in range.
    offsets = scale_offsets(matrix, block_row, block_column, scale_rows, scale_columns, SWIZZLED)
    tl.store(scales + offsets, stored, (block_row < scale_rows) & (block_column < scale_columns))

    # Elements past the edge were read as zeros, so the nibble that pads an odd row is zero.
    if ELEMENT.bits == 4:
        codes = nearest_code(scaled, ELEMENT, RULE.element_max)
        even, odd = codes.reshape(TILE.down, TILE.height, TILE.across, TILE.width // 2, 2).split()
        codes = tl.where(finite, even + (odd << 4), 0)
    else:
        codes = nearest_code(tl.where(finite, scaled, 0.0), ELEMENT, RULE.element_max)
    BYTES: tl.constexpr = TILE.columns // 2 if ELEMENT.bits == 4 else TILE.columns
    row, byte, first = tl.arange(0, TILE.rows)[:, None], tl.arange(0, BYTES)[None, :], tile_column * BYTES
    target = data + ((matrix * rows + top) * row_bytes + first) + row.to(tl.int64) * row_bytes + byte
    inside = within(row, top, rows) & within(byte, first, row_bytes)
    tl.store(target, codes.to(tl.uint8).reshape(TILE.rows, BYTES), inside)


@compilable
def quantize(x: Any, recipe: RecipeLike, *, global_scale: Any = None, swizzle: bool = False) -> Packed:
    """Quantize in blocks along the last axis. A two-level recipe takes its global scale from `x` unless given one."""
    recipe, swizzle, place = get_recipe(recipe), bool(swizzle), Place.of(x)
    check_quantizes(recipe)
    x, scheme = place.floats(x, cast=False), recipe.scheme
    shape = tuple(x.shape)
    data_shape, scales_shape = packed_shapes(recipe, shape, swizzle)
    data = place.empty(data_shape, torch.uint8)
    scales = place.empty(scales_shape, torch.float32 if scheme.scale_format is None else torch.uint8)

    g = tensor_amax = block_amax = None
    if global_scale is not None:
        g = place.global_scale(global_scale, recipe, shape)
        g = g.clone() if on_device(global_scale) else g  # the caller may go on to update theirs
    elif scheme.two_level:
        g, tensor_amax = place.empty((), torch.float32), largest_magnitude(x, finite_only=True)

    if x.numel():
        per_expert = g is not None and g.ndim == 1
        flat = scheme.per_tensor and x.is_contiguous()
        plan = tiling((1, 1, x.numel()) if flat else stacked(shape, scheme, swizzle or per_expert), scheme.block)
        x, row_bytes = x.reshape(plan.shape), data.numel() // (plan.shape[0] * plan.shape[1])
        if scheme.per_tensor or (scheme.block[1] is None and shape[-1] > LONGEST_ROW):
            block_amax = largest_magnitude(x, by_row=not scheme.per_tensor)
        if swizzle and (plan.scale_rows % 128 or plan.scale_columns % 4):
            scales.zero_()
        launch(
            quantize_kernel,
            plan.programs,
            place.device,
            *(x, block_amax, tensor_amax, g, data, scales, *strides(x), row_bytes),
            *(*plan.extents, plan.scale_rows, plan.scale_columns, mx_carry(recipe)),
            *(rule_for(recipe, target_of(place.device)), plan.tile, per_expert, swizzle),
            num_warps=plan.warps(x.itemsize),
        )
    else:
        scales.fill_(1)  # only an empty row or tensor has a scale
        if g is not None and global_scale is None:
            g.fill_(1)
    return Packed(place.back(data), place.back(scales), None if g is None else place.back(g), recipe, shape, swizzle)
