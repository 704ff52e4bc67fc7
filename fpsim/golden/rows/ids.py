"""From the text of an operation id to its record."""

import re
from collections.abc import Callable, Iterable

import numpy as np

from fpsim.golden.cases.matmul import DOT_FORMATS
from fpsim.golden.model import SHORT_NAMES
from fpsim.golden.rows.ops import F32, Decode, Dequantize, Dot, Encode, Op, Quantize, usual_lanes
from fpsim.records import OVERFLOWS, ROUNDINGS, Scheme, get_format, get_recipe, get_unit
from fpsim.records.arguments import CAST_DTYPES, WIDE_DTYPES
from fpsim.records.names import choose
from fpsim.records.units import ACCUMULATORS

MAX_LANES = 1 << 14
RANDOM_BITS = {"stochastic": 32, "stochastic-8": 8, "stochastic-16": 16, "stochastic-32": 32}
SHAPES = {
    "encode": "encode/DTYPE/FORMAT[/ROUNDING][/OVERFLOW]",
    "decode": "decode/FORMAT[/f32]",
    "quantize": "quantize/DTYPE/RECIPE[/kN]",
    "dequantize": "dequantize/RECIPE[/DTYPE][/kN]",
    "dot": "dot/A_FORMAT/B_FORMAT/UNIT[/SCALE_FORMAT-per-N][/kN][/f16]",
}


class _Misshapen(Exception):
    """Too few or too many parts."""


def parse_op(text: str) -> Op:
    name, *parts = [part.strip() for part in text.strip().lower().rstrip("/").split("/")]
    name = choose("operation", name, SHAPES)
    try:
        return _PARSERS[name](parts)
    except _Misshapen:
        raise ValueError(f"cannot read the operation id {text[:200]!r}: its form is {SHAPES[name]}") from None


def _filled(parts: list[str], needed: int, *defaults: str) -> list[str]:
    if not needed <= len(parts) <= needed + len(defaults):
        raise _Misshapen
    return [*parts, *defaults[len(parts) - needed :]]


def _extract(parts: list[str], pattern: str) -> re.Match[str] | None:
    """Takes out the part that has this form, wherever it stands."""
    found = next(filter(None, (re.fullmatch(pattern, part) for part in parts)), None)
    if found:
        parts.remove(found[0])
    return found


def _dtype(name: str, allowed: Iterable[str]) -> np.dtype:
    by_short_name = {SHORT_NAMES[long]: CAST_DTYPES[long] for long in allowed}
    return by_short_name[choose("dtype", SHORT_NAMES.get(name, name), by_short_name)]


def _lanes(parts: list[str]) -> int | None:
    found = _extract(parts, r"k(\d{1,18})")
    if found and not 1 <= int(found[1]) <= MAX_LANES:
        raise ValueError(f"a row has 1 to {MAX_LANES} lanes, got {found[0]}")
    return int(found[1]) if found else None


def _encode(parts: list[str]) -> Encode:
    if len(parts) == 3 and parts[2] in OVERFLOWS:
        parts.insert(2, "nearest-even")
    dtype, fmt, rounding, overflow = _filled(parts, 2, "nearest-even", "saturate")
    bits = RANDOM_BITS.get(choose("rounding", rounding, [*ROUNDINGS, *RANDOM_BITS]), 0)
    policy = "stochastic" if bits else rounding, choose("overflow policy", overflow, OVERFLOWS)
    return Encode(_dtype(dtype, CAST_DTYPES), get_format(fmt), *policy, bits)


def _decode(parts: list[str]) -> Decode:
    fmt, dtype = _filled(parts, 1, "f32")
    _dtype(dtype, ["float32"])
    return Decode(get_format(fmt))


def _block(recipe: str, dtype: str, lanes: int | None) -> tuple[str, np.dtype, int]:
    scheme = get_recipe(recipe).scheme
    if lanes is not None:
        _check_lanes(scheme, lanes)
    return recipe, _dtype(dtype, WIDE_DTYPES), lanes or usual_lanes(scheme)


def _check_lanes(scheme: Scheme, lanes: int) -> None:
    rows, columns = scheme.block
    if rows and columns and (lanes % columns or lanes > rows * columns):
        sizes = f"a multiple of {columns} up to {rows * columns}" if scheme.tiled else str(columns)
        raise ValueError(f"a row is one block, so its lanes for {scheme} must be {sizes}; got k{lanes}")


def _quantize(parts: list[str]) -> Quantize:
    lanes = _lanes(parts)
    dtype, recipe = _filled(parts, 2)
    return Quantize(*_block(recipe, dtype, lanes))


def _dequantize(parts: list[str]) -> Dequantize:
    lanes = _lanes(parts)
    recipe, dtype = _filled(parts, 1, "f32")
    return Dequantize(*_block(recipe, dtype, lanes))


def _dot(parts: list[str]) -> Dot:
    lanes, scales = _lanes(parts), _extract(parts, r"(\w+)-per-([1-9]\d{0,8})")
    a, b, unit_name, accumulator = _filled(parts, 3, "f32")
    scale_format, block = (get_format(scales[1]), int(scales[2])) if scales else (None, 0)
    formats, unit, dtype = (get_format(a), get_format(b)), get_unit(unit_name), _dtype(accumulator, ACCUMULATORS)
    for fmt in formats:
        choose("dot format", fmt, [known.name for known in DOT_FORMATS])
    lanes = lanes or (unit.group if unit else 64)
    if block and lanes % block:
        raise ValueError(f"k{lanes} is not a whole number of blocks of {block}; add a /kN that is")
    if unit:
        unit.require(formats, scale_format, block)
        if dtype != F32 and (unit.min_exponent_float16 is None or block):
            raise ValueError(f"unit {unit} lacks a float16 accumulator{' for scaled operands' * bool(block)}")
    return Dot(*formats, unit_name, lanes, scale_format, block, dtype)


_PARSERS: dict[str, Callable[[list[str]], Op]] = {
    "encode": _encode,
    "decode": _decode,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "dot": _dot,
}
