"""Fast kernels that give the simulator's bits: Numba on CPUs, Triton on GPUs. The operands' device picks the kernel.

Importing this loads none of numba, torch and triton. It is also a backend of the conformance suite.
"""

from importlib import import_module
from typing import Any

import fpsim.records
from fastpath import registration
from fastpath.dispatch import amax, decode, dequantize, dot, encode, fused_quantize, grouped_mm, quantize, scaled_mm
from fastpath.fusing import CHAIN, FUSED_RECIPES, PRODUCERS

registration.register_when_torch_loads()

FORMATS = list(fpsim.records.FORMATS)
RECIPES = list(fpsim.records.RECIPES)
MATRIX_UNITS = list(fpsim.records.UNITS)
LAYOUT = "packed"
GROUPINGS, GATE_UP_ALPHA, MIXED_WIDTHS = ["ends", "rows", "masked", "k"], True, True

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
    "grouped_mm",
    "quantize",
    "scaled_mm",
]


def __getattr__(name: str) -> Any:
    if name in ("checkpoints", "comm", "cpu", "functional", "gpu", "interop", "nn"):
        return import_module(f"fastpath.{name}")
    if name == "fake_quantize":
        return import_module("fastpath.nn").fake_quantize
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
