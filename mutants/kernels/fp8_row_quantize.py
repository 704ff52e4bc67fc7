"""Per-token FP8 quantization: one pass for rows that fit in registers, a split reduction for longer ones."""

import math

import numpy as np
from ml_dtypes import float8_e4m3fn

from fpsim import Quantized

RECIPES = ["fp8-e4m3fn-row"]

FP8_MAX = 448.0
VECTOR = 8
TILE_ELEMENTS = 131072
ONE_PASS_COLUMNS = 8192
SPLIT_COLUMNS = 2048
MAX_GRID_ROWS = 65535


def row_amax(tile: np.ndarray) -> np.ndarray:
    """Whole vectors first, and then the scalar tail."""
    magnitudes = np.abs(tile)
    body = tile.shape[1] // VECTOR * VECTOR
    amax = magnitudes[:, :body].max(axis=1, initial=0.0)
    for column in range(body, tile.shape[1]):
        amax = np.maximum(amax, magnitudes[:, column])
    return amax


def scale_of(amax: np.ndarray) -> np.ndarray:
    scale = np.maximum(amax / FP8_MAX, np.finfo(np.float32).tiny)
    return np.where(amax == 0.0, np.float32(1.0), scale)


def cast(tile: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return np.clip(tile / scale[:, None], -FP8_MAX, FP8_MAX).astype(float8_e4m3fn).view(np.uint8)


def one_pass_kernel(x: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    rows, columns = x.shape
    width = 1 << (columns - 1).bit_length()
    height = max(TILE_ELEMENTS // width, 1)
    for program in range((rows + height - 1) // height):
        band = slice(program * height, (program + 1) * height)
        tile = x[band, :width].astype(np.float32)
        scales[band] = scale_of(row_amax(tile))
        codes[band, :width] = cast(tile, scales[band])


def split_kernel(x: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    rows, columns = x.shape
    splits = (columns + SPLIT_COLUMNS - 1) // SPLIT_COLUMNS
    partial = np.zeros((rows, splits), np.float32)
    for split in range(splits):
        left = split * SPLIT_COLUMNS
        partial[:, split] = row_amax(x[:, left : left + SPLIT_COLUMNS].astype(np.float32))
    scales[:] = scale_of(partial.max(axis=1))
    for split in range(columns // SPLIT_COLUMNS):
        span = slice(split * SPLIT_COLUMNS, (split + 1) * SPLIT_COLUMNS)
        codes[:, span] = cast(x[:, span].astype(np.float32), scales)
    tail = columns % SPLIT_COLUMNS
    if tail != 0:
        codes[:, columns - tail :] = cast(x[:, columns - tail :].astype(np.float32), scales)


def quantize(x: np.ndarray, recipe: str) -> Quantized:
    *leading, columns = x.shape
    rows = math.prod(leading)
    tokens = x.reshape(rows, columns)
    codes = np.zeros((rows, columns), np.uint8)
    scales = np.zeros(rows, np.float32)
    kernel = one_pass_kernel if columns <= ONE_PASS_COLUMNS else split_kernel
    with np.errstate(all="ignore"):
        if rows <= MAX_GRID_ROWS:
            kernel(tokens, codes, scales)
        else:
            launches = (rows + MAX_GRID_ROWS - 1) // MAX_GRID_ROWS
            share = (rows + launches - 1) // launches
            for launch in range(launches):
                band = slice(launch * share, min(launch * share + share, rows))
                kernel(tokens[band], codes[band], scales[band])
    return Quantized(codes.reshape(x.shape), scales.reshape(*leading, 1), None, recipe)
