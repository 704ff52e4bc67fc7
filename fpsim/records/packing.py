"""Where bytes go: nibble pairs and the 128x4 scale swizzle, each with its inverse."""

from typing import Any

import numpy as np

from fpsim.records.arguments import as_codes, to_numpy
from fpsim.records.formats import E2M1


def pack_nibbles(codes: Any) -> np.ndarray:
    """Two 4-bit codes a byte along the last axis, the even one low. An odd row is padded with a zero."""
    codes = as_codes(codes, E2M1)
    if codes.ndim == 0:
        raise ValueError("packing needs codes with at least one axis")
    data = codes[..., 0::2].copy()
    data[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return data


def unpack_nibbles(data: Any, length: int | None = None) -> np.ndarray:
    """The inverse of `pack_nibbles`, for rows of `length` codes (by default two per byte)."""
    data = to_numpy(data)
    if data.dtype != np.uint8 or data.ndim == 0:
        raise TypeError(f"packed data must be a uint8 array, got {data.dtype} of shape {data.shape}")
    length = 2 * data.shape[-1] if length is None else length
    if length < 0 or (length + 1) // 2 != data.shape[-1]:
        raise ValueError(f"rows of {data.shape[-1]} bytes do not hold {length} codes")
    codes = np.empty((*data.shape[:-1], length), np.uint8)
    codes[..., 0::2] = data & 0xF
    codes[..., 1::2] = data[..., : length // 2] >> 4
    return codes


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
