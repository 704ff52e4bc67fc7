"""The fastpath for NumPy arrays and torch CPU tensors. This module is also a backend of the conformance suite."""

from importlib import import_module
from typing import Any

from fastpath import CHAIN, FORMATS, FUSED_RECIPES, LAYOUT, MATRIX_UNITS, PRODUCERS, RECIPES
from fastpath.cpu.casts import decode, encode
from fastpath.cpu.dequantizer import dequantize
from fastpath.cpu.fused import fused_quantize
from fastpath.cpu.pool import get_num_threads, set_num_threads
from fastpath.cpu.quantizer import quantize
from fastpath.cpu.reductions import amax

__all__ = [
    "CHAIN",
    "FORMATS",
    "FUSED_RECIPES",
    "LAYOUT",
    "MATRIX_UNITS",
    "PRODUCERS",
    "RECIPES",
    "amax",
    "decode",
    "dequantize",
    "dot",
    "encode",
    "fused_quantize",
    "get_num_threads",
    "grouped_mm",
    "quantize",
    "scaled_mm",
    "set_num_threads",
]


def __getattr__(name: str) -> Any:
    if name in ("dot", "grouped_mm", "scaled_mm"):
        return getattr(import_module("fastpath.cpu.matmul"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
