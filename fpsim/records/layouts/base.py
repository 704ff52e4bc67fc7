"""What every scale layout provides."""

from abc import ABC, abstractmethod

import numpy as np

from fpsim.records.recipes import Scheme


class ScaleLayout(ABC):
    """An order of the block scales in memory. `name` is what `--layout` takes, and `words` what messages call it."""

    name: str
    words: str

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(self.name)

    def holds(self, scheme: Scheme) -> bool:
        """Whether the scheme's scales can be stored this way."""
        return True

    @abstractmethod
    def shape(self, scales_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the stored array, padding included."""

    @abstractmethod
    def store(self, scales: np.ndarray) -> np.ndarray:
        """Row-major scales in this order, padded with zeros."""

    @abstractmethod
    def load(self, stored: np.ndarray, scales_shape: tuple[int, ...]) -> np.ndarray:
        """The inverse of `store`."""

    def padding(self, scales_shape: tuple[int, ...]) -> np.ndarray:
        """Marks the places of the stored array that hold no scale."""
        return self.store(np.ones(scales_shape, np.uint8)) == 0
