"""The grouped matmul on tensor cores: one launch, whose programs find their groups on the device."""

from typing import Any

import torch

from fastpath.dispatch import compilable
from fastpath.gpu.codec import codec_for
from fastpath.gpu.gemm import aligned_data, outer_scales, pitch
from fastpath.gpu.gemm_plan import plan_for, side_for
from fastpath.gpu.grouped_kernels import grouped_kernel
from fastpath.gpu.runtime import launch, target_of
from fastpath.gpu.tiles import ceil_div, power_of_two
from fastpath.gpu.transfer import Place, stored_elements
from fpsim.records import Packed, Quantized
from fpsim.records.groups import BY_ENDS, BY_ROWS, GroupedProduct, check_groups
from fpsim.records.layouts.grouped import GroupLayout
from fpsim.records.operands import FP8_OUTPUTS

# Each program holds all the ends in registers. Fewer than this share one compilation.
FEW_GROUPS, MOST_GROUPS = 128, 1 << 14


@compilable
def grouped_mm(
    a: Quantized | Packed,
    b: Quantized | Packed,
    ends: Any = None,
    *,
    experts: Any = None,
    counts: Any = None,
    alpha: Any = None,
    bias: Any = None,
    out_dtype: Any = "float32",
    unit: Any = None,
) -> Any:
    """`fpsim.grouped_mm` in the device's own accumulation. Groups that are on the device are not checked."""
    product = check_groups(
        a, b, ends, experts=experts, counts=counts, alpha=alpha, bias=bias, out_dtype=out_dtype, unit=unit
    )
    if unit is not None:
        raise NotImplementedError(f"a GPU accumulates in its own way; for unit={str(unit)!r} use fpsim or fastpath.cpu")
    if product.experts >= MOST_GROUPS:
        raise NotImplementedError(f"the GPU takes fewer than {MOST_GROUPS} groups, got {product.experts}")
    place, layouts = Place.of(stored_elements(a), stored_elements(b)), (_layout_of(a), _layout_of(b))
    a, b = (place.packed(q, in_groups=bool(layout)) for q, layout in zip((a, b), layouts, strict=True))
    out, target = place.empty(product.shape, getattr(torch, product.out_dtype.name)), target_of(place.device)
    if not out.numel():
        return place.back(out)

    usual_rows = ceil_div(product.m, product.experts or 1) if product.grouping in (BY_ENDS, BY_ROWS) else product.m
    plan = plan_for(a.recipe.scheme, b.recipe.scheme, usual_rows, product.n, False, target)
    sides = [side_for(q.recipe, q.swizzled, target) for q in (a, b)]
    output = codec_for(fmt, target) if (fmt := FP8_OUTPUTS.get(product.out_dtype.name)) else None
    index = place.tensor(product.index)
    launch(
        grouped_kernel,
        _bands(product, plan.rows) * ceil_div(product.n, plan.columns),
        place.device,
        *(_operand(q, aligned_data(q, plan)) for q in (a, b)),
        (index if index.dtype == torch.int64 else index.to(torch.int32)).contiguous(),
        _epilogue(product, place),
        out if output is None else out.view(torch.uint8),
        *(product.m, product.n, product.k, product.experts),
        *(product.grouping, max(power_of_two(product.experts + 1), FEW_GROUPS), *layouts, *sides, output, plan),
        num_warps=plan.warps,
        num_stages=plan.stages,
    )
    return place.back(out)


def _layout_of(q: Quantized | Packed) -> str:
    return q.layout.name if isinstance(q, Packed) and isinstance(q.layout, GroupLayout) else ""


def _bands(product: GroupedProduct, rows: int) -> int:
    """Tiles down the output. By ends each group may add a short one, and the host cannot know which do."""
    down = ceil_div(product.m, rows)
    return {BY_ENDS: down + product.experts, BY_ROWS: down}.get(product.grouping, down * product.experts)


def _operand(q: Packed, data: torch.Tensor) -> tuple[Any, ...]:
    outer = outer_scales(q)
    outer_stride = (
        outer.numel() // q.shape[0] if outer is not None and outer.ndim and len(q.shape) == 3 and q.shape[0] else 0
    )
    return data, pitch(data), q.scales, q.scales.numel(), outer, outer_stride


def _epilogue(product: GroupedProduct, place: Place) -> tuple[Any, ...]:
    alpha = None if product.alpha is None else place.tensor(product.alpha).float().contiguous()
    bias = None if product.bias is None else place.tensor(product.bias).contiguous()
    return alpha, 0 if alpha is None else alpha.shape[1], bias, product.n if bias is not None and bias.ndim == 2 else 0
