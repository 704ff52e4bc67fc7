"""Random inputs that aim at rounding boundaries. Each is made by picking among choices, of which the first is plain."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from fpsim.golden.cases.dequantize import handmade
from fpsim.golden.tensors import block_width, lengthwise, oriented
from fpsim.golden.values import magnitudes, midpoints, nudged, random_words, signs, uniform
from fpsim.records import Quantized, RecipeLike, Scheme, get_recipe
from fpsim.records.arguments import wide_dtype

Pick = Callable[[Sequence[Any]], Any]

MOST_PICKS = 16
_LABELS = range(1 << 16)
# The simplest first: that is the way examples shrink.
_SIGNIFICANDS = (1.0, 1.5, 1.75, 1.3125, 1.875, 1.0625, 1.9375, 1.1, 1.3, 1.7, 1.9, 1.0000001, 1.9999999)
_FILLS = ("constant", "ties", "beside-ties", "spread", "sparse")


@cache
def _outward(low: int, high: int, start: int = 0) -> list[int]:
    return sorted(range(low, high + 1), key=lambda value: abs(value - start))


def tensor(pick: Pick, recipe: RecipeLike, dtypes: Sequence[Any]) -> np.ndarray:
    scheme = get_recipe(recipe).scheme
    return oriented(scheme, _along_rows(pick, lengthwise(scheme), wide_dtype(pick(dtypes))))


def _along_rows(pick: Pick, scheme: Scheme, dtype: np.dtype) -> np.ndarray:
    element, width = scheme.element, block_width(scheme)
    if dtype == np.float16:
        octave = pick(_outward(3, 12))
    elif scheme.family == "nvfp4" and not scheme.two_level:
        octave = pick(_outward(-4, 12))
    else:
        octave = pick(_outward(-12 if scheme.family == "fp8" else -80, 100))
    largest = np.ldexp(pick(_SIGNIFICANDS), octave)
    rows, across = pick([(1, 1), (1, 2), (2, 2), (3, 1), (2, 5), (5, 3)])
    fill, label = pick(_FILLS), f"example-{pick(_LABELS):04x}"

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


def global_scale(pick: Pick, x: np.ndarray, *, divides: bool = False) -> np.ndarray:
    natural = float(np.abs(x.astype(np.float32)).max()) / 2688
    g = np.ldexp(natural * pick(_SIGNIFICANDS), pick(_outward(-3, 7)))
    return np.array(1 / g if divides else g, np.float32)


def quantized_tensor(pick: Pick, recipe: RecipeLike) -> Quantized:
    recipe = get_recipe(recipe)
    rows, across = pick([(1, 1), (2, 2), (3, 5)])
    label = f"example-{pick(_LABELS):04x}"
    q = handmade(label, recipe.scheme, (rows, across * block_width(recipe.scheme)))
    if not recipe.scheme.two_level:
        return Quantized(q.codes, q.scales, None, recipe)
    g = np.ldexp(pick(_SIGNIFICANDS), pick(_outward(-60, 60, start=-2)))
    return Quantized(q.codes, q.scales, np.full_like(np.asarray(q.global_scale), g), recipe)


def seeded_picks(label: str, count: int) -> Iterator[Pick]:
    """A way to pick for each of so many examples, the same on every machine. The first takes every first choice.

    Hypothesis cannot serve here: what it draws depends on the constants in whichever modules are imported.
    """

    def pick(words: Iterator[int], choices: Sequence[Any]) -> Any:
        return choices[next(words) % len(choices)]

    for example in range(count):
        words = random_words(f"{label}/{example}", (MOST_PICKS,)) * (example > 0)
        yield partial(pick, iter(words.tolist()))
