"""Quantized linear layers for torch, on the CPU and on any GPU that the fastpath has kernels for."""

from fastpath.nn.blockwise import BlockwiseQuantLinear, native_fp8_dtype
from fastpath.nn.calibration import calibrate
from fastpath.nn.conversion import LeftInFloatWarning, convert
from fastpath.nn.functional import fake_quantize, quantized_linear
from fastpath.nn.linear import QuantizedLinear
from fastpath.nn.loading import load
from fastpath.nn.packed import PackedLinear
from fastpath.nn.ranking import rank_layers
from fastpath.nn.saving import save
from fastpath.nn.sharing import share_scales
from fastpath.nn.status import summary
from fastpath.nn.switching import disabled, set_enabled

__all__ = [
    "BlockwiseQuantLinear",
    "LeftInFloatWarning",
    "PackedLinear",
    "QuantizedLinear",
    "calibrate",
    "convert",
    "disabled",
    "fake_quantize",
    "load",
    "native_fp8_dtype",
    "quantized_linear",
    "rank_layers",
    "save",
    "set_enabled",
    "share_scales",
    "summary",
]
