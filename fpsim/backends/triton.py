"""This project's Triton kernels: on the GPU if there is one, and otherwise in Triton's interpreter."""

import os
from typing import Any

from fpsim.harness.core.errors import require

require("torch", "triton", install='pip install "torch>=2.11" "triton>=3.6"')

import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported

import triton  # noqa: E402

import fastpath.gpu  # noqa: E402
from fastpath.gpu.pretraining import hadamard, quantize_stochastic  # noqa: E402, F401
from fpsim.backends import _layers  # noqa: E402

LAYOUT = "packed"
TOTAL = True
CONCURRENT = True
CALL_TIMEOUT = 600  # a first call compiles, which takes minutes on a busy machine
INTERPRETED = bool(triton.knobs.runtime.interpret)
DEVICE = "interpreted on the CPU, not run on a GPU" if INTERPRETED else f"ran on a GPU, {torch.cuda.get_device_name()}"
VERSIONS = {"triton": str(triton.__version__), "torch": str(torch.__version__)}
CODECS = _layers.CODECS[: 3 if INTERPRETED else None]
TRAINING_RECIPES = _layers.TRAINING_RECIPES[: 2 if INTERPRETED else None]
_LAYERS = _layers.Layers(fastpath.gpu, "cpu" if INTERPRETED else "cuda")


def __getattr__(name: str) -> Any:
    return getattr(_LAYERS if name in _layers.FUNCTIONS else fastpath.gpu, name)


def __dir__() -> list[str]:
    return [*globals(), *fastpath.gpu.__all__, *_layers.FUNCTIONS]
