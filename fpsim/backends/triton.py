"""This project's Triton kernels: on the GPU if there is one, and otherwise in Triton's interpreter; or emulated."""

# ruff: noqa: E402
from math import prod
from typing import Any

from fpsim.harness.core.errors import require

require("torch", "triton", install='pip install "torch>=2.11" "triton>=3.6"')

from fpsim.backends import _layers
from fpsim.backends import _triton_device as _device

# isort: split
import torch
import triton

import fastpath.gpu
from fastpath.gpu.pretraining import hadamard, quantize_stochastic  # noqa: F401
from fpsim.emulator.hurrying import hurry

LAYOUT = "packed"
TOTAL = True
CONCURRENT = True
CALL_TIMEOUT = 600  # a first call compiles, which takes minutes on a busy machine
INTERPRETED = _device.INTERPRETED
SHARED_INDEXING = INTERPRETED or _device.EMULATED  # a GPU has the time to try each compiled kernel on everything
DEVICE = _device.DESCRIPTION
VERSIONS = {"triton": str(triton.__version__), "torch": str(torch.__version__)}
CODECS = _layers.CODECS[: 3 if INTERPRETED else None]
TRAINING_RECIPES = _layers.TRAINING_RECIPES[: 2 if INTERPRETED else None]
GROUPINGS = fastpath.GROUPINGS[: 1 if INTERPRETED else None]
GROUPED_RECIPES = ["nvfp4"] if INTERPRETED else []
GATE_UP_ALPHA, MIXED_WIDTHS = True, not INTERPRETED
_MOST_INTERPRETED_EXPERTS, _MOST_INTERPRETED_ELEMENTS = 16, 1 << 18
_LAYERS = _layers.Layers(fastpath.gpu, _device.TENSORS)

_LEFT_OUT = {"scaled_mm", "grouped_mm", "linear_step", "blockwise_linear"} if _device.EMULATED else set()
if _device.EMULATED:
    CONVENTIONS = ["products and linear layers are not checked, since matrix instructions are not emulated"]
if INTERPRETED:
    hurry("fastpath")


def grouped_mm(a: Any, b: Any, ends: Any = None, **options: Any) -> Any:
    if INTERPRETED and (
        b.shape[0] > _MOST_INTERPRETED_EXPERTS or prod(a.shape) + prod(b.shape) > _MOST_INTERPRETED_ELEMENTS
    ):
        raise NotImplementedError("many experts and large operands, which take long in the interpreter")
    return fastpath.gpu.grouped_mm(a, b, ends, **options)


def __getattr__(name: str) -> Any:
    return getattr(_LAYERS if name in _layers.FUNCTIONS else fastpath.gpu, name)


def __dir__() -> list[str]:
    return list({*globals(), *fastpath.gpu.__all__, *_layers.FUNCTIONS} - _LEFT_OUT)
