"""MXFP4 dequantization: a flat grid-stride loop where rows are whole blocks, and masked tiles where they are not."""

import math

import numpy as np
from ml_dtypes import bfloat16

from fpsim import Packed

RECIPES = ["mxfp4"]
LAYOUT = "packed"

BLOCK = 32
BLOCKS_PER_PROGRAM = 512
MAX_PROGRAMS = 64
TILE_ROWS = 1024
TILE_COLUMNS = 2048


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def from_e2m1(codes: np.ndarray) -> np.ndarray:
    exponent = (codes >> 1) & 3
    mantissa = codes & 1
    magnitude = np.where(exponent == 0, mantissa * 0x3F000000, ((exponent + 126) << 23) | (mantissa << 22))
    return (magnitude | ((codes & 8) << 28)).view(np.float32)


def from_e8m0(scales: np.ndarray) -> np.ndarray:
    bits = scales.astype(np.uint32) << 23
    bits[scales == 0] = 0x00400000
    bits[scales == 0xFF] = 0x7FC00000
    return bits.view(np.float32)


def pair_table() -> np.ndarray:
    every_byte = np.arange(256, dtype=np.uint32)
    return np.stack([from_e2m1(every_byte & 0xF), from_e2m1(every_byte >> 4)], axis=1)


def narrow(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        # Two significant bits need no rounding.
        return (values.view(np.uint32) >> 16).astype(np.uint16).view(bfloat16)
    return values.astype(dtype)


def flat_kernel(data: np.ndarray, scales: np.ndarray, out: np.ndarray) -> None:
    pairs = pair_table()
    blocks = scales.size
    programs = min(cdiv(blocks, BLOCKS_PER_PROGRAM), MAX_PROGRAMS)
    for program in range(programs):
        for first in range(program * BLOCKS_PER_PROGRAM, blocks, programs * BLOCKS_PER_PROGRAM):
            last = min(first + BLOCKS_PER_PROGRAM, blocks)
            elements = pairs.take(data[first * 16 : last * 16], axis=0).reshape(-1, BLOCK)
            values = elements * from_e8m0(scales[first:last])[:, None]
            out[first * BLOCK : last * BLOCK] = narrow(values.reshape(-1), out.dtype.name)


def masked_kernel(data: np.ndarray, scales: np.ndarray, out: np.ndarray) -> None:
    pairs = pair_table()
    rows, columns = out.shape
    across = cdiv(columns, TILE_COLUMNS)
    for program in range(cdiv(rows, TILE_ROWS) * across):
        top = program // across * TILE_ROWS
        left = program % across * TILE_COLUMNS
        band = slice(top, top + TILE_ROWS)
        width = min(TILE_COLUMNS, columns - left)
        tile = data[band, left // 2 : (left + width + 1) // 2]
        elements = pairs.take(tile, axis=0).reshape(len(tile), -1)[:, :width]
        factors = from_e8m0(scales[band, left // BLOCK : cdiv(left + width, BLOCK)]).repeat(BLOCK, axis=1)
        out[band, left : left + width] = narrow(elements * factors[:, :width], out.dtype.name)


def dequantize(q: Packed, dtype: str = "float32") -> np.ndarray:
    *leading, columns = q.shape
    rows = math.prod(leading)
    out = np.zeros((rows, columns), dtype)
    with np.errstate(all="ignore"):
        if columns % BLOCK == 0:
            flat_kernel(q.data.reshape(-1), q.scales.reshape(-1), out.reshape(-1))
        else:
            masked_kernel(q.data.reshape(rows, cdiv(columns, 2)), q.scales.reshape(rows, cdiv(columns, BLOCK)), out)
    return out.reshape(q.shape)
