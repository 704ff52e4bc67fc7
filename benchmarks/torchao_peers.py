"""torchao's quantizers and dequantizers, as functions between a tensor and (data, scales, global scale)."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
from torchao.quantization import quant_primitives

from fpsim import Packed, get_recipe

# torch.compile fails on `to_mx` for want of a C++ name for the scales' type, which they are only viewed as.
DTYPE_TO_CPP.setdefault(torch.float8_e8m0fnu, "at::Float8_e8m0fnu")

_MX_ELEMENTS = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8-e4m3": torch.float8_e4m3fn}


def quantizer(recipe: str) -> Callable[[Any], tuple[Any, ...]]:
    block = list(get_recipe(recipe).scheme.block)

    def nvfp4(x: Any) -> tuple[Any, ...]:
        global_scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().amax())
        scales, data = nvfp4_tensor.nvfp4_quantize(x, 16, global_scale)
        return data, scales, global_scale

    def mx(x: Any) -> tuple[Any, ...]:
        scales, data = mx_tensor.to_mx(x, _MX_ELEMENTS[recipe], 32)
        return data, scales

    def fp8(x: Any) -> tuple[Any, ...]:
        scales = quant_primitives._choose_scale_float8(x, block)
        return quant_primitives._quantize_affine_float8(x, scales), scales

    return {"nvfp4": nvfp4, "mx": mx, "fp8": fp8}[get_recipe(recipe).scheme.family]


def dequantizer(recipe: str, dtype: Any) -> Callable[..., Any]:
    def nvfp4(data: Any, scales: Any, global_scale: Any) -> Any:
        return nvfp4_tensor.NVFP4Tensor(data, scales, 16, dtype, global_scale).dequantize(dtype)

    def mx(data: Any, scales: Any, _: None) -> Any:
        return mx_tensor.to_dtype(data, scales, _MX_ELEMENTS[recipe], 32, dtype)

    def fp8(data: Any, scales: Any, _: None) -> Any:
        return quant_primitives._dequantize_affine_float8(data, scales, dtype)

    return {"nvfp4": nvfp4, "mx": mx, "fp8": fp8}[get_recipe(recipe).scheme.family]


def parts_of(q: Packed) -> tuple[Any, ...]:
    """The tensors of `q`, in the dtypes that a dequantizer takes."""
    scheme = q.recipe.scheme
    data = q.data.view(torch.float8_e4m3fn) if scheme.element.bits == 8 else q.data
    return data, q.scales.view(torch.float8_e4m3fn) if scheme.family == "nvfp4" else q.scales, q.global_scale
