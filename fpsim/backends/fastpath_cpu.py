"""This project's Numba kernels."""

from importlib.metadata import version
from typing import Any

import fastpath.cpu
from fastpath.cpu.pretraining import hadamard, quantize_stochastic  # noqa: F401
from fpsim.backends import _layers

LAYOUT = "packed"
TOTAL = True
CONCURRENT = True
SHARED_INDEXING = True
CALL_TIMEOUT = 600  # a first call compiles, which takes minutes on a busy machine
DEVICE = "CPU"
VERSIONS = {"numba": version("numba")}
CODECS = _layers.CODECS
TRAINING_RECIPES = _layers.TRAINING_RECIPES
GROUPINGS, GATE_UP_ALPHA, MIXED_WIDTHS = fastpath.GROUPINGS, True, True
GROUPED_RECIPES = ["nvfp4"]  # for a short run; `fpsim check fastpath` takes them all
_LAYERS = _layers.Layers(fastpath.cpu, "cpu")


def __getattr__(name: str) -> Any:
    return getattr(_LAYERS if name in _layers.FUNCTIONS else fastpath.cpu, name)


def __dir__() -> list[str]:
    return [*globals(), *fastpath.cpu.__all__, *_layers.FUNCTIONS]
