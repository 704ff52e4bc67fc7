"""MXFP8 quantization in integer arithmetic, writing its scales in the 128x4 swizzle."""

import numpy as np

from fpsim import Packed

RECIPES = ["mxfp8-e4m3"]
LAYOUT = "swizzled"
NDIM = 2

BLOCK = 32
DECODE_ROWS = 32
DECODE_COLUMNS = 4096
TILE_COLUMNS = 512
TALL_ROWS = 4096
TALL_TILE_ROWS = 1024


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def masked_load(x: np.ndarray, top: int, left: int, height: int, width: int) -> np.ndarray:
    inside = x[top : top + height, left : left + width]
    tile = np.zeros((len(inside), cdiv(inside.shape[1], BLOCK) * BLOCK), np.float32)
    tile[:, : inside.shape[1]] = inside
    return tile


def to_e4m3(values: np.ndarray) -> np.ndarray:
    bits = values.view(np.uint32)
    magnitudes = bits & 0x7FFFFFFF
    normal = ((magnitudes + 0x7FFFF + ((magnitudes >> 20) & 1)) >> 20) - 960
    # Adding 2^14 leaves a last place of 2^-9, the subnormal step.
    subnormal = (magnitudes.view(np.float32) + 16384.0).view(np.uint32) - 0x46800000
    codes = np.where(magnitudes < 0x3C800000, subnormal, np.minimum(normal, 0x7E))
    return (codes | ((bits >> 24) & 0x80)).astype(np.uint8)


def quantize_tile(tile: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    amax = np.abs(tile).view(np.uint32).reshape(-1)
    for _ in range(5):
        amax = np.maximum(amax[0::2], amax[1::2])
    # The exponent rounds up when the significand is above 1.75, which is 448's.
    exponents = np.maximum((amax + 0x1FFFFF) >> 23, 8) - 8
    inverse = ((254 - exponents) << 23).view(np.float32)
    codes = to_e4m3(tile.reshape(-1, BLOCK) * inverse[:, None])
    nonfinite = amax >= 0x7F800000
    codes[nonfinite] = 0
    exponents[nonfinite] = 0xFF
    return codes.reshape(tile.shape), exponents.astype(np.uint8).reshape(len(tile), -1)


def decode_kernel(x: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    rows, columns = x.shape
    for left in range(0, columns, DECODE_COLUMNS):
        tile_codes, tile_scales = quantize_tile(masked_load(x, 0, left, rows, DECODE_COLUMNS))
        codes[:, left : left + DECODE_COLUMNS] = tile_codes[:, : columns - left]
        block = left // BLOCK + np.arange(tile_scales.shape[1])
        scales[np.arange(rows)[:, None] * 16 + (block >> 2) * 512 + (block & 3)] = tile_scales


def tiled_kernel(x: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    rows, columns = x.shape
    atoms_across = cdiv(columns, 4 * BLOCK)
    for top in range(0, rows, 128):
        for left in range(0, columns, TILE_COLUMNS):
            tile_codes, tile_scales = quantize_tile(masked_load(x, top, left, 128, TILE_COLUMNS))
            codes[top : top + 128, left : left + TILE_COLUMNS] = tile_codes[:, : columns - left]
            row = top + np.arange(len(tile_scales))[:, None]
            block = left // BLOCK + np.arange(tile_scales.shape[1])
            atom = row // 128 * atoms_across + block // 4
            scales[atom * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4] = tile_scales


def tall_kernel(x: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    """Stages scales in row-major order, so that whole 512-byte atoms are stored at once."""
    rows, columns = x.shape
    atoms_across = cdiv(columns, 4 * BLOCK)
    for program in range(cdiv(rows, TALL_TILE_ROWS)):
        top = program * TALL_TILE_ROWS
        height = min(TALL_TILE_ROWS, rows - top)
        staged = np.zeros((cdiv(height, 128) * 128, atoms_across * 4), np.uint8)
        for left in range(0, columns, TILE_COLUMNS):
            tile_codes, tile_scales = quantize_tile(masked_load(x, top, left, height, TILE_COLUMNS))
            codes[top : top + height, left : left + TILE_COLUMNS] = tile_codes[:, : columns - left]
            first = left // BLOCK
            staged[:height, first : first + tile_scales.shape[1]] = tile_scales
        atoms = staged.reshape(-1, 4, 32, atoms_across, 4).swapaxes(1, 3).reshape(-1)
        start = top // 128 * atoms_across * 512
        scales[start : start + atoms.size] = atoms


def quantize(x: np.ndarray, recipe: str) -> Packed:
    rows, columns = x.shape
    codes = np.zeros((rows, columns), np.uint8)
    scales = np.zeros(cdiv(rows, 128) * cdiv(columns, 4 * BLOCK) * 512, np.uint8)
    with np.errstate(all="ignore"):
        if rows >= TALL_ROWS:
            tall_kernel(x, codes, scales)
        elif rows > DECODE_ROWS:
            tiled_kernel(x, codes, scales)
        elif rows > 0:
            decode_kernel(x, codes, scales)
    return Packed(codes, scales, None, recipe, x.shape, swizzled=True)
