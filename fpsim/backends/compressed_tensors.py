"""compressed-tensors, from a weight to the tensors of a checkpoint and back, on the CPU."""

# ruff: noqa: E402
from typing import Any

import numpy as np

from fpsim.backends._adapting import code_bytes, one_global_scale, tensor
from fpsim.backends._libraries import expected_failures, need, versions
from fpsim.records import Packed, get_recipe

need("compressed-tensors")

import torch
from compressed_tensors import compressors, quantization
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp, generate_gparam

# The preset, its compressor, and the name under which that stores the codes.
_PRESETS = {
    "nvfp4": ("NVFP4A16", compressors.NVFP4PackedCompressor, "weight_packed"),
    "mxfp4": ("MXFP4A16", compressors.MXFP4PackedCompressor, "weight_packed"),
    "mxfp8-e4m3": ("MXFP8A16", compressors.MXFP8QuantizationCompressor, "weight"),
}

RECIPES = list(_PRESETS)
LAYOUT = "packed"
MULTIPLE_OF = "block"
NDIM = 2
VERSIONS = versions("compressed-tensors")
CONVENTIONS = ["minima and maxima stay in the input's dtype, and the scales are those that its compressors store"]
EXPECTED_FAILURES = expected_failures("compressed-tensors")


def quantize(x: np.ndarray, recipe: str, *, global_scale: Any = None) -> Packed:
    scheme, weight = get_recipe(recipe).scheme, tensor(x)
    name, compressor, codes_key = _PRESETS[scheme.name]
    preset = quantization.preset_name_to_scheme(name, ["Linear"])
    one_global_scale(global_scale)
    g = None if global_scale is None else tensor(global_scale).reshape(1)
    if scheme.two_level and g is None:
        g = generate_gparam(*torch.aminmax(weight))
    scales, _ = compute_dynamic_scales_and_zp(weight, preset.weights, None, g)
    stored = compressor.compress({"weight": weight, "weight_scale": scales, "weight_global_scale": g}, preset)
    return Packed(code_bytes(stored[codes_key]), code_bytes(stored["weight_scale"]), g, recipe, x.shape)


def dequantize(q: Packed, dtype: str = "float32") -> Any:
    """The steps of the decompressors, which would round the result to bfloat16."""
    one_global_scale(q.global_scale)
    scheme = q.recipe.scheme
    fp4 = scheme.element.bits == 4
    elements = unpack_fp4_from_uint8(tensor(q.data), *q.shape) if fp4 else tensor(q.data, scheme.element)
    scales = tensor(q.scales, scheme.scale_format) if scheme.two_level else decompress_mx_scale(tensor(q.scales))
    arguments = quantization.preset_name_to_scheme(_PRESETS[scheme.name][0], ["Linear"]).weights
    return quantization.dequantize(
        elements, scales.float(), args=arguments, dtype=getattr(torch, dtype), global_scale=tensor(q.global_scale)
    )
