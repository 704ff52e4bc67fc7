"""This project's Numba kernels."""

from importlib.metadata import version
from typing import Any

import fastpath.cpu

LAYOUT = "packed"
TOTAL = True
DEVICE = "CPU"
VERSIONS = {"numba": version("numba")}


def __getattr__(name: str) -> Any:
    return getattr(fastpath.cpu, name)


def __dir__() -> list[str]:
    return [*globals(), *fastpath.cpu.__all__]
