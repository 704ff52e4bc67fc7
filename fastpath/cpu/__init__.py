"""The fastpath for NumPy arrays and torch CPU tensors. This module is also a backend of the conformance suite."""

from importlib import import_module
from typing import Any

from fastpath import FORMATS, LAYOUT, MATRIX_UNITS, RECIPES
from fastpath.cpu.casts import decode, encode
from fastpath.cpu.dequantizer import dequantize
from fastpath.cpu.pool import get_num_threads, set_num_threads
from fastpath.cpu.quantizer import quantize
from fastpath.cpu.reductions import amax

__all__ = [
    "FORMATS",
    "LAYOUT",
    "MATRIX_UNITS",
    "RECIPES",
    "amax",
    "decode",
    "dequantize",
    "dot",
    "encode",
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
