"""Triton kernels with the simulator's bits. This module is also a backend of the conformance suite.

Nothing here waits for the device, so codes and scales that are already on it are checked for shape and dtype only.
"""

from fastpath.fusing import CHAIN, FUSED_RECIPES, PRODUCERS
from fastpath.gpu.casts import decode, encode
from fastpath.gpu.dequantizer import dequantize
from fastpath.gpu.dialects import RECIPES
from fastpath.gpu.fused import fused_quantize
from fastpath.gpu.gemm import scaled_mm
from fastpath.gpu.grouped import grouped_mm
from fastpath.gpu.quantizer import quantize
from fastpath.gpu.reduction import amax
from fpsim.records import FORMATS as _FORMATS

FORMATS = list(_FORMATS)

__all__ = [
    "CHAIN",
    "FORMATS",
    "FUSED_RECIPES",
    "PRODUCERS",
    "RECIPES",
    "amax",
    "decode",
    "dequantize",
    "encode",
    "fused_quantize",
    "grouped_mm",
    "quantize",
    "scaled_mm",
]
