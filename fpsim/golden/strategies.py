"""Hypothesis strategies that aim at rounding boundaries, and shrink to one block of plain numbers."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from fpsim.golden.cases.casts import directed_inputs
from fpsim.golden.cases.dequantize import handmade
from fpsim.golden.tensors import block_width
from fpsim.golden.values import magnitudes, midpoints, nudged, random_words, signs, uniform
from fpsim.records import FormatLike, Quantized, RecipeLike, get_format, get_recipe
from fpsim.records.arguments import CAST_DTYPES, WIDE_DTYPES, wide_dtype
from fpsim.records.names import choose, dtype_name

# The simplest first: that is the way examples shrink.
_SIGNIFICANDS = (1.0, 1.5, 1.75, 1.3125, 1.875, 1.0625, 1.9375, 1.1, 1.3, 1.7, 1.9, 1.0000001, 1.9999999)
_FILLS = ("constant", "ties", "beside-ties", "spread", "sparse")


@cache
def _outward(low: int, high: int, start: int = 0) -> st.SearchStrategy[int]:
    return st.sampled_from(sorted(range(low, high + 1), key=lambda value: abs(value - start)))


@st.composite
def tensors(draw: st.DrawFn, recipe: RecipeLike, dtypes: Sequence[Any] = tuple(WIDE_DTYPES)) -> np.ndarray:
    """Finite matrices of whole blocks, never all zero, whose first block is in the laws' core domain."""
    scheme, dtype = get_recipe(recipe).scheme, wide_dtype(draw(st.sampled_from(dtypes)))
    element, width = scheme.element, block_width(scheme)
    if dtype == np.float16:
        octave = draw(_outward(3, 12))
    elif scheme.family == "nvfp4" and not scheme.two_level:
        octave = draw(_outward(-4, 12))
    else:
        octave = draw(_outward(-12 if scheme.family == "fp8" else -80, 100))
    largest = np.ldexp(draw(st.sampled_from(_SIGNIFICANDS)), octave)
    rows, across = draw(st.sampled_from([(1, 1), (1, 2), (2, 2), (3, 1), (2, 5), (5, 3)]))
    fill, label = draw(st.sampled_from(_FILLS)), f"example-{draw(st.binary(min_size=2, max_size=2)).hex()}"

    shape = (rows * across, width)
    fall = np.ldexp(
        1 - uniform(label, (shape[0], 1)) / 2, -((random_words(label, (shape[0], 1), "uint8") % 5).astype(int) ** 2)
    )
    tops = (largest * np.where(np.arange(shape[0])[:, None] == 0, 1, fall)).astype(dtype).astype(np.float64)
    if fill == "constant":
        return np.broadcast_to(tops, shape).astype(dtype).reshape(rows, -1)
    if fill in ("ties", "beside-ties"):
        unit = _nominal_unit(tops, scheme.family, element.max, largest / 2688 if scheme.two_level else 1)
        points = np.concatenate([midpoints(element), magnitudes(element)[1:4]])
        blocks = np.minimum(points[random_words(label + "/ties", shape) % points.size] * unit, tops)
    else:
        blocks = tops * uniform(label + "/spread", shape)
    blocks = blocks.astype(dtype)
    if fill == "beside-ties":
        moved = nudged(blocks, random_words(label + "/ulps", shape).astype(np.int64) % 3 - 1)
        blocks = np.where((blocks != 0) & (blocks < tops), moved, blocks)
    if fill == "sparse":
        blocks[random_words(label + "/gaps", shape) % 4 > 0] = 0
    blocks[np.arange(shape[0]), random_words(label + "/place", (shape[0],)) % width] = tops[:, 0]
    return (blocks.astype(np.float64) * signs(label, shape)).astype(dtype).reshape(rows, -1)


def _nominal_unit(tops: np.ndarray, family: str, element_max: float, g: float) -> np.ndarray:
    """The scale that most dialects give these blocks."""
    if family == "fp8":
        return tops / element_max
    if family == "mx":
        return np.ldexp(1.0, np.frexp(tops)[1] - np.frexp(element_max)[1])
    significand, exponent = np.frexp(tops / (6 * g))
    return np.ldexp(np.round(16 * significand) / 16, exponent) * g


def global_scales(x: np.ndarray, *, divides: bool = False) -> st.SearchStrategy[np.ndarray]:
    """A caller's NVFP4 global scale for `x`, from 8 times too small to 256 times too large."""
    natural = float(np.abs(x.astype(np.float32)).max()) / 2688

    def scale(significand: float, octave: int) -> np.ndarray:
        g = np.ldexp(natural * significand, octave)
        return np.array(1 / g if divides else g, np.float32)

    return st.builds(scale, st.sampled_from(_SIGNIFICANDS), _outward(-3, 7))


@st.composite
def quantized_tensors(draw: st.DrawFn, recipe: RecipeLike) -> Quantized:
    """Hand-made codes and scales for a dequantizer, none of them zero."""
    recipe = get_recipe(recipe)
    rows, across = draw(st.sampled_from([(1, 1), (2, 2), (3, 5)]))
    label = f"example-{draw(st.binary(min_size=2, max_size=2)).hex()}"
    q = handmade(label, recipe.scheme, (rows, across * block_width(recipe.scheme)))
    if not recipe.scheme.two_level:
        return Quantized(q.codes, q.scales, None, recipe)
    g = np.ldexp(draw(st.sampled_from(_SIGNIFICANDS)), draw(_outward(-60, 60, start=-2)))
    return Quantized(q.codes, q.scales, np.array(g, np.float32), recipe)


def cast_inputs(format: FormatLike, dtype: Any = "float32") -> st.SearchStrategy[np.ndarray]:
    """Short vectors of a format's values, midpoints with their neighbours, and limits. The first is a normal value."""
    fmt = get_format(format)
    inputs = directed_inputs(fmt, CAST_DTYPES[choose("dtype", dtype_name(dtype), CAST_DTYPES)])
    del inputs["unrepresentable"]
    pool = np.concatenate(list(inputs.values()))
    anchor = inputs["codes"][np.abs(inputs["codes"].astype(np.float64) - 1).argmin()][None]
    picks = st.lists(st.sampled_from(range(pool.size)), max_size=32)
    return picks.map(lambda chosen: np.concatenate([anchor, pool[chosen]]))


@lru_cache(maxsize=8)  # the dialects of a scheme come in a row, and can share examples
def examples(count: int, strategy: Callable[..., st.SearchStrategy], *arguments: Any) -> list[Any]:
    """The same ones each time. Hypothesis only generates: diagnosis wants every failure, and shrinks by itself."""
    drawn: list[Any] = []

    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy(*arguments))
    def collect(example: Any) -> None:
        drawn.append(example)

    collect()
    return drawn
