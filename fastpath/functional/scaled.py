"""`torch.nn.functional.scaled_mm`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import ScalingType, SwizzleType

from fastpath.functional.operands import codes_of, is_swizzled, listed, row_major
from fastpath.operators import functions
from fpsim.records import Packed, UnitLike


def scaled_mm(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scale_a: torch.Tensor | list[torch.Tensor],
    scale_recipe_a: ScalingType | list[ScalingType],
    scale_b: torch.Tensor | list[torch.Tensor],
    scale_recipe_b: ScalingType | list[ScalingType],
    swizzle_a: SwizzleType | list[SwizzleType] | None = None,
    swizzle_b: SwizzleType | list[SwizzleType] | None = None,
    bias: torch.Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    unit: UnitLike | None = None,
    split_k: int = 1,
) -> torch.Tensor:
    """mat_a [M, K] times mat_b [K, N], with torch's arguments. `unit` and `split_k` are as in `fastpath.scaled_mm`."""
    a_axis, b_axis = _contraction_axes(contraction_dim)
    a = _operand("a", mat_a, a_axis, listed(scale_a), listed(scale_recipe_a), listed(swizzle_a))
    b = _operand("b", mat_b, b_axis, listed(scale_b), listed(scale_recipe_b), listed(swizzle_b))
    if (a.global_scale is None) != (b.global_scale is None):
        side = "a" if b.global_scale is None else "b"
        raise ValueError(f"only scale_{side} has a global scale; two-level scaling needs one on both sides")
    device, dtype = mat_a.device, output_dtype or mat_a.dtype
    if mat_b.device != device:
        raise ValueError(f"mat_a and mat_b must be on one device, got {device} and {mat_b.device}")
    bias = None if bias is None else bias.reshape(-1)
    options: dict[str, Any] = {"out_dtype": dtype, "unit": unit, "fast_accum": use_fast_accum, "split_k": split_k}
    out = functions.scaled_mm(a, b, bias=bias, out_scale=None, like_torch=True, **options)
    return out if a.shape[1] else torch.zeros_like(out)  # with nothing to sum, torch applies no scale and no bias


def _contraction_axes(contraction_dim: Sequence[int]) -> tuple[int, int]:
    axes = tuple(contraction_dim or (1, 0))
    if len(axes) != 2 or any(axis not in (-2, -1, 0, 1) for axis in axes):
        raise ValueError(f"contraction_dim must name the K axis of mat_a and that of mat_b, got {contraction_dim}")
    return axes[0] % 2, axes[1] % 2


def _operand(side: str, mat: Any, k_axis: int, scales: list[Any], recipes: list[Any], swizzles: list[Any]) -> Packed:
    scheme, data, shape = codes_of(side, mat, k_axis, scales, recipes, swizzles)
    global_scale = None
    if scheme.two_level:
        if scales[1].numel() != 1 or scales[1].dtype != torch.float32:
            got = f"{scales[1].dtype} of shape {tuple(scales[1].shape)}"
            raise ValueError(f"the global scale of mat_{side} must be one float32, got {got}")
        global_scale = scales[1].reshape(())
    swizzled = is_swizzled(side, swizzles, scales[0], scheme, shape)
    block_scales = scales[0] if swizzled else row_major(side, scales[0], scheme, shape)
    return Packed(data, block_scales.contiguous(), global_scale, scheme.name, shape, swizzled)
