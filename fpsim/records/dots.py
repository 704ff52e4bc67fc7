"""Checks on the arguments of `dot`, which runs on the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.records.arguments import CAST_DTYPES, as_codes, to_numpy
from fpsim.records.formats import E4M3FN, E8M0, Format, FormatLike, get_format
from fpsim.records.names import choose, dtype_name
from fpsim.records.units import ACCUMULATORS, Unit, UnitLacks, UnitLike, get_unit

# The widths to try first, where a short last block leaves the width in doubt.
_USUAL_BLOCKS = {E4M3FN: (16,), E8M0: (32, 16), None: (128,)}


@dataclass(frozen=True, eq=False)
class Dots:
    """A checked call of `dot`. The arrays are views with the same leading axes, of which there is at least one."""

    shape: tuple[int, ...]  # the result's
    a: np.ndarray
    b: np.ndarray
    a_format: Format
    b_format: Format
    c: np.ndarray  # in the accumulator's dtype
    a_scales: np.ndarray | None
    b_scales: np.ndarray | None
    scale_format: Format | None  # None: float32 scales, or none
    block: int
    unit: Unit | None

    def batches(self, codes: int) -> Iterator[tuple[np.ndarray, ...]]:
        """Indices of the leading axes, that each take about so many codes of an operand."""
        step = 1 + codes // max(self.a.shape[-1], 32)
        for start in range(0, self.c.size, step):
            yield np.unravel_index(np.arange(start, min(start + step, self.c.size)), self.c.shape)


def check_dots(
    a: Any,
    b: Any,
    a_format: FormatLike,
    b_format: FormatLike,
    c: Any,
    unit: UnitLike | None,
    accumulator: Any,
    a_scales: Any,
    b_scales: Any,
    scale_format: FormatLike,
) -> Dots:
    formats = get_format(a_format), get_format(b_format)
    a, b = as_codes(a, formats[0], "a"), as_codes(b, formats[1], "b")
    if a.ndim == 0 or a.shape[-1:] != b.shape[-1:]:
        raise ValueError(f"dot sums the last axis, so a and b must have the same K; got shapes {a.shape} and {b.shape}")
    c = _check_addend(c, choose("accumulator", dtype_name(accumulator), ACCUMULATORS))
    scale_format = None if scale_format is None or dtype_name(scale_format) == "float32" else get_format(scale_format)
    scales, block = _check_scales(a_scales, b_scales, scale_format, a.shape[-1])
    if model := None if unit is None else get_unit(unit):
        model.require(formats, scale_format, block)
        if c.dtype == np.float16 and (model.min_exponent_float16 is None or scales):
            raise UnitLacks(f"unit {model} lacks a float16 accumulator{' for scaled operands' * bool(scales)}")
    leading = [array.shape[:-1] for array in (a, b, *scales)]
    try:
        shape = np.broadcast_shapes(*leading, c.shape)
    except ValueError:
        raise ValueError(f"the leading axes of a, b and any scales, {leading}, and c, {c.shape}, differ") from None
    a, b, *scales = (np.broadcast_to(array, (*(shape or (1,)), array.shape[-1])) for array in (a, b, *scales))
    a_scales, b_scales = scales or (None, None)
    return Dots(shape, a, b, *formats, np.broadcast_to(c, shape or 1), a_scales, b_scales, scale_format, block, model)


def _check_addend(c: Any, accumulator: str) -> np.ndarray:
    given = np.asarray(c or 0, np.float64) if isinstance(c, int | list | tuple | None) else to_numpy(c)
    if given.dtype.name not in CAST_DTYPES:
        raise TypeError(f"c must hold floats, got dtype {given.dtype}; view bit patterns as {accumulator}")
    with np.errstate(all="ignore"):
        return given.astype(accumulator)


def _check_scales(a_scales: Any, b_scales: Any, fmt: Format | None, k: int) -> tuple[list[np.ndarray], int]:
    if a_scales is None and b_scales is None and fmt is None:
        return [], max(k, 1)
    if a_scales is None or b_scales is None:
        raise ValueError("a scaled dot needs both a_scales and b_scales")
    scales = [np.atleast_1d(to_numpy(s) if fmt is None else as_codes(s, fmt, "scales")) for s in (a_scales, b_scales)]
    if fmt is None and any(s.dtype != np.float32 for s in scales):
        raise TypeError("scales must be float32, or codes with a scale_format such as e8m0 or e4m3fn")
    count = scales[0].shape[-1]
    if count != scales[1].shape[-1]:
        raise ValueError(f"blocks differ: a has {count} scales along K and b has {scales[1].shape[-1]}")
    for block in (*_USUAL_BLOCKS.get(fmt, ()), k // count if count and k % count == 0 else 0):
        if block and -(-k // block) == count:
            return scales, block
    raise ValueError(f"{count} scales do not cut K = {k} into blocks")
