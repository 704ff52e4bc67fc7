"""Directed operands for scaled_mm. No expected output is zero."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from fpsim.codec import code_values
from fpsim.golden.problems import LEAST_BITS, Problem, operand
from fpsim.golden.tensors import block_width, varied
from fpsim.golden.values import random_words, signs
from fpsim.matmul.rounding import lead
from fpsim.quantizer import quantize
from fpsim.records import Quantized, Recipe, get_format
from fpsim.records.arguments import WIDE_DTYPES

Pair = tuple[Recipe, Recipe]
Shape = tuple[int, int, int]

# Each scale has an odd prime factor of its own, for a and for b, so that a ratio names the one that was misused.
# Those along K count against the accumulator's 14 bits, and all five together against float32's 24.
BLOCK_PRIMES, OUTER_PRIMES, OUT_PRIME = (3, 5), (7, 11), 13
# Just under halfway between two bfloat16 values.
AWKWARD_SCALE = 0.0039214
# Rows and columns of a Latin square of octaves, which differs from its transpose.
_LATIN = (((0, 1, 2, 3), (0, 2, 3, 1)), ((0, 2, 3, 1), (1, 2, 0, 3)))


def stored_operands(a: Quantized, b: Quantized) -> dict[str, Any]:
    """As a vector file names their parts."""
    inputs: dict[str, Any] = {}
    for side, q in (("a", a), ("b", b)):
        inputs |= {f"{side}_recipe": q.recipe.name, f"{side}_codes": q.codes, f"{side}_scales": q.scales}
        inputs |= {} if q.global_scale is None else {f"{side}_global_scale": q.global_scale}
    return inputs


def widest_block(pair: Pair) -> int:
    """Along K; 0 if no scale varies along it."""
    return max(recipe.scheme.block[1] or 0 for recipe in pair)


def scaled(recipe: Recipe, side: int, integers: np.ndarray, octaves: Any = 0, *, primes: bool = True) -> Quantized:
    """Small integers under scales that are never 1. Sums overflow float16 until the outer scales bring them back."""
    scheme = recipe.scheme
    block, outer = (BLOCK_PRIMES[side], OUTER_PRIMES[side]) if primes else ((2, 4)[side], (2, 8)[side])
    if scheme.family == "mx":
        return operand(recipe, integers, np.ldexp((2, 2.0**-7)[side], octaves))
    if scheme.family == "nvfp4":
        g = outer * 16 if recipe.global_divides else outer / 512
        return operand(recipe, integers, np.ldexp(block * (8 if scheme.two_level else 1 / 16), octaves), g)
    return operand(recipe, 32.0 * integers, np.ldexp((block if scheme.block[1] else outer) / 512, octaves))


def coded(pair: Pair, name: str, catches: str, why: str, shape: Shape, *, sparse: bool = True) -> Problem:
    """Scales that differ with their place. Where they vary along K, only two elements of a block are not zero."""
    k, width = shape[2], widest_block(pair)
    label = f"{pair[0].scheme}/{pair[1].scheme}/{name}"
    columns = signs(label, (k,))
    if width and sparse:
        first = random_words(label + "/places", (-(-k // width),)).repeat(width)[:k] % width
        columns *= np.isin((np.arange(k) - first) % width, (0, width // 2 - 1))

    def side(index: int) -> Quantized:
        rows, grid = shape[index], pair[index].scheme.scales_shape((shape[index], k))
        sizes = 1 + random_words(f"{label}/{index}", (rows, k), "uint8") % 2
        octaves = (random_words(f"{label}/{index}/octaves", grid) % (3 if sparse else 2)).astype(int)
        if grid and max(grid) <= 4 and sparse:
            octaves = np.add.outer(*_LATIN[index])[: grid[0], : grid[1]] % 4
        row_signs = np.resize([1, -1, 1, 1, -1][index:], (rows, 1))
        return scaled(pair[index], index, sizes * columns * row_signs + 0.0, octaves, primes=sparse)

    return Problem(name, catches, why, side(0), side(1))


def dense(pair: Pair, name: str, catches: str, why: str, shape: Shape) -> Problem:
    """Elements of either sign and every place in use, under block scales that are powers of two."""
    for attempt in count():
        sides = []
        for index, recipe in enumerate(pair):
            label, size = f"{pair[0].scheme}/{pair[1].scheme}/{name}/{index}/{attempt}", (shape[index], shape[2])
            integers = np.array([1, 2, 3, 4, 1, 2, 3, -1, -2])[random_words(label, size) % 9]
            octaves = (random_words(label + "/octaves", recipe.scheme.scales_shape(size)) % 2).astype(int)
            sides.append(scaled(recipe, index, integers, octaves, primes=False))
        if (problem := Problem(name, catches, why, sides[0], sides[1])).expected.all():
            break
    return problem


def ladder(pair: Pair, bits: int) -> Problem:
    """Outputs of 2^d + 1, times a power of two, for every d below `bits`."""
    half = -(-bits // 2)
    # Under one-byte scales the two terms lie in two blocks.
    width = max(recipe.scheme.block[1] or 1 if recipe.scheme.scale_format else 1 for recipe in pair)
    columns = np.arange(2 * width if width > 1 else 64)

    def side(index: int, exponents: np.ndarray) -> Quantized:
        recipe, g = pair[index], (2.0**-2, 2.0**-5)[index]
        terms = np.ldexp(1.0, np.stack([exponents, 0 * exponents], axis=1) - 6)
        if recipe.scheme.family == "fp8":
            return operand(recipe, terms @ (columns == [[0], [width]]), g)
        elements = np.tile(columns % width == 0, (len(terms) * (recipe.scheme.block[0] or 1), 1))
        return operand(recipe, elements, terms.repeat(width // block_width(recipe.scheme), axis=1), g)

    why = "One large and one small term: the small one is lost in an accumulator that is too narrow."
    return Problem(f"ladder-{bits}", "accumulator", why, side(0, np.arange(half)), side(1, np.array([0, bits - half])))


def _lone(pair: Pair, side: int, values: Any, scales: Any, g: float = 0.25) -> Quantized:
    """One element a row, the rest being zeros of both signs."""
    rows = np.resize(
        [0.0, -0.0], (np.size(values), 16 if all(recipe.scheme.family == "nvfp4" for recipe in pair) else 32)
    )
    rows[:, 2] = values
    return operand(pair[side], rows, scales, g)


def scale_values(pair: Pair, side: int) -> Problem:
    """One product an output, so that an error in a scale cannot hide in the bound of a sum."""
    scheme = pair[side].scheme
    if scheme.scale_format is None:
        catches, why = "unrounded-scale", "Scales with every mantissa bit in use, which a narrow copy would lose."
        scales = AWKWARD_SCALE * np.arange(1, 16, 2)[:, None]
        ranging = _lone(pair, side, np.ones(8), scales if scheme.block[0] == 1 else AWKWARD_SCALE)
    else:
        catches = "e8m0-decode" if scheme.family == "mx" else "zero-collapse"
        why = "Scale bytes at the ends of their range and with the top bit or every mantissa bit set."
        codes = [0, 1, 63, 126, 128, 134, 200, 254] if scheme.family == "mx" else [1, 3, 7, 8, 0x37, 0x7E]
        scales = code_values(scheme.scale_format)[codes, None]
        ranging = _lone(pair, side, np.where(scales < 1, 2, -1).repeat(scheme.block[0] or 1), scales, AWKWARD_SCALE)
    other = _lone(pair, 1 - side, [1, -1.5], 1 if any(recipe.scheme.family == "mx" for recipe in pair) else 0.375)
    a, b = (other, ranging) if side else (ranging, other)
    summable = all(recipe.scheme.scale_format is not None for recipe in pair) and not scheme.two_level
    return Problem(f"scale-values-{'ab'[side]}", catches, why, a, b, summable)


def every_code(pair: Pair, *, specials: bool) -> Problem:
    """Every finite non-zero code of a against a sample of b's; or else the codes that are not numbers."""
    left, right = (code_values(recipe.scheme.element) for recipe in pair)
    left, right = (values[np.isfinite(values) & (values != 0)] for values in (left, right))
    a, b = _lone(pair, 0, left, 0.5), _lone(pair, 1, right[np.linspace(0, right.size - 1, 14).astype(int)], 0.125)
    if not specials:
        return Problem("every-code", "wrong-format", "Every element code, subnormals included.", a, b)
    a = _lone(pair, 0, np.ones(2 * (pair[0].scheme.block[0] or 1) + 8), 0.5)
    codes = np.flatnonzero(~np.isfinite(code_values(pair[0].scheme.element)))
    a.codes[: len(codes), 2] = codes
    if (fmt := pair[0].scheme.scale_format) is not None:
        a.scales[-1] = fmt.nan_code
    return Problem("specials", "special-value", "NaN and infinity reach their own rows of the output.", a, b)


def transposed(problem: Problem) -> Problem:
    return replace(problem, a=problem.b, b=problem.a)


def gaussian(pair: Pair, name: str, shape: Shape) -> Problem:
    sides = [
        quantize(varied(f"{recipe.scheme}/{name}/{i}", recipe.scheme, (shape[i], shape[2]), np.dtype("f4")), recipe)
        for i, recipe in enumerate(pair)
    ]
    return Problem(name, "accumulator", "Ordinary data, whose sums round.", sides[0], sides[1], summable=False)


def bias_for(problem: Problem, dtype: str = "float32") -> np.ndarray:
    """Somewhat smaller than most outputs. In float32 it has 13 bits, more than a narrower copy holds."""
    quartile = problem.expected.size // 4
    typical = np.partition(np.abs(problem.expected), quartile, axis=None)[quartile]
    steps = np.resize([101, -67, 83, 127, -113], problem.b.shape[0]) + (dtype == "float32") / 64
    return np.ldexp(steps, lead(typical) - 8).astype(WIDE_DTYPES[dtype])


def epilogues(problem: Problem) -> Iterator[Problem]:
    """The problem under each kind of bias, output dtype and out_scale."""

    def into(name: str, octaves: int) -> dict[str, Any]:
        room = get_format(name).max_exponent - lead(np.abs(problem.expected).max()) - 5 + octaves
        return {"out_dtype": name, "out_scale": np.array(np.ldexp(OUT_PRIME, room), np.float32)}

    bias, suffix = bias_for(problem), "fnuz" * (problem.a.recipe.scheme.element.specials == "fnuz")
    e4m3, e5m2 = f"float8_e4m3{suffix or 'fn'}", f"float8_e5m2{suffix}"
    yield problem.but(bias=bias)
    yield problem.but(out_dtype="float16")
    yield problem.but(bias=bias_for(problem, "bfloat16"), out_dtype="bfloat16")
    yield problem.but(bias=bias, out_scale=np.array(OUT_PRIME / 64, np.float32))
    yield problem.but(bias=bias, **into(e5m2, 0))
    yield problem.but(**into(e4m3, 3))  # the largest outputs saturate


def with_distinct_scales(pair: Pair) -> Problem:
    why = "Every scale has a prime factor of its own and differs with its place; sums overflow float16 before alpha."
    return coded(pair, "scales", "scale-misapplied", why, (4, 4, 4 * (widest_block(pair) or 16)))


def planted(pair: Pair) -> Iterator[Problem]:
    """The problems that are small enough for vector files, simplest first."""
    width = widest_block(pair) or block_width(pair[0].scheme)
    yield (scales := with_distinct_scales(pair))
    why = "Every element counts, and sums take up most of 14 bits."
    yield dense(pair, "dense", "accumulator", why, (2, 3, max(width, 128)))
    yield ladder(pair, LEAST_BITS)
    yield from epilogues(scales)
    why = "An odd K that ends in a short block: a tail that is dropped, or padding that joins the sum."
    yield dense(pair, "ragged", "padding", why, (3, 2, width + 7))
    yield from (scale_values(pair, side) for side in (0, 1))
    yield gaussian(pair, "gaussian", (2, 3, max(width, 64)))


def large(pair: Pair, multiple: tuple[int, int]) -> Iterator[Problem]:
    """Seeded problems over several tiles, in shapes rounded up to what a backend takes."""

    def rounded(m: int, n: int, k: int) -> Shape:
        return (
            -(-m // multiple[0]) * multiple[0],
            -(-n // multiple[0]) * multiple[0],
            -(-k // multiple[1]) * multiple[1],
        )

    width = widest_block(pair) or 16
    why = "Several tiles of rows, columns and scales, the last ones short."
    shape = (131, 266, 384) if pair[1].scheme.block == (128, 128) else (131, 138, min(5 * width, 256))
    yield coded(pair, "tiles", "scale-index", why, rounded(*shape))
    yield coded(pair, "long", "accumulator", "A long K under one row.", rounded(1, 5, 1056), sparse=False)
    modes = coded(pair, "modes", "unwritten", "Every mode of accumulation.", rounded(4, 5, 288), sparse=False)
    yield modes.but(fast_accum=True)
    yield modes.but(bias=bias_for(modes), split_k=2)
    yield every_code(pair, specials=False)
