"""Triton kernels with the simulator's bits. This module is also a backend of the conformance suite.

Nothing here waits for the device, so codes and scales that are already on it are checked for shape and dtype only.
"""

from fastpath.gpu.casts import decode, encode
from fastpath.gpu.dequantizer import dequantize
from fastpath.gpu.dialects import RECIPES
from fastpath.gpu.gemm import scaled_mm
from fastpath.gpu.grouped import grouped_mm
from fastpath.gpu.quantizer import quantize
from fastpath.gpu.reduction import amax
from fpsim.records import FORMATS as _FORMATS

FORMATS = list(_FORMATS)

__all__ = ["FORMATS", "RECIPES", "amax", "decode", "dequantize", "encode", "grouped_mm", "quantize", "scaled_mm"]
