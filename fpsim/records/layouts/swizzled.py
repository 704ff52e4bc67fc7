"""The 128x4 tiles that Blackwell's block-scaled matmuls read."""

from typing import Any

import numpy as np

from fpsim.records.arguments import to_numpy
from fpsim.records.layouts.base import ScaleLayout
from fpsim.records.recipes import Scheme


def _tiling(shape: tuple[int, ...]) -> tuple[tuple[int, ...], int, int]:
    if not shape:
        raise ValueError("the swizzle needs scales with at least one axis")
    *leading, rows, columns = shape if len(shape) > 1 else (1, *shape)
    return tuple(leading), -(-rows // 128), -(-columns // 4)


def swizzled_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Each matrix in the last two axes becomes one flat run of 512-byte tiles."""
    leading, down, across = _tiling(shape)
    return (*leading, down * across * 512)


def swizzle(scales: Any) -> np.ndarray:
    """The 128x4 tiled order that Blackwell's block-scaled matmuls read, padded with zeros."""
    scales = to_numpy(scales)
    leading, down, across = _tiling(scales.shape)
    matrices = np.atleast_2d(scales)
    padded = np.zeros((*leading, down * 128, across * 4), scales.dtype)
    padded[..., : matrices.shape[-2], : matrices.shape[-1]] = matrices
    return padded.reshape(*leading, down, 4, 32, across, 4).swapaxes(-4, -2).reshape(swizzled_shape(scales.shape))


def unswizzle(swizzled: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The inverse of `swizzle`, for scales of `shape`. Any view of the right number of bytes will do."""
    swizzled, shape = to_numpy(swizzled), tuple(shape)
    leading, down, across = _tiling(shape)
    if swizzled.size != (needed := np.prod(swizzled_shape(shape))):
        raise ValueError(f"scales of shape {shape} swizzle to {needed} values, got {swizzled.size}")
    tiles = swizzled.reshape(*leading, down, across, 32, 4, 4).swapaxes(-4, -2)
    padded = tiles.reshape(*leading, down * 128, across * 4)
    return padded[..., : shape[-2] if len(shape) > 1 else 1, : shape[-1]].reshape(shape).copy()


class Swizzled(ScaleLayout):
    name = "swizzled"
    words = "swizzled 128x4"

    def holds(self, scheme: Scheme) -> bool:
        return scheme.scale_format is not None

    def shape(self, scales_shape: tuple[int, ...]) -> tuple[int, ...]:
        return swizzled_shape(scales_shape)

    def store(self, scales: np.ndarray) -> np.ndarray:
        return swizzle(scales)

    def load(self, stored: np.ndarray, scales_shape: tuple[int, ...]) -> np.ndarray:
        return unswizzle(stored, scales_shape)


LAYOUT = Swizzled()
