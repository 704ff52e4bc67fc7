"""NVIDIA ModelOpt's NVFP4 and MX tensors, on the CPU."""

# ruff: noqa: E402
from typing import Any

import numpy as np

from fpsim.backends._adapting import code_bytes, one_global_scale, tensor
from fpsim.backends._libraries import expected_failures, need, versions
from fpsim.records import Packed, get_recipe

need("modelopt")

import torch
from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

_TENSORS = {"nvfp4": NVFP4QTensor, "mxfp4": MXFP4QTensor, "mxfp8-e4m3": MXFP8QTensor}

RECIPES = list(_TENSORS)
LAYOUT = "packed"
MULTIPLE_OF = "block"
VERSIONS = versions("modelopt")
EXPECTED_FAILURES = expected_failures("modelopt")


def quantize(x: np.ndarray, recipe: str, *, global_scale: Any = None) -> Packed:
    scheme, values, g = get_recipe(recipe).scheme, tensor(x), None
    if scheme.two_level:
        one_global_scale(global_scale)
        q, scales, g = NVFP4QTensor.quantize(values, 16, weights_scaling_factor_2=tensor(global_scale))
    elif scheme.name == "mxfp4":
        q, scales = MXFP4QTensor.quantize(values, 32)
    else:
        q, scales = _TENSORS[scheme.name].quantize(values)
    scales = code_bytes(scales).reshape(scheme.scales_shape(x.shape))
    return Packed(code_bytes(q._quantized_data), scales, g, recipe, x.shape)


def dequantize(q: Packed, dtype: str = "float32") -> Any:
    scheme = q.recipe.scheme
    one_global_scale(q.global_scale)
    data = tensor(q.data, scheme.element if scheme.element.bits == 8 else None)
    return _TENSORS[scheme.name](torch.Size(q.shape), getattr(torch, dtype), data).dequantize(
        scale=tensor(q.scales, scheme.scale_format if scheme.two_level else None),
        double_scale=tensor(q.global_scale),
        block_sizes={-1: scheme.block[1]},
    )
