"""1x128 activations by 128x128 weights in FP8, promoting to float32 after every 128 products."""

import numpy as np
from ml_dtypes import float8_e4m3fn

from fpsim import Quantized

RECIPES = ["fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128"]
ACCUMULATOR_BITS = 24

BLOCK = 128
DECODE_ROWS = 16
SPLIT_K_FROM = 4096
SPLIT_K = 8
TILE_ROWS = 128
LARGE_ROWS = 1024
LARGE_TILE_ROWS = 256
GROUP_ROWS = 8
SM_COUNT = 132
E4M3 = np.arange(256, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def mainloop(a: Quantized, b: Quantized, band: slice, tile_column: int, steps: range) -> np.ndarray:
    a_codes = a.codes[band]
    b_codes = b.codes[tile_column * BLOCK : (tile_column + 1) * BLOCK]
    total = np.zeros((len(a_codes), len(b_codes)), np.float32)
    for step in steps:
        depth = slice(step * BLOCK, step * BLOCK + BLOCK)
        partial = E4M3.take(a_codes[:, depth]) @ E4M3.take(b_codes[:, depth]).T
        total += partial * (a.scales[band, step, None] * b.scales[tile_column, step])
    return total


def decode_kernel(a: Quantized, b: Quantized, out: np.ndarray) -> None:
    """Few rows leave most of the machine idle, so a long K is split among programs."""
    m, k = a.shape
    steps = cdiv(k, BLOCK)
    splits = SPLIT_K if k >= SPLIT_K_FROM else 1
    share = cdiv(steps, splits)
    workspace = np.zeros((splits, *out.shape), np.float32)
    for program in range(cdiv(len(b.codes), BLOCK) * splits):
        tile_column, split = program // splits, program % splits
        left = tile_column * BLOCK
        own_steps = range(split * share, min((split + 1) * share, steps))
        workspace[split, :, left : left + BLOCK] = mainloop(a, b, slice(0, m), tile_column, own_steps)
    out[:] = workspace.sum(axis=0)


def tiled_kernel(a: Quantized, b: Quantized, out: np.ndarray) -> None:
    m, k = a.shape
    for top in range(0, m, TILE_ROWS):
        for left in range(0, len(b.codes), BLOCK):
            band = slice(top, top + TILE_ROWS)
            out[band, left : left + BLOCK] = mainloop(a, b, band, left // BLOCK, range(cdiv(k, BLOCK)))


def persistent_kernel(a: Quantized, b: Quantized, out: np.ndarray) -> None:
    """Visits tiles in groups of rows, the order that keeps the weights in cache."""
    m, k = a.shape
    down, across = cdiv(m, LARGE_TILE_ROWS), cdiv(len(b.codes), BLOCK)
    group_tiles = GROUP_ROWS * across
    for program in range(SM_COUNT):
        for tile in range(program, down * across, SM_COUNT):
            first_row = tile // group_tiles * GROUP_ROWS
            group_height = min(down - first_row, GROUP_ROWS)
            tile_row = first_row + tile % group_tiles % group_height
            tile_column = tile % group_tiles // group_height
            band = slice(tile_row * LARGE_TILE_ROWS, (tile_row + 1) * LARGE_TILE_ROWS)
            left = tile_column * BLOCK
            out[band, left : left + BLOCK] = mainloop(a, b, band, tile_column, range(cdiv(k, BLOCK)))


def scaled_mm(a: Quantized, b: Quantized, *, out_dtype: str = "float32") -> np.ndarray:
    if [a.recipe.scheme.name, b.recipe.scheme.name] != RECIPES:
        raise NotImplementedError("operands other than 1x128 by 128x128")
    if out_dtype not in ("float32", "bfloat16"):
        raise NotImplementedError(f"{out_dtype} output")
    m = len(a.codes)
    out = np.zeros((m, len(b.codes)), np.float32)
    with np.errstate(all="ignore"):
        if m <= DECODE_ROWS:
            decode_kernel(a, b, out)
        elif m < LARGE_ROWS:
            tiled_kernel(a, b, out)
        else:
            persistent_kernel(a, b, out)
        return out.astype(out_dtype)
