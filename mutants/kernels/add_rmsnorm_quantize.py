"""Residual add, RMSNorm and FP8 quantization in groups of 128: rows held whole if they fit, and else read twice."""

from typing import Any

import numpy as np
from ml_dtypes import float8_e4m3fn

from fpsim import Quantized

PRODUCERS = ["add-rmsnorm"]
RECIPES = ["fp8-e4m3fn-1x128"]
NDIM = 2
MULTIPLE_OF = 128

FP8_MAX = 448.0
GROUP = 128
AMAX_FLOOR = 1e-10
TILE_ELEMENTS = 65536
ONE_PASS_COLUMNS = 8192
CHUNK = 2048
MAX_GRID_ROWS = 65535


def quantize_groups(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    groups = y.reshape(len(y), y.shape[1] // GROUP, GROUP)
    scales = np.maximum(np.abs(groups).max(axis=2), AMAX_FLOOR) / FP8_MAX
    scaled = np.clip(groups * (1.0 / scales)[:, :, None], -FP8_MAX, FP8_MAX)
    return scaled.astype(float8_e4m3fn).view(np.uint8).reshape(y.shape), scales


def one_pass_kernel(h: np.ndarray, weight: np.ndarray, eps: float, codes: np.ndarray, scales: np.ndarray) -> None:
    rows, columns = h.shape
    width = 1 << (columns - 1).bit_length()
    height = max(TILE_ELEMENTS // width, 1)
    for program in range((rows + height - 1) // height):
        band = slice(program * height, (program + 1) * height)
        lanes = np.zeros((len(h[band]), width), np.float32)
        lanes[:, :columns] = h[band]
        variance = (lanes * lanes).sum(axis=1, keepdims=True) / columns
        normed = (lanes[:, :columns] / np.sqrt(variance + eps)).astype(h.dtype)
        codes[band], scales[band] = quantize_groups(normed.astype(np.float32) * weight)


def two_pass_kernel(h: np.ndarray, weight: np.ndarray, eps: float, codes: np.ndarray, scales: np.ndarray) -> None:
    rows, columns = h.shape
    squares = np.zeros(rows, np.float32)
    for left in range(0, columns, CHUNK):
        squares += (h[:, left : left + CHUNK].astype(np.float32) ** 2).sum(axis=1)
    inverse_rms = (squares / columns + eps) ** -0.5
    for left in range(0, columns, CHUNK):
        right = min(left + CHUNK, columns)
        normed = (h[:, left:right].astype(np.float32) * inverse_rms[:, None]).astype(h.dtype)
        y = normed.astype(np.float32) * weight[left:right]
        codes[:, left:right], scales[:, left // GROUP : right // GROUP] = quantize_groups(y)


def fused_quantize(
    x: np.ndarray, recipe: str, producer: str, *, weight: np.ndarray, eps: float, residual: np.ndarray
) -> Any:
    rows, columns = x.shape
    h = (x.astype(np.float32) + residual.astype(np.float32)).astype(x.dtype)
    codes = np.zeros((rows, columns), np.uint8)
    scales = np.zeros((rows, columns // GROUP), np.float32)
    kernel = one_pass_kernel if columns <= ONE_PASS_COLUMNS else two_pass_kernel
    with np.errstate(all="ignore"):
        for top in range(0, rows, MAX_GRID_ROWS):
            band = slice(top, top + MAX_GRID_ROWS)
            kernel(h[band], weight.astype(np.float32), eps, codes[band], scales[band])
    return Quantized(codes, scales, None, recipe), h
