"""The values of codes and the places of bytes, from docs/recipes.md and ml_dtypes."""

import ml_dtypes
import numpy as np

E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan)


def blocks_in(length: int, block: int) -> int:
    return -(-length // block)


def e4m3_codes(values: np.ndarray) -> np.ndarray:
    return values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def spread(per_block: np.ndarray, block: int, length: int) -> np.ndarray:
    """Each block's value, at each of its elements."""
    return per_block.repeat(block, axis=-1)[..., :length]


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    data = codes[..., 0::2].copy()
    data[..., : codes.shape[-1] // 2] += 16 * codes[..., 1::2]
    return data


def unpack_nibbles(data: np.ndarray) -> np.ndarray:
    return np.stack([data % 16, data // 16], axis=-1).reshape(*data.shape[:-1], -1)


def swizzled_size(rows: int, columns: int) -> int:
    return blocks_in(rows, 128) * blocks_in(columns, 4) * 512


def swizzled_places(rows: int, columns: int) -> np.ndarray:
    r, c = np.ogrid[:rows, :columns]
    return (r // 128 * blocks_in(columns, 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4


def swizzle(scales: np.ndarray) -> np.ndarray:
    stored = np.zeros(swizzled_size(*scales.shape), np.uint8)
    stored[swizzled_places(*scales.shape)] = scales
    return stored
