"""gguf's MXFP4, and its NVFP4, which it can only dequantize. This module only moves bytes to and from its blocks."""

# ruff: noqa: E402
import numpy as np

from fpsim.backends._adapting import offer
from fpsim.backends._libraries import expected_failures, need, versions
from fpsim.records import Quantized, get_recipe
from fpsim.records.packing import pack_nibbles, unpack_nibbles

need("gguf")

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

_TYPES = {"mxfp4": GGMLQuantizationType.MXFP4, "nvfp4-1level": getattr(GGMLQuantizationType, "NVFP4", None)}

RECIPES = [name for name, kind in _TYPES.items() if kind is not None]
MULTIPLE_OF = 64
VERSIONS = versions("gguf")
CONVENTIONS = ["a block is its scale bytes and then its codes, with element j beside element j + 16 (NVFP4: j + 8)"]
EXPECTED_FAILURES = expected_failures("gguf")


def quantize(x: np.ndarray, recipe: str) -> Quantized:
    scheme = get_recipe(recipe).scheme
    offer("quantizing to", scheme.name, "mxfp4")
    blocks = quants.quantize(x, GGMLQuantizationType.MXFP4).reshape(-1, 17)
    codes = unpack_nibbles(blocks[:, 1:]).reshape(-1, 16, 2).swapaxes(1, 2)
    return Quantized(codes.reshape(x.shape), blocks[:, 0].reshape(scheme.scales_shape(x.shape)), None, recipe)


def dequantize(q: Quantized) -> np.ndarray:
    scheme = q.recipe.scheme
    kind, width = _TYPES[scheme.name], scheme.block[1]
    assert width is not None
    elements, _ = GGML_QUANT_SIZES[kind]
    data = pack_nibbles(q.codes.reshape(-1, 2, width // 2).swapaxes(1, 2))
    blocks = np.hstack([q.scales.reshape(-1, elements // width), data.reshape(-1, elements // 2)])
    return quants.dequantize(blocks, kind).reshape(q.shape)
