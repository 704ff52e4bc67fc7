"""The scaled matmul on tensor cores."""

from dataclasses import replace
from typing import Any

import torch

from fastpath.dispatch import compilable
from fastpath.gpu.codec import codec_for
from fastpath.gpu.gemm_kernels import gemm_kernel, sum_parts_kernel, widen_scales_kernel
from fastpath.gpu.gemm_plan import Plan, Side, plan_for, side_for, storage_dtype
from fastpath.gpu.runtime import launch, loop_count, target_of
from fastpath.gpu.tiles import ceil_div
from fastpath.gpu.transfer import Place, stored_elements
from fpsim.records import Packed, Quantized
from fpsim.records.operands import check_product

ALIGNMENT = 16


@compilable
def scaled_mm(
    a: Quantized | Packed,
    b: Quantized | Packed,
    *,
    bias: Any = None,
    out_dtype: Any = "float32",
    out_scale: Any = None,
    unit: Any = None,
    fast_accum: bool = False,
    split_k: int = 1,
) -> Any:
    """out_scale * (a @ b.T + bias) for a [M, K] and b [N, K], in the device's own accumulation."""
    options = {"bias": bias, "out_dtype": out_dtype, "out_scale": out_scale, "unit": unit}
    product = check_product(a, b, **options, fast_accum=fast_accum, split_k=split_k)
    if unit is not None:
        raise NotImplementedError(f"a GPU accumulates in its own way; for unit={str(unit)!r} use fpsim or fastpath.cpu")
    place = Place.of(stored_elements(a), stored_elements(b))
    a, b, m, n, target = place.packed(a), place.packed(b), product.m, product.n, target_of(place.device)
    out = place.empty((m, n), getattr(torch, product.out_dtype.name))
    if not out.numel():
        return place.back(out)

    plan = plan_for(a.recipe.scheme, b.recipe.scheme, m, n, product.fast_accum, target)
    output = None if product.out_format is None else codec_for(product.out_format, target)
    a_side, b_side = side_for(a.recipe, a.swizzled, target), side_for(b.recipe, b.swizzled, target)
    epilogue = (
        *(outer_scales(q) for q in (a, b)),
        None if product.bias is None else place.tensor(product.bias).contiguous(),
        None if product.out_scale is None else place.scalar(product.out_scale),
        out if output is None else out.view(torch.uint8),
    )
    all_steps = max(ceil_div(product.k, plan.depth), 1)
    steps = ceil_div(all_steps, product.split_k)
    parts = ceil_div(all_steps, steps)
    partials = place.empty((parts, m, n), torch.float32) if parts > 1 else None

    a_data, b_data = aligned_data(a, plan), aligned_data(b, plan)
    scales = _block_scales(a, a_side, plan, plan.rows), _block_scales(b, b_side, plan, plan.columns)
    launch(
        gemm_kernel,
        parts * _tiles(m, n, plan),
        place.device,
        *(a_data, b_data, *scales, partials, epilogue),
        *(m, n, pitch(a_data), pitch(b_data), ceil_div(product.k, plan.block or plan.depth), loop_count(steps)),
        *(a_side, b_side, output, plan),
        num_warps=plan.warps,
        num_stages=plan.stages,
    )
    if partials is not None:
        plan = plan if target is None else replace(plan, rows=16, columns=128)
        arguments = (partials, epilogue, m, n, loop_count(parts), a_side, b_side, output, plan)
        launch(sum_parts_kernel, _tiles(m, n, plan), place.device, *arguments)
    return place.back(out)


def outer_scales(q: Packed) -> torch.Tensor | None:
    """Those that are constant along K."""
    return q.global_scale if q.recipe.scheme.block[1] else q.scales


def _tiles(m: int, n: int, plan: Plan) -> int:
    return ceil_div(m, plan.rows) * ceil_div(n, plan.columns)


def pitch(data: torch.Tensor) -> int:
    return data.shape[1] * data.itemsize // ALIGNMENT


def aligned_data(q: Packed, plan: Plan) -> torch.Tensor:
    """Rows on 16-byte boundaries, which asynchronous copies need. Others are copied, with zeros after the last code."""
    data, element = q.data.flatten(0, -2), q.recipe.scheme.element
    (rows, row_bytes), half_byte = data.shape, element.bits == 4 and q.shape[-1] % 2
    if half_byte or row_bytes % ALIGNMENT or data.data_ptr() % ALIGNMENT:
        data = data.new_zeros((rows, ceil_div(row_bytes, ALIGNMENT) * ALIGNMENT))
        data[:, :row_bytes] = q.data.flatten(0, -2)
        if half_byte:
            data[:, row_bytes - 1] &= 0xF
    if plan.method == "elements":
        return data.view(-1).view(torch.int32).view(rows, data.shape[1] // 4)  # two codes at a time are unpacked
    return data.view(storage_dtype(element)) if plan.fp8 else data


def _block_scales(q: Packed, side: Side, plan: Plan, tile_rows: int) -> torch.Tensor | None:
    if not side.width:
        return None
    if plan.method == "hardware":
        return q.scales.view(storage_dtype(q.recipe.scheme.scale_format))
    if plan.method == "elements" or side.scale is None:
        return q.scales
    rows, blocks = q.shape[0], ceil_div(q.shape[1], side.width)
    down, tile_blocks = ceil_div(rows, tile_rows), 16
    wide = q.scales.new_empty((blocks, down * tile_rows), dtype=torch.float32)
    arguments = (q.scales, wide, rows, blocks, side, tile_rows, tile_blocks)
    launch(widen_scales_kernel, down * ceil_div(blocks, tile_blocks), wide.device, *arguments)
    return wide
