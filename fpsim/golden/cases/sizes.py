"""Inputs at the sizes of real models, where kernels tile, loop and dispatch."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from fpsim.blocks import spread
from fpsim.golden.cases.dequantize import handmade
from fpsim.golden.cases.products import Pair, scaled
from fpsim.golden.problems import Problem
from fpsim.golden.values import bell, random_words, signs
from fpsim.records import Quantized, Recipe, Scheme

# A prime, so that the noise never lines up with a row or a tile.
NOISE_LENGTH = 65521
# A term is at most 2 * 2 under scales of at most 2 * 2, so this many of them are exact in 14 bits.
MOST_TERMS, TAIL_COLUMNS = 1000, 8


@lru_cache(maxsize=1)
def _noise() -> np.ndarray:
    data = bell("sizes", (NOISE_LENGTH,))
    return (data + np.copysign(2.0**-6, data)).astype(np.float32)


@lru_cache(maxsize=16)
def sized_input(scheme: Scheme, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Blocks differ in size, each row has an outlier somewhere, and the tensor's maximum lies in the far corner."""
    (rows, columns), label = shape, f"sizes/{shape}"
    grid = scheme.scales_shape(shape)
    words = random_words(label, grid, "uint8")
    gains = np.asarray(np.ldexp(1 + (words >> 4) / np.float32(16), words % 6), np.float32)
    x = np.resize(_noise(), shape) * spread(gains, scheme, shape)
    # The last rows have theirs in the first, the middle and the last column.
    places = random_words(label + "/places", (rows,)) % columns
    places[-3:] = [0, columns // 2, columns - 1][-rows:]
    outliers = np.arange(rows), places
    x[outliers] = np.copysign(spread(gains, scheme, shape)[outliers] * (7 + np.abs(x[outliers]) % 1), x[outliers])
    x[-1, -1] = -2.3 * np.abs(x).max()
    return x.astype(dtype)


def sized_codes(recipe: Recipe, shape: tuple[int, ...]) -> Quantized:
    return replace(_handmade(recipe.scheme, shape), recipe=recipe)


@lru_cache(maxsize=16)
def _handmade(scheme: Scheme, shape: tuple[int, ...]) -> Quantized:
    return handmade(f"sizes/{shape}", scheme, shape)


@lru_cache(maxsize=4)
def sized_product(pair: Pair, shape: tuple[int, int, int]) -> Problem:
    """Sums that are exact in 14 bits, under scales that differ with their place.

    Along a long K each row of a takes some of the columns, and always the last ones. The terms of an output have one
    sign, so none is zero and no term that is lost can cancel another.
    """
    label, k = f"sizes/{shape}", shape[2]
    columns, sides = signs(label, (k,)).astype(np.int8), []
    for side, recipe in enumerate(pair):
        size = (shape[side], k)
        words = np.resize(random_words(f"{label}/{side}", (NOISE_LENGTH,), "uint8"), size)
        integers = (
            (1 + (words & 1)).astype(np.int8) * columns * signs(f"{label}/{side}/rows", (size[0], 1)).astype(np.int8)
        )
        if side == 0 and k > MOST_TERMS:
            stride = -(-k // (MOST_TERMS - TAIL_COLUMNS)) | 1
            integers *= ((np.arange(k) - np.arange(size[0])[:, None]) % stride == 0) | (
                np.arange(k) >= k - TAIL_COLUMNS
            )
        octaves = random_words(f"{label}/{side}/octaves", recipe.scheme.scales_shape(size), "uint8") % 2
        sides.append(scaled(recipe, side, integers, octaves.astype(int), primes=False))
    return Problem("x".join(map(str, shape)), "scale-index", "The sizes of real models.", sides[0], sides[1])
