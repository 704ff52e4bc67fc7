"""torchao's quantizers and grouped products, on the CPU. A bare recipe is its default; a dialect picks a mode."""

# ruff: noqa: E402
from typing import Any

import numpy as np

from fpsim.backends._adapting import code_bytes, offer, one_global_scale, tensor, type_name
from fpsim.backends._libraries import expected_failures, need, versions
from fpsim.records import Packed, Recipe, Scheme, get_recipe

need("torchao")

import torch
from torchao.prototype.blockwise_fp8_training import kernels as training
from torchao.prototype.moe_training import mxfp8_grouped_mm, nvfp4_grouped_mm
from torchao.prototype.mx_formats import constants, mx_tensor, nvfp4_tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor

_MX_ELEMENTS = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6-e2m3": constants.DTYPE_FP6_E2M3,
    "mxfp6-e3m2": constants.DTYPE_FP6_E3M2,
    "mxfp8-e4m3": torch.float8_e4m3fn,
    "mxfp8-e5m2": torch.float8_e5m2,
}
_MX_MODES = {
    "ocp": ScaleCalculationMode.FLOOR,
    "torchao-floor": ScaleCalculationMode.FLOOR,
    "torchao-ceil": ScaleCalculationMode.CEIL,
    "torchao-even": ScaleCalculationMode.EVEN,
    "torchao-rceil": ScaleCalculationMode.RCEIL,
}

RECIPES = [
    "nvfp4",
    "nvfp4-1level",
    *_MX_ELEMENTS,
    *(f"{scheme}:torchao-{mode}" for scheme in ("mxfp4", "mxfp8-e4m3") for mode in ("ceil", "even", "rceil")),
    *(f"fp8-e4m3fn-{block}" for block in ("tensor", "row", "1x128", "128x128")),
    *(f"fp8-{element}-row" for element in ("e5m2", "e4m3fnuz")),
    *(f"fp8-e4m3fn-{block}:torchao-training" for block in ("1x128", "128x128")),
]
GROUPED_RECIPES = ["mxfp8-e4m3", "nvfp4-1level"]
GROUPINGS = ["ends", "k"]
LAYOUT = "packed"
MULTIPLE_OF = "block"
NDIM = 2
VERSIONS = versions("torchao")
EXPECTED_FAILURES = expected_failures("torchao")


def quantize(x: np.ndarray, recipe: str, *, global_scale: Any = None) -> Packed:
    record = get_recipe(recipe)
    scheme, values = record.scheme, tensor(x)
    if scheme.family == "fp8":
        data, scales = _quantize_fp8(values, record)
        return Packed(code_bytes(data), scales.reshape(scheme.scales_shape(x.shape)), None, record, x.shape)
    offer("input dtype", x.dtype.name, "float32", "bfloat16")
    if scheme.family == "mx":
        offer("dialect", record.dialect, *_MX_MODES)
        scales, data = mx_tensor.to_mx(values, _MX_ELEMENTS[scheme.name], 32, _MX_MODES[record.dialect])
        return Packed(code_bytes(data), code_bytes(scales), None, record, x.shape)
    offer("scheme", scheme.name, "nvfp4", "nvfp4-1level")
    one_global_scale(global_scale)
    g = tensor(global_scale)
    if scheme.two_level and g is None:
        g = nvfp4_tensor.per_tensor_amax_to_scale(torch.max(torch.abs(values)))
    q = nvfp4_tensor.NVFP4Tensor.to_nvfp4(values, per_tensor_scale=g)
    return Packed(code_bytes(q.qdata), code_bytes(q.scale), g, record, x.shape)


def _quantize_fp8(values: Any, recipe: Recipe) -> tuple[Any, Any]:
    scheme = recipe.scheme
    dtype = getattr(torch, type_name(scheme.element))
    if recipe.dialect != "torchao-training":
        q = Float8Tensor.from_hp(values, dtype, _granularity(scheme))
        return q.qdata, q.scale
    offer("block", str(scheme.block[1]), "128")
    if scheme.tiled:
        return training.torch_blockwise_scale_weight_quant(values, dtype=dtype)
    return training.torch_blockwise_scale_act_quant_lhs(values, dtype=dtype)


def _granularity(scheme: Scheme) -> Any:
    return PerTensor() if scheme.per_tensor else PerRow() if scheme.block[1] is None else PerBlock(scheme.block)


def dequantize(q: Packed, dtype: str = "float32") -> Any:
    scheme, wide = q.recipe.scheme, getattr(torch, dtype)
    data = tensor(q.data, scheme.element if scheme.element.bits == 8 else None)
    scales = tensor(q.scales, scheme.scale_format)
    if scheme.family == "fp8":
        return Float8Tensor(data, scales, dtype=wide).dequantize()
    if not data.is_contiguous():
        raise NotImplementedError("strided codes, which torchao takes to mean that the blocks run down the columns")
    if scheme.family == "mx":
        return mx_tensor.to_dtype(data, scales, _MX_ELEMENTS[scheme.name], 32, wide)
    one_global_scale(q.global_scale)
    return nvfp4_tensor.NVFP4Tensor(data, scales, 16, wide, tensor(q.global_scale)).dequantize()


def grouped_mm(a: Packed, b: Packed, ends: np.ndarray, *, out_dtype: str = "float32") -> Any:
    """The emulated products of torchao's training of experts, which it runs where it has no kernel."""
    scheme, along_k = b.recipe.scheme, len(b.shape) == 2
    offer("scheme of a", a.recipe.scheme.name, scheme.name)
    offer("output dtype", out_dtype, "bfloat16")
    element = scheme.element if scheme.element.bits == 8 else None
    left, right = ([tensor(q.data, element), tensor(q.scales, scheme.scale_format)] for q in (a, b))
    module, name = (mxfp8_grouped_mm, "mxfp8") if scheme.family == "mx" else (nvfp4_grouped_mm, "nvfp4")
    right = [part.mT for part in right] if name == "mxfp8" and not along_k else right
    function = getattr(module, f"_emulated_{name}_scaled_grouped_mm_2d_{len(b.shape)}d")
    usual = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN, so that what is not written shows
    try:
        return function(*left, *right, offs=tensor(ends), out_dtype=torch.bfloat16)
    finally:
        torch.use_deterministic_algorithms(usual)
