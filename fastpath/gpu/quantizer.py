"""Block quantization in one pass: block amax, scale, rounding, packing and the scales' layout."""

from collections.abc import Callable
from math import prod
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
from fastpath.gpu.numerics import INFINITY, MAGNITUDE, QUIET_NAN, nearest_code, widen, with_nans
from fastpath.gpu.reduction import largest_magnitude
from fastpath.gpu.runtime import launch, target_of
from fastpath.gpu.tiles import (
    COUNTS,
    LONGEST_ROW,
    locate,
    scale_offsets,
    stacked,
    stored_offsets,
    strides,
    tiling,
    within,
)
from fastpath.gpu.transfer import Place, on_device
from fastpath.layouts import DEVICE_LAYOUTS, stored_dtype
from fastpath.limits import kernel_layout, kernel_recipe
from fpsim.records import Packed, Recipe, RecipeLike, Scheme, get_recipe, packed_shapes
from fpsim.records.arguments import as_scales
from fpsim.records.layouts import ROW_MAJOR, ScaleLayout


@triton.jit
def load_tile(
    corner: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[down, height, across, width], with zeros beyond `rows` and `columns` from the corner."""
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
    return values.reshape(TILE.down, TILE.height, TILE.across, TILE.width)


@triton.jit
def _fp4_codes(scaled: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    ELEMENT: tl.constexpr = RULE.element
    if RULE.ties_toward_zero:
        # A tie's last bit is clear, so the odd neighbour below breaks ties and changes nothing else.
        bits = scaled.to(tl.int32, bitcast=True)
        lowered = tl.where((bits & MAGNITUDE) == 0, bits, (bits - 1) | 1).to(tl.float32, bitcast=True)
        codes = nearest_code(lowered, ELEMENT, RULE.element_max)
        codes = tl.where((codes & 7) == 0, 0, codes)
    else:
        codes = nearest_code(scaled, ELEMENT, RULE.element_max)
    return codes


@triton.jit(do_not_specialize=(*COUNTS, "carry"))
def quantize_kernel(
    x: tl.tensor,
    given: tl.tensor,  # the caller's scales, row-major; or None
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
    LAYOUT: tl.constexpr,
) -> None:
    matrix, tile_row, tile_column = locate(down, across)
    top, left = tile_row * TILE.rows, tile_column * TILE.columns
    corner = x + (matrix * matrix_stride + top * row_stride + left * column_stride)
    loaded = load_tile(corner, row_stride, column_stride, rows - top, columns - left, TILE)
    store_quantized(
        loaded, matrix, tile_row, tile_column, given, block_amax, tensor_amax, global_scale, data, scales,
        row_bytes, rows, scale_rows, scale_columns, carry, RULE, TILE, PER_EXPERT, LAYOUT,
    )  # fmt: skip


@triton.jit
def store_quantized(
    loaded: tl.tensor,
    matrix: tl.tensor,
    tile_row: tl.tensor,
    tile_column: tl.tensor,
    given: tl.tensor,
    block_amax: tl.tensor,
    tensor_amax: tl.tensor,
    global_scale: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    row_bytes: tl.tensor,
    rows: tl.tensor,
    scale_rows: tl.tensor,
    scale_columns: tl.tensor,
    carry: tl.tensor,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    PER_EXPERT: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """The codes and scales of one tile. The other arguments are those of `quantize_kernel`."""
    DTYPE: tl.constexpr = loaded.dtype
    ELEMENT: tl.constexpr = RULE.element
    values, top = widen(loaded), tile_row * TILE.rows

    block_row = tile_row * TILE.down + tl.arange(0, TILE.down)[:, None, None, None]
    block_column = tile_column * TILE.across + tl.arange(0, TILE.across)[None, None, :, None]
    # Clamping finds the one scale of a block that is larger than a tile.
    own_row, own_column = tl.minimum(block_row, scale_rows - 1), tl.minimum(block_column, scale_columns - 1)
    own = scale_offsets(matrix, own_row, own_column, scale_rows, scale_columns, False)
    static = None if given is None else tl.load(given + own)
    # Under a caller's scale infinity saturates, and NaN spoils no other element if it has a code of its own.
    KEEPS_BLOCKS: tl.constexpr = given is not None and ELEMENT.specials != "none"
    if KEEPS_BLOCKS:
        largest = tl.zeros(own.shape, tl.int32)
    elif block_amax is None:
        largest = tl.max(values.to(tl.int32, bitcast=True) & MAGNITUDE, 3, keep_dims=True)
        if TILE.height > 1:
            largest = tl.max(largest, 1, keep_dims=True)
    else:
        largest = tl.load(block_amax + own)
    finite = largest < INFINITY
    a = largest.to(tl.float32, bitcast=True)

    if RULE.family == "mx":
        scaled, stored = mx_scaled(values, a, static, carry, RULE)
    elif RULE.family == "fp8":
        scaled, stored = fp8_scaled(values, a, static, RULE, DTYPE)
    elif global_scale is None:
        scaled, stored = nvfp4_scaled(values, a, static, 1.0, 1.0, RULE, DTYPE)
    else:
        if tensor_amax is None:
            g = tl.load(global_scale + matrix if PER_EXPERT else global_scale)
        else:
            g = automatic_scale(tl.load(tensor_amax).to(tl.float32, bitcast=True), RULE, DTYPE)
            tl.store(global_scale, g, tl.program_id(0) == 0)
        g, lift = lifted(g, RULE)
        scaled, stored = nvfp4_scaled(values, a, static, g, lift, RULE, DTYPE)

    if RULE.scale is None:
        stored = tl.where(finite, stored.to(tl.int32, bitcast=True), QUIET_NAN)
        stored = stored >> 23 if LAYOUT == "ue8m0x4" else stored.to(tl.float32, bitcast=True)
    else:
        stored = tl.where(finite, stored, RULE.scale.nan_code)
    # Of the programs that share a block, only the first finds its index in range.
    offsets = stored_offsets(matrix, block_row, block_column, scale_rows, scale_columns, LAYOUT)
    tl.store(scales + offsets, stored, (block_row < scale_rows) & (block_column < scale_columns))

    # Elements past the edge were read as zeros, so the nibble that pads an odd row is zero.
    if ELEMENT.bits == 4:
        codes = _fp4_codes(scaled, RULE)
        even, odd = codes.reshape(TILE.down, TILE.height, TILE.across, TILE.width // 2, 2).split()
        codes = tl.where(finite, even + (odd << 4), 0)
    else:
        codes = nearest_code(tl.where(finite, scaled, 0.0), ELEMENT, RULE.element_max)
        if KEEPS_BLOCKS:
            codes = with_nans(codes, loaded, ELEMENT)
    BYTES: tl.constexpr = TILE.columns // 2 if ELEMENT.bits == 4 else TILE.columns
    row, byte, first = tl.arange(0, TILE.rows)[:, None], tl.arange(0, BYTES)[None, :], tile_column * BYTES
    target = data + ((matrix * rows + top) * row_bytes + first) + row.to(tl.int64) * row_bytes + byte
    inside = within(row, top, rows) & within(byte, first, row_bytes)
    tl.store(target, codes.to(tl.uint8).reshape(TILE.rows, BYTES), inside)


@compilable
def quantize(
    x: Any,
    recipe: RecipeLike,
    *,
    global_scale: Any = None,
    scales: Any = None,
    swizzle: bool = False,
    layout: str | ScaleLayout | None = None,
) -> Packed:
    """Quantize in the scheme's blocks. The block `scales` and the `global_scale` come from `x` unless given."""
    place = Place.of(x)
    x = place.floats(x, cast=False)
    return quantize_into(place, x, write_quantized, get_recipe(recipe), global_scale, scales, swizzle, layout)


def quantize_into(
    place: Place,
    x: torch.Tensor,
    write: Callable[..., None],
    recipe: Recipe,
    global_scale: Any,
    scales: Any,
    swizzle: bool,
    layout: Any,
) -> Packed:
    """Checks the options and makes the outputs, which `write` fills as `write_quantized` does."""
    check_quantizes(recipe := kernel_recipe(recipe))
    scheme, layout = recipe.scheme, kernel_layout(recipe, layout, swizzle)
    if layout.name not in DEVICE_LAYOUTS:
        raise NotImplementedError(
            f"no Triton kernel writes scales {layout.words}; use one of {', '.join(DEVICE_LAYOUTS)}"
        )
    shape = tuple(x.shape)
    data_shape, scales_shape = packed_shapes(recipe, shape, swizzled=False)
    data, stored = (
        place.empty(data_shape, torch.uint8),
        place.empty(layout.shape(scales_shape), stored_dtype(scheme, layout)),
    )
    if stored.numel() > prod(scales_shape):
        stored.zero_()

    given = None if scales is None else place.scales(scales, recipe, shape)
    if given is not None and layout.holds_exponents and not on_device(scales):
        layout.write(as_scales(scales, recipe, shape))  # which refuses a scale that is no power of two
    g = tensor_amax = None
    if global_scale is not None:
        g = place.global_scale(global_scale, recipe, shape)
        g = g.clone() if on_device(global_scale) else g  # the caller may go on to update theirs
    elif scheme.two_level:
        g, tensor_amax = place.empty((), torch.float32), largest_magnitude(x, finite_only=True)

    if x.numel():
        write(x, recipe, layout, given, tensor_amax, g, data, stored)
    elif stored.numel():  # a row, a column or a tensor with no elements still has a scale, which is that of a zero
        zeros = x.new_zeros(scales_shape)
        write(zeros, recipe, layout, given, None, None, torch.empty_like(zeros, dtype=torch.uint8), stored)
    elif g is not None and global_scale is None:
        g.fill_(1)
    parts = [None if part is None else place.back(part) for part in (data, stored, g)]
    return Packed(parts[0], parts[1], parts[2], recipe, shape, other_layout=None if layout is ROW_MAJOR else layout)


def write_quantized(
    x: torch.Tensor,
    recipe: Recipe,
    layout: ScaleLayout,
    given: torch.Tensor | None,
    tensor_amax: torch.Tensor | None,
    g: torch.Tensor | None,
    data: torch.Tensor,
    stored: torch.Tensor,
) -> None:
    scheme, per_expert = recipe.scheme, g is not None and g.ndim == 1
    flat, by_matrix = scheme.per_tensor and x.is_contiguous(), layout != ROW_MAJOR or per_expert
    plan = tiling((1, 1, x.numel()) if flat else stacked(tuple(x.shape), scheme, by_matrix), scheme.block)
    x, row_bytes = x.reshape(plan.shape), data.numel() // (plan.shape[0] * plan.shape[1])
    block_amax = _amax_of_large_blocks(x, scheme) if given is None else None
    launch(
        quantize_kernel,
        plan.programs,
        x.device,
        *(x, given, block_amax, tensor_amax, g, data, stored, *strides(x), row_bytes),
        *(*plan.extents, plan.scale_rows, plan.scale_columns, mx_carry(recipe)),
        *(rule_for(recipe, target_of(x.device)), plan.tile, per_expert, layout.name),
        num_warps=plan.warps(x.itemsize),
    )


def _amax_of_large_blocks(x: torch.Tensor, scheme: Scheme) -> torch.Tensor | None:
    """None where a tile holds whole blocks."""
    if scheme.per_tensor:
        return largest_magnitude(x)
    if scheme.block[0] is None:
        return largest_magnitude(x.mT, by_row=True)
    return largest_magnitude(x, by_row=True) if scheme.block[1] is None and x.shape[-1] > LONGEST_ROW else None
