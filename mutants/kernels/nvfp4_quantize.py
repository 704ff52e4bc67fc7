"""NVFP4 quantization in two launches: the tensor's amax, then tiles of packed codes and their scales."""

import numpy as np
from ml_dtypes import float8_e4m3fn

from fpsim import Packed

RECIPES = ["nvfp4"]
LAYOUT = "packed"
GLOBAL_SCALE = "multiply"
NDIM = 2
MULTIPLE_OF = 16

BLOCK = 16
AMAX_CHUNK = 32768
AMAX_PROGRAMS = 32
DECODE_ROWS = 8
TILE_ROWS = 128
TILE_COLUMNS = 1024
PERSISTENT_ROWS = 2048
PERSISTENT_TILE_ROWS = 512
SM_COUNT = 108


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def finite_amax(values: np.ndarray) -> np.float32:
    magnitudes = np.abs(values.astype(np.float32))
    return np.where(magnitudes < np.inf, magnitudes, 0).max(initial=0)


def tensor_amax(x: np.ndarray) -> np.float32:
    flat = x.reshape(-1)
    if flat.size <= 8 * AMAX_CHUNK:
        return finite_amax(flat)
    partial = np.zeros(AMAX_PROGRAMS, np.float32)
    for program in range(AMAX_PROGRAMS):
        for start in range(program * AMAX_CHUNK, flat.size, AMAX_PROGRAMS * AMAX_CHUNK):
            partial[program] = max(partial[program], finite_amax(flat[start : start + AMAX_CHUNK]))
    return partial.max()


def to_e2m1(values: np.ndarray) -> np.ndarray:
    magnitudes = np.abs(values)
    codes = (magnitudes > 0.25).astype(np.uint8)
    codes += magnitudes >= 0.75
    codes += magnitudes > 1.25
    codes += magnitudes >= 1.75
    codes += magnitudes > 2.5
    codes += magnitudes >= 3.5
    codes += magnitudes > 5.0
    return codes | (np.signbit(values).view(np.uint8) << 3)


def quantize_tile(tile: np.ndarray, global_scale: np.float32) -> tuple[np.ndarray, np.ndarray]:
    values = tile.astype(np.float32).reshape(-1)
    amax = np.abs(values)
    for _ in range(4):
        amax = np.maximum(amax[0::2], amax[1::2])
    ratio = np.clip(amax / 6.0 / global_scale, 0.015625, 448.0)
    scales = np.where(np.isfinite(amax), ratio, np.nan).astype(float8_e4m3fn)
    codes = to_e2m1(values.reshape(-1, BLOCK) / global_scale / scales.astype(np.float32)[:, None])
    data = codes[:, 0::2] | (codes[:, 1::2] << 4)
    return data.reshape(len(tile), -1), scales.view(np.uint8).reshape(len(tile), -1)


def decode_kernel(x: np.ndarray, data: np.ndarray, scales: np.ndarray, global_scale: np.float32) -> None:
    for row in range(len(x)):
        data[row : row + 1], scales[row : row + 1] = quantize_tile(x[row : row + 1], global_scale)


def tiled_kernel(x: np.ndarray, data: np.ndarray, scales: np.ndarray, global_scale: np.float32) -> None:
    rows, columns = x.shape
    for top in range(0, rows, TILE_ROWS):
        for tile_column in range(cdiv(columns, TILE_COLUMNS)):
            band = slice(top, top + TILE_ROWS)
            left = tile_column * TILE_COLUMNS
            right = min(left + TILE_COLUMNS, columns)
            tile_data, tile_scales = quantize_tile(x[band, left:right], global_scale)
            data[band, left // 2 : right // 2] = tile_data
            scales[band, left // BLOCK : right // BLOCK] = tile_scales


def persistent_kernel(x: np.ndarray, data: np.ndarray, scales: np.ndarray, global_scale: np.float32) -> None:
    rows, columns = x.shape
    across = cdiv(columns, TILE_COLUMNS)
    tiles = cdiv(rows, PERSISTENT_TILE_ROWS) * across
    for program in range(min(SM_COUNT, tiles)):
        for tile in range(program, tiles, SM_COUNT):
            top = tile // across * PERSISTENT_TILE_ROWS
            left = tile % across * TILE_COLUMNS
            band = slice(top, min(top + PERSISTENT_TILE_ROWS, rows))
            tile_data, tile_scales = quantize_tile(x[band, left : left + TILE_COLUMNS], global_scale)
            data[band, left >> 1 : (left + TILE_COLUMNS) >> 1] = tile_data
            scales[band, left >> 4 : (left + TILE_COLUMNS) >> 4] = tile_scales


def quantize(x: np.ndarray, recipe: str, *, global_scale: float | None = None) -> Packed:
    rows, columns = x.shape
    data = np.zeros((rows, columns // 2), np.uint8)
    scales = np.zeros((rows, columns // BLOCK), np.uint8)
    with np.errstate(all="ignore"):
        if global_scale is None:
            amax = tensor_amax(x)
            multiplier = np.maximum(amax / 2688.0, np.finfo(np.float32).tiny) if amax > 0 else np.float32(1.0)
        else:
            multiplier = np.float32(global_scale)
        if rows <= DECODE_ROWS:
            decode_kernel(x, data, scales, multiplier)
        elif rows < PERSISTENT_ROWS:
            tiled_kernel(x, data, scales, multiplier)
        else:
            persistent_kernel(x, data, scales, multiplier)
    return Packed(data, scales, np.asarray(multiplier), recipe, x.shape)
