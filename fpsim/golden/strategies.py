"""Hypothesis strategies that aim at rounding boundaries, and shrink to one block of plain numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from fpsim.golden import drawn
from fpsim.golden.cases.casts import directed_inputs
from fpsim.records import FormatLike, Quantized, RecipeLike, get_format
from fpsim.records.arguments import CAST_DTYPES, WIDE_DTYPES
from fpsim.records.names import choose, dtype_name


def _picking(draw: st.DrawFn) -> drawn.Pick:
    return lambda choices: choices[draw(st.integers(0, len(choices) - 1))]


@st.composite
def tensors(draw: st.DrawFn, recipe: RecipeLike, dtypes: Sequence[Any] = tuple(WIDE_DTYPES)) -> np.ndarray:
    """Finite matrices of whole blocks, never all zero, whose first block is in the laws' core domain."""
    return drawn.tensor(_picking(draw), recipe, dtypes)


@st.composite
def global_scales(draw: st.DrawFn, x: np.ndarray, *, divides: bool = False) -> np.ndarray:
    """A caller's NVFP4 global scale for `x`, from 8 times too small to 256 times too large."""
    return drawn.global_scale(_picking(draw), x, divides=divides)


@st.composite
def quantized_tensors(draw: st.DrawFn, recipe: RecipeLike) -> Quantized:
    """Arbitrary codes and scales for a dequantizer, none of them zero."""
    return drawn.quantized_tensor(_picking(draw), recipe)


def cast_inputs(format: FormatLike, dtype: Any = "float32") -> st.SearchStrategy[np.ndarray]:
    """Short vectors of a format's values, midpoints with their neighbours, and limits. The first is a normal value."""
    fmt = get_format(format)
    inputs = directed_inputs(fmt, CAST_DTYPES[choose("dtype", dtype_name(dtype), CAST_DTYPES)])
    del inputs["unrepresentable"]
    pool = np.concatenate(list(inputs.values()))
    anchor = inputs["codes"][np.abs(inputs["codes"].astype(np.float64) - 1).argmin()][None]
    picks = st.lists(st.sampled_from(range(pool.size)), max_size=32)
    return picks.map(lambda chosen: np.concatenate([anchor, pool[chosen]]))
