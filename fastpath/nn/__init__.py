"""Quantized linear layers for torch, on the CPU and on any GPU that the fastpath has kernels for."""

from fastpath.nn.blockwise import BlockwiseQuantLinear, native_fp8_dtype
from fastpath.nn.functional import fake_quantize, quantized_linear
from fastpath.nn.linear import QuantizedLinear, convert

__all__ = [
    "BlockwiseQuantLinear",
    "QuantizedLinear",
    "convert",
    "fake_quantize",
    "native_fp8_dtype",
    "quantized_linear",
]
