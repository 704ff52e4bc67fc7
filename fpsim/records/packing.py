"""Where bytes go: nibble pairs, with their inverse, and the functions of the 128x4 scale swizzle."""

from typing import Any

import numpy as np

from fpsim.records.arguments import as_codes, to_numpy
from fpsim.records.formats import E2M1
from fpsim.records.layouts.swizzled import swizzle, swizzled_shape, unswizzle

__all__ = ["pack_nibbles", "swizzle", "swizzled_shape", "unpack_nibbles", "unswizzle"]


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
