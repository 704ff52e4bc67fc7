"""One call to a kernel, and the rule that its answer must obey."""

import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

# A shape is large if some axis is longer than this.
SMALL_AXIS = 512

Arrays = dict[str, np.ndarray]


class Unlawful(Exception):
    """An answer that no correct implementation may give. The message is the rule that it breaks."""


def require(holds: Any, rule: str) -> None:
    if not np.all(holds):
        raise Unlawful(rule)


def require_array(array: np.ndarray, shape: tuple[int, ...], dtype: Any, name: str) -> None:
    require(array.shape == shape and array.dtype == dtype, f"shape and dtype of {name}")


@dataclass(eq=False)
class Trial(ABC):
    shape: tuple[int, ...]  # for a product: M, N, K
    dtype: str  # of a quantizer's input, or else of the output
    data: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def large(self) -> bool:
        return max(self.shape) > SMALL_AXIS

    @property
    def witness(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "dtype": self.dtype, "data": self.data, "options": self.options}

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(zlib.crc32(repr(self.witness).encode()))

    @abstractmethod
    def call(self, kernel: ModuleType) -> Arrays:
        """The kernel's answer."""

    @abstractmethod
    def verify(self, answer: Arrays) -> None:
        """Raises `Unlawful` for a wrong answer."""
