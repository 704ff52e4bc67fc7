"""An NVFP4 product on packed codes and swizzled scales, with alpha, the bias and the output cast in its epilogue."""

import numpy as np
from ml_dtypes import bfloat16

from fpsim import Packed

RECIPES = ["nvfp4"]
LAYOUT = "swizzled"
GLOBAL_SCALE = "multiply"
ACCUMULATOR_BITS = 24

BLOCK = 16
TILE_ROWS = 256
TILE_COLUMNS = 256
TILE_DEPTH = 512
SPLIT_K_ROWS = 64
SPLIT_K_FROM = 2048
MAX_SPLITS = 4
STREAM_ROWS = 8192
STREAM_TILE_ROWS = 2048


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def from_e2m1(codes: np.ndarray) -> np.ndarray:
    # In a float16's place the fields give the value over 2^14, subnormals included.
    halves = ((codes & 7) << 9) | ((codes & 8) << 12)
    return halves.view(np.float16).astype(np.float32) * 16384.0


def from_e4m3(codes: np.ndarray) -> np.ndarray:
    halves = ((codes & 0x7F) << 7) | ((codes & 0x80) << 8)
    values = halves.view(np.float16).astype(np.float32) * 256.0
    return np.where((codes & 0x7F) == 0x7F, np.float32(np.nan), values)


BYTES = np.arange(256, dtype=np.uint16)
PAIRS = np.stack([from_e2m1(BYTES & 15), from_e2m1(BYTES >> 4)], axis=1)
SCALES = from_e4m3(BYTES)


def load_tile(operand: Packed, top: int, height: int, start: int, stop: int) -> np.ndarray:
    data = operand.data[top : top + height, start // 2 : (stop + 1) // 2]
    elements = PAIRS.take(data, axis=0).reshape(len(data), -1)
    row = top + np.arange(len(data))[:, None]
    block = np.arange(start // BLOCK, cdiv(stop, BLOCK))
    row_offset = (row >> 7) * cdiv(operand.shape[1], 64) * 512 + (row & 31) * 16 + ((row >> 5) & 3) * 4
    scales = SCALES.take(operand.scales[row_offset + (block >> 2) * 512 + (block & 3)])
    return elements[:, : stop - start] * scales.repeat(BLOCK, axis=1)[:, : stop - start]


def accumulate(total: np.ndarray, a: Packed, b: Packed, top: int, left: int, start: int, stop: int) -> None:
    height, width = total.shape
    for depth in range(start, stop, TILE_DEPTH):
        end = min(depth + TILE_DEPTH, stop)
        total += load_tile(a, top, height, depth, end) @ load_tile(b, left, width, depth, end).T


def tiled_kernel(a: Packed, b: Packed, sums: np.ndarray) -> None:
    m, n = sums.shape
    across = cdiv(n, TILE_COLUMNS)
    for program in range(cdiv(m, TILE_ROWS) * across):
        top, left = program // across * TILE_ROWS, program % across * TILE_COLUMNS
        accumulate(sums[top : top + TILE_ROWS, left : left + TILE_COLUMNS], a, b, top, left, 0, a.shape[1])


def split_k_kernel(a: Packed, b: Packed, sums: np.ndarray) -> None:
    m, k = a.shape
    splits = min(k // 1024, MAX_SPLITS)
    share = cdiv(cdiv(k, splits), 64) * 64
    workspace = np.zeros((splits, m, sums.shape[1]), np.float32)
    for split in range(splits):
        start = split * share
        for left in range(0, sums.shape[1], TILE_COLUMNS):
            accumulate(workspace[split, :, left : left + TILE_COLUMNS], a, b, 0, left, start, min(start + share, k))
    for split in range(splits):
        sums += workspace[split]


def streaming_kernel(a: Packed, b: Packed, sums: np.ndarray) -> None:
    """Decodes a panel of weights once, and streams the tokens past it."""
    m, k = a.shape
    for left in range(0, sums.shape[1], TILE_COLUMNS):
        weights = load_tile(b, left, TILE_COLUMNS, 0, k)
        for step in range(cdiv(m, STREAM_TILE_ROWS)):
            top = step * STREAM_TILE_ROWS
            tokens = load_tile(a, top, STREAM_TILE_ROWS, 0, k)
            sums[top : top + STREAM_TILE_ROWS, left : left + TILE_COLUMNS] = tokens @ weights.T


def to_bfloat16(values: np.ndarray) -> np.ndarray:
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16).view(bfloat16)


def scaled_mm(a: Packed, b: Packed, *, bias: np.ndarray | None = None, out_dtype: str = "float32") -> np.ndarray:
    if out_dtype not in ("float32", "float16", "bfloat16"):
        raise NotImplementedError(f"{out_dtype} output")
    m, k = a.shape
    sums = np.zeros((m, b.shape[0]), np.float32)
    with np.errstate(all="ignore"):
        if m <= SPLIT_K_ROWS and k >= SPLIT_K_FROM:
            split_k_kernel(a, b, sums)
        elif m >= STREAM_ROWS:
            streaming_kernel(a, b, sums)
        else:
            tiled_kernel(a, b, sums)
        out = sums * (np.float32(a.global_scale) * np.float32(b.global_scale))
        if bias is not None:
            out = out + bias.astype(np.float32)
        return to_bfloat16(out) if out_dtype == "bfloat16" else out.astype(out_dtype)
