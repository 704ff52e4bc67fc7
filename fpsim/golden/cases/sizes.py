"""Inputs at the sizes of real models, where kernels tile, loop and dispatch."""

from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from fpsim.blocks import spread
from fpsim.codec import code_values, encode
from fpsim.golden.cases.dequantize import handmade
from fpsim.golden.cases.products import Pair, scaled
from fpsim.golden.problems import Problem
from fpsim.golden.values import bell, random_words, signs
from fpsim.matmul.rounding import to_output
from fpsim.quantizer import dequantize
from fpsim.records import Quantized, Recipe, Scheme

# A prime, so that the noise never lines up with a row or a tile.
NOISE_LENGTH = 65521
# A term is at most 2 * 2 under scales of at most 2 * 2, so this many of them are exact in 14 bits.
MOST_TERMS, TAIL_COLUMNS = 1000, 8

# More than a grid's second axis can count.
PAST_16_BITS = 65536
# For operations that know no blocks.
CAST_SHAPES = [(3, 14336 + 7), (1031, 1024), (PAST_16_BITS + 5, 17)]
# A decode, a batch and a prefill, each of which may decode its operands in its own way.
SINGLE_PRODUCT_SHAPES = [(13, 264, 4096), (261, 264, 256), (1031, 136, 256)]


def tensor_shapes(scheme: Scheme) -> list[tuple[int, int]]:
    """One or two axes are long at a time. The widths are those of real models, some with a block or a little more."""
    width = scheme.block[1] or 32
    decode = [(1, 7168), (3, 14336), (7, 2880), (16, 4096 + width), (33, 8192 + 3 * width), (5, 4096 + 39)]
    prefill = [
        (300, 2880 + 2 * width + 64),
        (133, 2048 + 45),
        (1024, 1024),
        (1031, 1024 + 3 * width),
        (2053, 1024 + 2 * width),
        (4096, 2 * width),
        (4099, 512 + width),
        (8197, 71),
    ]
    extreme = [(2, PAST_16_BITS + 5 * width), (PAST_16_BITS + 133, width)]
    # Under a launch for each 65,535 rows: one row too many, and a third launch. Wider blocks would take long.
    if scheme.block[1] is None:
        extreme += [(PAST_16_BITS, 8), (2 * PAST_16_BITS, 8)]
    elif width <= 32:
        extreme += [(2 * PAST_16_BITS, width)]
    return decode + prefill + extreme


def product_shapes(scheme: Scheme) -> list[tuple[int, int, int]]:
    """M, N and K. Each range of M that kernels dispatch on meets a wide N and a long K."""
    width = scheme.block[1] or 32
    decode = [(1, 136, 14336), (1, 7168, 2 * width), (5, 264, 4096 + width), (16, 520, 2880), (7, 40, 7168 + 39)]
    batch = [(33, 264, 2048 + 3 * width), (64, 136, 7168), (300, 520, 1024 + width), (200, 40, 4096 + 2 * width + 16)]
    batch += [(37, 40, 2048 + 21), (261, 40, 1024 + 45)]
    # 2309 by 2056 is more tiles of 256 by 128 than a GPU has multiprocessors, so a persistent kernel loops.
    prefill = [(1024, 1024, 256), (1031, 24, 2048 + width), (2309, 2056, 2 * width), (8197, 264, 2 * width + 7)]
    prefill += [(4096, 16, 512 + width)]
    extreme = [(PAST_16_BITS + 5, 8, width), (3, PAST_16_BITS + 8, width)]
    return decode + batch + prefill + extreme


def elements_in(shape: tuple[int, ...]) -> int:
    """Of a tensor; or for M, N and K, of the largest of the operands and the output."""
    return prod(sorted(shape)[-2:])


def repeated(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """With an odd period, so that no two tiles are alike."""
    return np.resize(values.ravel()[: (values.size - 1) | 1], shape)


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


def summable_side(recipe: Recipe, side: int, size: tuple[int, ...], label: str, octaves: int, stride: int) -> Quantized:
    """Ones and twos under scales from so many octaves. A row of a takes one column in `stride`, and the last ones."""
    k = size[-1]
    words = np.resize(random_words(f"{label}/{side}", (NOISE_LENGTH,), "uint8"), size)
    integers = (1 + (words & 1)).astype(np.int8) * signs(label, (k,)).astype(np.int8)
    integers *= signs(f"{label}/{side}/rows", (*size[:-1], 1)).astype(np.int8)
    if side == 0 and stride > 1:
        integers *= ((np.arange(k) - np.arange(size[0])[:, None]) % stride == 0) | (np.arange(k) >= k - TAIL_COLUMNS)
    chosen = random_words(f"{label}/{side}/octaves", recipe.scheme.scales_shape(size), "uint8") % octaves
    # Looking the codes up is far quicker than encoding each element.
    samples = [scaled(recipe, side, np.arange(-2, 3)[None], octave, primes=False) for octave in range(octaves)]
    scales = np.asarray(np.array([sample.scales.flat[0] for sample in samples])[chosen])
    g = samples[0].global_scale
    g = np.full(size[:-1], g) if recipe.scheme.global_per_row else g
    return Quantized(samples[0].codes[0].take(integers + 2), scales, g, recipe)


@lru_cache(maxsize=4)
def sized_product(pair: Pair, shape: tuple[int, int, int]) -> Problem:
    """Sums that are exact in 14 bits, under scales that differ with their place.

    Along a long K each row of a takes some of the columns, and always the last ones. The terms of an output have one
    sign, so none is zero and no term that is lost can cancel another.
    """
    k = shape[2]
    stride = -(-k // (MOST_TERMS - TAIL_COLUMNS)) | 1 if k > MOST_TERMS else 1
    a, b = (summable_side(pair[side], side, (shape[side], k), f"sizes/{shape}", 2, stride) for side in (0, 1))
    # float32 holds these sums exactly, in any order.
    product = dequantize(a) @ dequantize(b).T
    return Problem("x".join(map(str, shape)), "scale-index", "The sizes of real models.", a, b, recorded=product)


def with_options(sized: Problem, **options: Any) -> Problem:
    """For a `sized_product`. Adding in float64 is exact, and far quicker than the simulator on so many ties."""
    if options.keys() - {"bias", "out_dtype"}:
        return sized.but(**options)
    problem = sized.but(**options)
    total = sized.expected.astype(np.float64) + np.asarray(problem.options.get("bias", 0), np.float64)
    return replace(problem, recorded=to_output(total, problem.out_dtype))


def single_products(pair: Pair, shape: tuple[int, ...]) -> Problem:
    """One term an output, so that it can be any code times any code, under any moderate scales."""
    label, sides = f"singles/{shape}", []
    for side, recipe in enumerate(pair):
        scheme, size = recipe.scheme, (shape[side], shape[2])
        values = code_values(scheme.element)
        usable = np.flatnonzero(np.isfinite(values) & (values != 0)).astype(np.uint8)
        codes = usable[random_words(f"{label}/{side}", size) % usable.size]
        if side == 0:
            codes *= np.arange(size[1]) == random_words(f"{label}/places", (size[0], 1)) % size[1]
        words = random_words(f"{label}/{side}/scales", scheme.scales_shape(size))
        scales = np.asarray(np.ldexp(1 + (words >> 9) / 2.0**23, (words % 8).astype(int) - 6), np.float32)
        stored = scales if scheme.scale_format is None else encode(scales, scheme.scale_format)
        sides.append(Quantized(codes, stored, np.array(0.25, np.float32) if scheme.two_level else None, recipe))
    why = "Every code, at the sizes of real models."
    return Problem("x".join(map(str, shape)), "wrong-format", why, sides[0], sides[1], summable=False)
