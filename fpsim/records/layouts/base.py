"""What every scale layout provides."""

from abc import ABC, abstractmethod
from math import prod
from typing import Any

import ml_dtypes
import numpy as np

from fpsim.records.recipes import Scheme


class ScaleLayout(ABC):
    """An order of the block scales in memory. `name` is what `--layout` takes, and `words` what messages call it."""

    name: str
    words: str
    filler = 0  # what the padding holds
    holds_exponents = False  # whether float32 scales, which must then be powers of two, are stored as E8M0 bytes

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
        """Row-major scales in this order, padded with `filler`."""

    @abstractmethod
    def load(self, stored: np.ndarray, scales_shape: tuple[int, ...]) -> np.ndarray:
        """The inverse of `store`."""

    def padding(self, scales_shape: tuple[int, ...]) -> np.ndarray:
        """Marks the places of the stored array that hold no scale."""
        return self.store(np.ones(scales_shape, np.uint8)) != 1

    def padding_read(self, scales_shape: tuple[int, ...]) -> np.ndarray:
        """Marks the padding that a matmul reads, and that must therefore hold `filler`."""
        return self.padding(scales_shape)

    def view(self, stored: Any, scales_shape: tuple[int, ...]) -> Any:
        """The stored array or tensor, with the shape, the strides and the dtype that kernels take it in."""
        return stored

    def in_memory(self, array: np.ndarray, scales_shape: tuple[int, ...]) -> np.ndarray:
        """What a kernel would read, given a `view` or the stored array itself."""
        return array

    def describes(self, array: np.ndarray, scales_shape: tuple[int, ...]) -> bool:
        """Whether an array could be in this layout, by its form alone. Bytes may come four to an int32."""
        size = prod(self.shape(scales_shape))
        return array.size == size or (array.dtype.kind in "iu" and array.nbytes == size)

    def write(self, scales: np.ndarray) -> np.ndarray:
        """`store`, in the layout's own dtype."""
        return self.store(_as_exponents(scales) if self.holds_exponents and scales.dtype == np.float32 else scales)

    def read(self, array: np.ndarray, scheme: Scheme, shape: tuple[int, ...]) -> np.ndarray:
        """The inverse of `write`, and of its `view`, for a tensor of `shape`."""
        scales_shape = scheme.scales_shape(shape)
        stored = self.in_memory(array, scales_shape)
        if not self.holds_exponents:
            return self.load(stored, scales_shape)
        exponents = self.load(np.ascontiguousarray(stored).view(np.uint8), scales_shape)
        return exponents if scheme.scale_format else from_exponents(exponents)


def from_exponents(codes: np.ndarray) -> np.ndarray:
    return codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


def _as_exponents(scales: np.ndarray) -> np.ndarray:
    """Keeping the exponent of any other scale would change its block by up to a half."""
    codes = (scales.view(np.uint32) >> 23).astype(np.uint8)
    if (inexact := (from_exponents(codes) != scales) & ~np.isnan(scales)).any():
        raise ValueError(f"UE8M0 holds powers of two, and a scale is {scales[inexact][0]}; use a *-ue8m0 dialect")
    return codes
