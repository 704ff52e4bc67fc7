"""PyTorch's own casts and `scaled_mm`: on the GPU if there is one, and otherwise on the CPU."""

# ruff: noqa: E402
from typing import Any

import numpy as np

from fpsim.backends._adapting import code_bytes, offer, own_overflow, tensor, type_name
from fpsim.backends._libraries import expected_failures, need, versions
from fpsim.records import Packed, get_format

need("torch")

import torch
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_FP8 = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"]
_SCALING = {
    (None, None): ScalingType.TensorWise,
    (1, None): ScalingType.RowWise,
    (1, 16): ScalingType.BlockWise1x16,
    (1, 32): ScalingType.BlockWise1x32,
    (1, 128): ScalingType.BlockWise1x128,
    (128, 128): ScalingType.BlockWise128x128,
}


def _recipes() -> list[str]:
    """Those that torch multiplies on this device."""
    if _DEVICE == "cpu":
        return [f"fp8-{element}-{block}" for element in _FP8 for block in ("tensor", "row")]
    if torch.version.hip:
        element = "e4m3fnuz" if "gfx94" in torch.cuda.get_device_properties(0).gcnArchName else "e4m3fn"
        return [f"fp8-{element}-tensor", f"fp8-{element}-row"]
    capability = torch.cuda.get_device_capability()
    return (
        ["fp8-e4m3fn-tensor", "fp8-e4m3fn-row"] * (capability >= (8, 9))
        + ["fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128"] * (capability == (9, 0))
        + ["mxfp8-e4m3", "nvfp4", "nvfp4-1level"] * (capability >= (10, 0))
    )


FORMATS = [*_FP8, "e8m0"]
RECIPES = _recipes()
LAYOUT = "swizzled"
GLOBAL_SCALE = "multiply"
MULTIPLE_OF = 1 if _DEVICE == "cpu" else (128, 128)
DEVICE = "CPU" if _DEVICE == "cpu" else f"ran on a GPU, {torch.cuda.get_device_name()}"
VERSIONS = versions("torch")
EXPECTED_FAILURES = expected_failures("torch")

# Casts to e4m3fn saturate in recent releases and give NaN in older ones; the rest never saturate.
_SATURATING = [name for name in ["e4m3fn"] if torch.tensor(1e9).to(getattr(torch, type_name(name))).float().isfinite()]


def encode(x: np.ndarray, format: str, *, overflow: str = "saturate") -> Any:
    own_overflow(get_format(format), overflow, "saturate" if format in _SATURATING else "nonfinite")
    return code_bytes(tensor(x).to(_DEVICE).to(getattr(torch, type_name(format))))


def decode(codes: np.ndarray, format: str) -> Any:
    return tensor(codes, format).to(_DEVICE).float()


def scaled_mm(a: Packed, b: Packed, *, bias: Any = None, out_dtype: Any = "float32", fast_accum: bool = False) -> Any:
    offer("output dtype", str(out_dtype), "float32", "bfloat16", "float16", *map(type_name, _SATURATING))
    left, right = a.recipe.scheme, b.recipe.scheme
    if (left.tiled and right.tiled) or left.per_tensor != right.per_tensor:
        raise NotImplementedError("two tiled operands, or tensor scales with row scales, which torch does not multiply")
    if bias is not None and _DEVICE != "cpu" and not bias.dtype.name == str(out_dtype) != "float32":
        raise NotImplementedError("a bias that is not of the output's 16-bit dtype, which cuBLAS does not offer")
    if fast_accum and _DEVICE != "cpu" and left.block[1] is not None:
        raise NotImplementedError("fast_accum with block scales, which cuBLAS does not offer")
    if _DEVICE != "cpu" and torch.version.hip and left.block == (1, None):
        offer("under row scales on ROCm, output dtype", str(out_dtype), "bfloat16")
    (scale_a, recipe_a, swizzle_a), (scale_b, recipe_b, swizzle_b) = _scaling(a, left=True), _scaling(b, left=False)
    return functional.scaled_mm(
        *(_matrix(a), _matrix(b).T, scale_a, recipe_a, scale_b, recipe_b, swizzle_a, swizzle_b),
        bias=None if bias is None else tensor(bias).to(_DEVICE),
        output_dtype=getattr(torch, str(out_dtype)),
        use_fast_accum=fast_accum,
    )


def _matrix(q: Packed) -> Any:
    element = q.recipe.scheme.element
    data = tensor(q.data).view(torch.float4_e2m1fn_x2) if element.bits == 4 else tensor(q.data, element)
    return data.to(_DEVICE)


def _scaling(q: Packed, *, left: bool) -> tuple[list, list, list]:
    """The scales, recipes and swizzles of one operand, in the shapes and strides that torch asks for."""
    scheme = q.recipe.scheme
    scales = tensor(q.scales, scheme.scale_format).to(_DEVICE)
    if scheme.tiled:  # K leads, and cuBLAS pads it
        scales = functional.pad(scales, (0, -scales.shape[1] % 4)).T
    elif scheme.block == (1, 128):
        scales = scales.T.contiguous().T
    elif scheme.block == (1, None) and not left:
        scales = scales.T
    levels = [(scales, _SCALING[scheme.block], SwizzleType.SWIZZLE_32_4_4 if q.swizzled else SwizzleType.NO_SWIZZLE)]
    if scheme.two_level:
        levels.append((tensor(q.global_scale).to(_DEVICE), ScalingType.TensorWise, SwizzleType.NO_SWIZZLE))
    return tuple(map(list, zip(*levels, strict=True)))  # type: ignore[return-value]
