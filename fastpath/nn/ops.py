"""The operators of the layers, under the name by which programs import them."""

from fastpath.operators.kernels import (
    dequantize,
    fake_quantize,
    hadamard,
    matmul,
    quantize,
    quantize_stochastic,
    scaled_mm,
)

__all__ = ["dequantize", "fake_quantize", "hadamard", "matmul", "quantize", "quantize_stochastic", "scaled_mm"]
