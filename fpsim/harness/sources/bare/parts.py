"""Which of the arrays that a quantizer returns are its codes, its scales and its global scale."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from fpsim.harness.sources.bare.arrays import Named
from fpsim.harness.sources.bare.binding import AMAX, GLOBAL_SCALE, SCALES, is_named
from fpsim.harness.sources.storage import could_be_scales
from fpsim.records import Scheme
from fpsim.records.arguments import CAST_DTYPES
from fpsim.records.ggml import SCALES_IN_A_BLOCK


class Parts(NamedTuple):
    """Names in an answer. An `amax` may stand for the global scale."""

    codes: str
    scales: str | None = None
    global_scale: str | None = None
    amax: str | None = None


def holds_codes(array: np.ndarray, size: int) -> bool:
    """One code to an element, or bytes of one or two codes."""
    return array.size == size or (array.dtype.name not in CAST_DTYPES and array.nbytes in (size, size // 2))


def are_ggml_blocks(answer: Named, scheme: Scheme, shape: tuple[int, ...]) -> bool:
    """One array of bytes, just large enough for the codes and their scales."""
    if len(answer) != 1 or scheme.name not in SCALES_IN_A_BLOCK or not prod(shape):
        return False
    (array,) = answer.values()
    return array.dtype == np.uint8 and array.size == prod(shape) // 2 + prod(scheme.scales_shape(shape))


def codes_in(answer: Named, size: int) -> str:
    """A quantizer may return the dequantized values too, so floats come last."""

    def likelihood(name: str) -> tuple[bool, bool, int]:
        fits = holds_codes(answer[name], size)
        return fits, fits and answer[name].dtype.name not in CAST_DTYPES, 0 if fits else answer[name].size

    return max(answer, key=likelihood)


def parts_of(answer: Named, scheme: Scheme, shape: tuple[int, ...]) -> Parts:
    """By size first, since most results have no names; then by name; then by order."""
    codes = codes_in(answer, prod(shape))
    others = {name: array for name, array in answer.items() if name != codes}

    def take(fits: Callable[[np.ndarray], bool], *patterns: str) -> str | None:
        fitting = [name for name, array in others.items() if fits(array)]
        named = (name for pattern in patterns for name in fitting if is_named(name.rpartition(".")[2], pattern))
        if (name := next(named, None)) is not None:
            del others[name]
        return name

    def is_global(array: np.ndarray) -> bool:
        return scheme.two_level and array.dtype.name in CAST_DTYPES and array.size in (1, prod(shape[:-1]), shape[0])

    amax = take(lambda array: True, AMAX)
    scales = take(lambda array: could_be_scales(scheme, shape, array), r"\w*scale_inv", SCALES, ".*")
    if scales is None and others:  # the wrong size, which reading them will say
        del others[scales := max(others, key=lambda name: others[name].size)]
    return Parts(codes, scales, take(is_global, GLOBAL_SCALE, ".*"), amax)


def parts_like(answer: Named, first: Named, parts: Parts) -> Parts:
    """For a later answer, which may be too small for sizes to tell its parts, and may gain or lose a global scale."""
    if answer.keys() == first.keys():
        return parts
    if parts.codes.isdigit() and parts.scales and len(answer) in (2, 3):
        names = list(answer)
        if len(names) == 3 and parts.global_scale is None and answer[names[0]].size == 1 < answer[names[2]].size:
            names = [*names[1:], names[0]]
        codes, scales = names[:2] if parts.codes < parts.scales else names[1::-1]
        return Parts(codes, scales, names[2] if names[2:] else None)
    added = (name for name in answer if name not in first and answer[name].dtype.name in CAST_DTYPES)
    return Parts(parts.codes, parts.scales, parts.global_scale if parts.global_scale in answer else next(added, None))
