"""The inputs of the CPU benchmarks, and the libraries that they are compared with."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module, util
from typing import Any

import numpy as np

from benchmarks.results import Target
from fastpath.cpu import get_num_threads
from fpsim.records.arguments import WIDE_DTYPES, to_torch

WARM_CALL = Target(seconds=50e-6)


@dataclass(frozen=True)
class Case:
    rows: int
    columns: int
    dtype: str

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} {self.dtype}"

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def array(self) -> np.ndarray:
        return _gaussian(self)

    def tensor(self) -> Any:
        """The same memory as `array`."""
        return to_torch(self.array())

    def target(self, throughput: Target) -> Target:
        return WARM_CALL if self == SMALL else throughput


FLOAT32, BFLOAT16 = Case(4096, 4096, "float32"), Case(4096, 4096, "bfloat16")
SMALL, LARGE = Case(16, 256, "float32"), Case(40960, 4096, "bfloat16")
CASES = [FLOAT32, BFLOAT16, LARGE, SMALL]


@lru_cache(maxsize=len(CASES))
def _gaussian(case: Case) -> np.ndarray:
    values = np.random.default_rng(0).standard_normal((case.rows, case.columns), np.float32)
    return values.astype(WIDE_DTYPES[case.dtype], copy=False)


def peer_library(name: str) -> Any:
    """The module, or None with a warning if it is not installed. torch gets as many threads as the fastpath."""
    if util.find_spec(name) is None:
        warnings.warn(f"{name} is not installed, so it is left out; `make bench` installs every peer", stacklevel=2)
        return None
    if name == "torch":
        import_module(name).set_num_threads(get_num_threads())
    return import_module(name)


def torchao_peers() -> Any:
    return peer_library("torch") and peer_library("torchao") and import_module("benchmarks.torchao_peers")


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under torch.compile, as one graph for one shape."""
    torch = import_module("torch")
    torch.compiler.reset()  # past a few shapes of one function, torch would fall back to eager
    return torch.compile(function, fullgraph=True, dynamic=False)
