"""`torch.nn.functional.scaled_grouped_mm`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from fastpath.functional.operands import codes_of, is_swizzled, listed, row_major
from fastpath.operators import kernels
from fastpath.operators.defining import detached
from fastpath.operators.functions import spelled_unit
from fpsim.records import UnitLike
from fpsim.records.layouts.grouped import ADJACENT, K_GROUPS


class _Operand(NamedTuple):
    """`arguments` are the operator's. The scales that go by the group are kept apart from them."""

    arguments: tuple[Any, ...]
    shape: tuple[int, ...]
    global_scale: Tensor | None  # [E]
    row_scales: Tensor | None  # [E, rows], along K


def scaled_grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | list[Tensor],
    scale_recipe_a: ScalingType | list[ScalingType],
    scale_b: Tensor | list[Tensor],
    scale_recipe_b: ScalingType | list[ScalingType],
    swizzle_a: SwizzleType | list[SwizzleType] | None = None,
    swizzle_b: SwizzleType | list[SwizzleType] | None = None,
    bias: Tensor | None = None,
    offs: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    unit: UnitLike | None = None,
) -> Tensor:
    """With torch's arguments: `offs` are the groups' ends along the axis that only the matrix has, or else along K.

    [M, K] by [E, K, N] and [E, M, K] by [K, N] give [M, N]; [M, K] by [K, N] and [E, M, K] by [E, K, N] give [E, M, N].
    """
    groups = _count(mat_a, mat_b, offs)
    if contraction_dim and tuple(
        axis % mat.ndim - mat.ndim for axis, mat in zip(contraction_dim, (mat_a, mat_b), strict=True)
    ) != (-1, -2):
        raise ValueError(
            f"a grouped product contracts mat_a's last axis with mat_b's last but one; got {contraction_dim}"
        )
    along_k = mat_a.ndim == mat_b.ndim == 2
    a = _operand("a", mat_a, listed(scale_a), listed(scale_recipe_a), listed(swizzle_a), offs, groups, along_k)
    b = _operand("b", mat_b, listed(scale_b), listed(scale_recipe_b), listed(swizzle_b), offs, groups, along_k)
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"the K of mat_a and of mat_b differ: {a.shape[-1]} and {b.shape[-1]}")
    if (a.global_scale is None) != (b.global_scale is None):
        side = "a" if b.global_scale is None else "b"
        raise ValueError(f"only scale_{side} has a global scale; two-level scaling needs one on both sides")
    alpha = None if a.global_scale is None or b.global_scale is None else a.global_scale * b.global_scale
    index = ("ends", offs) if offs is not None else ("counts", torch.full((groups,), a.shape[1], device=mat_a.device))
    dtype = output_dtype or torch.bfloat16

    def multiply(left: _Operand, right: _Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        operands = (*left.arguments, *right.arguments, left.shape[-1])
        return kernels.grouped_mm(*operands, *index, alpha, detached(bias), dtype, spelled_unit(unit))

    if mat_a.ndim > mat_b.ndim:
        if bias is not None:
            raise ValueError("there is no bias for groups along N")
        return multiply(b, a, None, dtype).T.contiguous()
    if a.row_scales is None and b.row_scales is None:
        return multiply(a, b, bias, dtype)
    out = multiply(a, b, None, torch.float32)
    for scales, axis in ((a.row_scales, 2), (b.row_scales, 1)):
        out = out if scales is None else out * scales.unsqueeze(axis)
    # An empty group's scales come from no data, and may be anything.
    out = torch.where((index[1].diff(prepend=index[1].new_zeros(1)) > 0)[:, None, None], out, 0)
    return (out if bias is None else out + bias.detach().unsqueeze(-2)).to(dtype)


def _count(mat_a: Any, mat_b: Any, offs: Any) -> int:
    """Of the groups."""
    if not all(isinstance(value, Tensor) for value in (mat_a, mat_b, mat_a if offs is None else offs)):
        raise TypeError("mat_a, mat_b and offs must be torch tensors")
    if mat_b.device != mat_a.device:
        raise ValueError(f"mat_a and mat_b must be on one device, got {mat_a.device} and {mat_b.device}")
    if (offs is None) != (mat_a.ndim == mat_b.ndim == 3):
        raise ValueError("offs is needed if an operand is a matrix, and must be None if both are stacks")
    return mat_a.shape[0] if offs is None else offs.numel()


def _operand(
    side: str,
    mat: Tensor,
    scales: list[Any],
    recipes: list[Any],
    swizzles: list[Any],
    offs: Any,
    groups: int,
    along_k: bool,
) -> _Operand:
    scheme, data, shape = codes_of(side, mat, -1 if side == "a" else -2, scales, recipes, swizzles, axes=(2, 3))
    name, stored, layout, ends, global_scale, row_scales = (
        scheme.name,
        scales[0].detach(),
        "row-major",
        None,
        None,
        None,
    )
    if scheme.two_level:
        if scales[1].numel() not in (1, groups) or scales[1].dtype != torch.float32:
            got = f"{scales[1].dtype} of shape {tuple(scales[1].shape)}"
            raise ValueError(f"the global scale of mat_{side} must be one float32, or one for each group; got {got}")
        name, global_scale = "nvfp4-1level", scales[1].detach().reshape(-1).expand(groups)
    if along_k and scheme.block == (1, None):
        if stored.numel() != groups * shape[0]:
            raise ValueError(
                f"scale_{side} must hold {shape[0]} scales for each of {groups} groups, got {stored.numel()}"
            )
        row_scales, stored = stored.reshape(groups, shape[0]), stored.new_ones((shape[0], 1))
    elif not is_swizzled(side, swizzles, stored, scheme, shape):
        stored = row_major(side, stored, scheme, shape)
    elif len(shape) == 3:
        layout = "swizzled"
    else:
        layout, ends = (K_GROUPS, -(-offs // scheme.block[1])) if along_k else (ADJACENT, offs)
    return _Operand(([data.detach(), stored.contiguous()], name, layout, ends), shape, global_scale, row_scales)
