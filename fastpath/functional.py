"""`torch.nn.functional.scaled_mm`, with every scaling recipe on every device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import ScalingType, SwizzleType

from fastpath.operators import functions
from fpsim.records import SCHEMES, Packed, Scheme, UnitLike, get_format
from fpsim.records.packing import swizzled_shape

__all__ = ["ScalingType", "SwizzleType", "scaled_mm"]

_BLOCKS = {
    "TensorWise": (None, None),
    "RowWise": (1, None),
    "BlockWise1x16": (1, 16),
    "BlockWise1x32": (1, 32),
    "BlockWise1x128": (1, 128),
    "BlockWise128x128": (128, 128),
}
_SWIZZLES = ("NO_SWIZZLE", "SWIZZLE_32_4_4")
_SCHEMES = {(scheme.element.name, scheme.block, scheme.two_level): scheme for scheme in SCHEMES.values()}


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
    a = _operand("a", mat_a, a_axis, _listed(scale_a), _listed(scale_recipe_a), _listed(swizzle_a))
    b = _operand("b", mat_b, b_axis, _listed(scale_b), _listed(scale_recipe_b), _listed(swizzle_b))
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


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _contraction_axes(contraction_dim: Sequence[int]) -> tuple[int, int]:
    axes = tuple(contraction_dim or (1, 0))
    if len(axes) != 2 or any(axis not in (-2, -1, 0, 1) for axis in axes):
        raise ValueError(f"contraction_dim must name the K axis of mat_a and that of mat_b, got {contraction_dim}")
    return axes[0] % 2, axes[1] % 2


def _operand(side: str, mat: Any, k_axis: int, scales: list[Any], recipes: list[Any], swizzles: list[Any]) -> Packed:
    if not all(isinstance(tensor, torch.Tensor) for tensor in (mat, *scales)):
        raise TypeError(f"mat_{side} and scale_{side} must be torch tensors")
    if mat.ndim != 2:
        raise ValueError(f"mat_{side} must be a matrix, got shape {tuple(mat.shape)}")
    if len(scales) != len(recipes) or len(swizzles) > len(scales):
        counts = f"{len(scales)} scales, {len(recipes)} recipes and {len(swizzles)} swizzles"
        raise ValueError(f"mat_{side} needs one recipe and at most one swizzle for each scale, got {counts}")
    scheme = _scheme(side, mat.dtype, [_name(ScalingType, recipe) for recipe in recipes])
    data = mat.view(torch.uint8).movedim(k_axis, 1).contiguous()
    shape = data.shape[0], data.shape[1] * 8 // scheme.element.bits
    global_scale = None
    if scheme.two_level:
        if scales[1].numel() != 1 or scales[1].dtype != torch.float32:
            got = f"{scales[1].dtype} of shape {tuple(scales[1].shape)}"
            raise ValueError(f"the global scale of mat_{side} must be one float32, got {got}")
        global_scale = scales[1].reshape(())
    swizzled = _is_swizzled(side, swizzles, scales[0], scheme, shape)
    block_scales = scales[0] if swizzled else _row_major(side, scales[0], scheme, shape)
    return Packed(data, block_scales.contiguous(), global_scale, scheme.name, shape, swizzled)


def _is_swizzled(side: str, swizzles: list[Any], scales: torch.Tensor, scheme: Scheme, shape: tuple[int, int]) -> bool:
    names = [_name(SwizzleType, swizzle) for swizzle in swizzles]
    if any(name not in _SWIZZLES for name in names) or "SWIZZLE_32_4_4" in names[1:]:
        raise ValueError(
            f"swizzle_{side} must be NO_SWIZZLE or SWIZZLE_32_4_4, and NO_SWIZZLE for a global scale; got {swizzles}"
        )
    if not names and scheme.scale_format and 0 < scales.numel() == swizzled_shape(scheme.scales_shape(shape))[0]:
        raise ValueError(
            f"swizzle_{side} is needed, since scale_{side} has the size of swizzled scales: pass "
            "SwizzleType.SWIZZLE_32_4_4 if they are swizzled, or SwizzleType.NO_SWIZZLE if they are row-major"
        )
    return names[:1] == ["SWIZZLE_32_4_4"]


def _name(enumeration: Any, member: Any) -> str:
    return (enumeration(member) if isinstance(member, int) else member).name


def _scheme(side: str, dtype: torch.dtype, recipes: list[str]) -> Scheme:
    if dtype.itemsize != 1 or not dtype.is_floating_point:
        raise TypeError(f"mat_{side} must be of a float8 dtype or float4_e2m1fn_x2, got {dtype}")
    if recipes and recipes[1:] in ([], ["TensorWise"]):
        key = get_format(dtype).name, _BLOCKS.get(recipes[0]), len(recipes) == 2
        if key in _SCHEMES:
            return _SCHEMES[key]
    raise ValueError(f"mat_{side}: there is no scheme for {dtype} scaled by [{', '.join(recipes)}]")


def _row_major(side: str, scales: torch.Tensor, scheme: Scheme, shape: tuple[int, int]) -> torch.Tensor:
    """torch's unswizzled scales, in the shape that `Packed` has them."""
    needed = scheme.scales_shape(shape)
    if scheme.per_tensor:
        accepted = [tuple(scales.shape) if scales.numel() == 1 else ()]
    elif scheme.tiled:
        accepted = [(-(-needed[1] // 4) * 4, needed[0]), (needed[1], needed[0])]  # K leads, and cuBLAS pads it
    elif scheme.block[1] is None:
        accepted = [needed if side == "a" else needed[::-1], (needed[0],)]
    else:
        accepted = [needed, (needed[0] * needed[1],)] if scheme.scale_format else [needed]
    if tuple(scales.shape) not in accepted:
        hint = "; if they are swizzled, pass SwizzleType.SWIZZLE_32_4_4" if scheme.scale_format else ""
        raise ValueError(f"scale_{side} must have shape {accepted[0]} for {scheme}, got {tuple(scales.shape)}{hint}")
    return scales[: needed[1]].T if scheme.tiled else scales.reshape(needed)
