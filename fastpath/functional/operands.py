"""Reading torch's operands: their schemes, and their scales in the shapes that `Packed` has."""

from math import prod
from typing import Any

import torch
from torch.nn.functional import ScalingType, SwizzleType

from fpsim.records import SCHEMES, Scheme, get_format
from fpsim.records.packing import swizzled_shape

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


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def codes_of(
    side: str,
    mat: Any,
    k_axis: int,
    scales: list[Any],
    recipes: list[Any],
    swizzles: list[Any],
    axes: tuple[int, ...] = (2,),
) -> tuple[Scheme, torch.Tensor, tuple[int, ...]]:
    """The scheme, the bytes with K last, and their unpacked shape."""
    if not all(isinstance(tensor, torch.Tensor) for tensor in (mat, *scales)):
        raise TypeError(f"mat_{side} and scale_{side} must be torch tensors")
    if mat.ndim not in axes:
        raise ValueError(
            f"mat_{side} must be a matrix{' or a stack of them' if 3 in axes else ''}, got shape {tuple(mat.shape)}"
        )
    if len(scales) != len(recipes) or len(swizzles) > len(scales):
        counts = f"{len(scales)} scales, {len(recipes)} recipes and {len(swizzles)} swizzles"
        raise ValueError(f"mat_{side} needs one recipe and at most one swizzle for each scale, got {counts}")
    scheme = _scheme(side, mat.dtype, [_name(ScalingType, recipe) for recipe in recipes])
    data = mat.view(torch.uint8).movedim(k_axis, -1).contiguous()
    return scheme, data, (*data.shape[:-1], data.shape[-1] * 8 // scheme.element.bits)


def is_swizzled(side: str, swizzles: list[Any], scales: torch.Tensor, scheme: Scheme, shape: tuple[int, ...]) -> bool:
    names = [_name(SwizzleType, swizzle) for swizzle in swizzles]
    if any(name not in _SWIZZLES for name in names) or "SWIZZLE_32_4_4" in names[1:]:
        raise ValueError(
            f"swizzle_{side} must be NO_SWIZZLE or SWIZZLE_32_4_4, and NO_SWIZZLE for a global scale; got {swizzles}"
        )
    if not names and scheme.scale_format and 0 < scales.numel() == prod(swizzled_shape(scheme.scales_shape(shape))):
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


def row_major(side: str, scales: torch.Tensor, scheme: Scheme, shape: tuple[int, ...]) -> torch.Tensor:
    """torch's unswizzled scales, in the shape that `Packed` has them."""
    needed = scheme.scales_shape(shape)
    *stack, rows, blocks = needed or (1, 1)
    if scheme.per_tensor:
        accepted = [tuple(scales.shape) if scales.numel() == 1 else ()]
    elif scheme.tiled:
        accepted = [(*stack, -(-blocks // 4) * 4, rows), (*stack, blocks, rows)]  # K leads, and cuBLAS pads it
    elif scheme.block[1] is None:
        accepted = [needed if side == "a" else (*stack, 1, rows), (*stack, rows)]
    else:
        accepted = [needed, (*stack, rows * blocks)] if scheme.scale_format else [needed]
    if tuple(scales.shape) not in accepted:
        hint = "; if they are swizzled, pass SwizzleType.SWIZZLE_32_4_4" if scheme.scale_format else ""
        raise ValueError(f"scale_{side} must have shape {accepted[0]} for {scheme}, got {tuple(scales.shape)}{hint}")
    return scales[..., :blocks, :].mT if scheme.tiled else scales.reshape(needed)
