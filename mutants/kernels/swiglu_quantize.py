"""Clamped SiLU-mul and MXFP8 quantization: a program a row for a decode, and tiles for a prefill."""

import numpy as np
from ml_dtypes import float8_e4m3fn

from fpsim import Quantized

PRODUCERS = ["silu-mul+limit=10"]
RECIPES = ["mxfp8-e4m3"]
NDIM = 2
MULTIPLE_OF = 32

FP8_MAX = 448.0
LIMIT = 10.0
BLOCK = 32
LOG2_E = 1.4426950408889634
DECODE_ROWS = 8
TILE_ROWS = 256
TILE_COLUMNS = 1024


def quantize_blocks(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The scale is amax / 448, rounded up to a power of two by a carry out of its mantissa."""
    blocks = y.reshape(len(y), -1, BLOCK)
    bits = (np.abs(blocks).max(axis=2) / FP8_MAX).view(np.uint32)
    exponents = np.minimum((bits + 0x7FFFFF) >> 23, 253)
    inverses = ((254 - exponents) << 23).view(np.float32)
    scaled = np.clip(blocks * inverses[:, :, None], -FP8_MAX, FP8_MAX)
    return scaled.astype(float8_e4m3fn).view(np.uint8).reshape(y.shape), exponents


def decode_kernel(x: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    columns = codes.shape[1]
    for row in range(len(x)):
        gate = np.minimum(x[row : row + 1, :columns].astype(np.float32), LIMIT)
        up = np.clip(x[row : row + 1, columns:].astype(np.float32), -LIMIT, LIMIT)
        codes[row], scales[row] = quantize_blocks(gate / (1.0 + np.exp(-gate)) * up)


def prefill_kernel(x: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    rows, columns = codes.shape
    across = (columns + TILE_COLUMNS - 1) // TILE_COLUMNS
    for program in range((rows + TILE_ROWS - 1) // TILE_ROWS * across):
        top, left = program // across * TILE_ROWS, program % across * TILE_COLUMNS
        band, right = slice(top, top + TILE_ROWS), min(left + TILE_COLUMNS, columns)
        gate = x[band, left:right].astype(np.float32)
        up = x[band, columns + left : columns + right].astype(np.float32)
        gate = np.where(gate > LIMIT, LIMIT, gate)
        up = np.maximum(np.minimum(up, LIMIT), -LIMIT)
        activation = (gate / (1.0 + np.exp2(gate * -LOG2_E))).astype(x.dtype)
        y = activation.astype(np.float32) * up
        codes[band, left:right], scales[band, left // BLOCK : right // BLOCK] = quantize_blocks(y)


def fused_quantize(x: np.ndarray, recipe: str, producer: str) -> Quantized:
    rows, columns = x.shape[0], x.shape[1] // 2
    codes = np.zeros((rows, columns), np.uint8)
    scales = np.zeros((rows, columns // BLOCK), np.uint8)
    with np.errstate(all="ignore"):
        (decode_kernel if rows <= DECODE_ROWS else prefill_kernel)(x, codes, scales)
    return Quantized(codes, scales, None, recipe)
