"""From the text of an operation id to its record."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fpsim.arithmetic import check_widths
from fpsim.golden.model import SHORT_NAMES
from fpsim.golden.rows.dots.op import AnyDot
from fpsim.golden.rows.ops import F32, Arithmetic, Decode, Dequantize, Dot, Encode, FixedDot, Op, Quantize, usual_lanes
from fpsim.records import OVERFLOWS, ROUNDINGS, Format, Scheme, get_format, get_recipe, get_unit
from fpsim.records.arguments import CAST_DTYPES, WIDE_DTYPES
from fpsim.records.definitions import names_a_file
from fpsim.records.fixed_point import get_fixed_point
from fpsim.records.formats import ROUND_TO_ODD, get_any_format
from fpsim.records.names import choose, unknown_name
from fpsim.records.policies import ARITHMETIC_ROUNDINGS, FLUSHES, OPERAND_COUNTS, Policy
from fpsim.records.units import ACCUMULATORS, unit_argument

MAX_LANES = 1 << 14
RANDOM_BITS = {"stochastic": 32, "stochastic-8": 8, "stochastic-16": 16, "stochastic-32": 32}
_POLICY = "[/ROUNDING][/OVERFLOW][/ftz][/daz][/flags]"
_POLICY_WORDS = (*FLUSHES, "daz", "flags", "flags-after", "flags-before")
SHAPES = {
    "encode": f"encode/DTYPE/FORMAT{_POLICY}",
    "decode": "decode/FORMAT[/f32]",
    "quantize": "quantize/DTYPE/RECIPE[/kN][/packed]",
    "dequantize": "dequantize/RECIPE[/DTYPE][/kN][/packed]",
    "dot": "dot/A_FORMAT/B_FORMAT/UNIT[/SCALE_FORMAT-per-N][/kN][/f16][/ftz][/daz][/no-c][/packed]",
    **{
        name: f"{name}/FORMAT{_POLICY}, or with {count + 1} formats: each operand's, then the result's"
        for name, count in OPERAND_COUNTS.items()
    },
    "convert": f"convert/FORMAT/RESULT_FORMAT{_POLICY}",
}
_BLOCK = r"(.+)-per-([1-9]\d{0,8})"


class _Misshapen(Exception):
    """Too few or too many parts."""


def parse_op(text: str) -> Op:
    name, *parts = _split(text.strip().rstrip("/"))
    name = choose("operation", name, SHAPES)
    try:
        return _PARSERS[name](parts)
    except _Misshapen:
        raise ValueError(f"cannot read the operation id {text[:200]!r}: its form is {SHAPES[name]}") from None


def is_option(part: str) -> bool:
    """Whether an id in full may end with this word."""
    part = part.strip().lower()
    return part in (*_POLICY_WORDS, "f16", "no-c", "packed") or bool(re.fullmatch(r"k\d+", part))


def _split(text: str) -> list[str]:
    """In lower case, but for the paths of TOML files, which keep their case and their slashes."""
    parts: list[str] = []
    for part in map(str.strip, text.split("/")):
        if not names_a_file(file := re.sub(r"-per-\d+$", "", part)):
            parts.append(part)
            continue
        name = re.sub(r":[^:]*$", "", file)
        starts = (i for i in range(1, len(parts)) if Path("/".join([*parts[i:], name])).expanduser().is_file())
        start = next(starts, len(parts))
        parts[start:] = ["/".join([*parts[start:], part])]
    return [part if ".toml" in part.lower() else part.lower() for part in parts]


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


def _has(parts: list[str], word: str) -> bool:
    return bool(_extract(parts, word))


def _dtype(name: str, allowed: Iterable[str]) -> np.dtype:
    by_short_name = {SHORT_NAMES[long]: CAST_DTYPES[long] for long in allowed}
    return by_short_name[choose("dtype", SHORT_NAMES.get(name, name), by_short_name)]


def _lanes(parts: list[str]) -> int | None:
    found = _extract(parts, r"k(\d{1,18})")
    if found and not 1 <= int(found[1]) <= MAX_LANES:
        raise ValueError(f"a row has 1 to {MAX_LANES} lanes, got {found[0]}")
    return int(found[1]) if found else None


def _encode(parts: list[str]) -> Encode | Arithmetic:
    """With flags or a flush it is a conversion, which still saturates by default."""
    if set(parts[2:]) & set(_POLICY_WORDS):
        _dtype(parts[0], CAST_DTYPES)
        return _arithmetic("convert", parts, "saturate")
    if len(parts) == 3 and parts[2] in OVERFLOWS:
        parts.insert(2, "nearest-even")
    dtype, fmt, rounding, overflow = _filled(parts, 2, "nearest-even", "saturate")
    bits = RANDOM_BITS.get(choose("rounding", rounding, [*ROUNDINGS, ROUND_TO_ODD, *RANDOM_BITS]), 0)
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
    lanes, packed = _lanes(parts), _has(parts, "packed")
    dtype, recipe = _filled(parts, 2)
    return Quantize(*_block(recipe, dtype, lanes), packed)


def _dequantize(parts: list[str]) -> Dequantize:
    lanes, packed = _lanes(parts), _has(parts, "packed")
    recipe, dtype = _filled(parts, 1, "f32")
    return Dequantize(*_block(recipe, dtype, lanes), packed)


def _element(name: str) -> Format:
    if not ((fmt := get_format(name)).signed and fmt.subnormals):
        raise ValueError(f"the elements of a dot need a sign and a zero, which {fmt} lacks; it can be the scales")
    return fmt


def _dot(parts: list[str]) -> AnyDot:
    lanes, scales = _lanes(parts), _extract(parts, _BLOCK)
    addend, packed, ftz, daz = not _has(parts, "no-c"), _has(parts, "packed"), _has(parts, "ftz"), _has(parts, "daz")
    a, b, unit_name, accumulator = _filled(parts, 3, "f32")
    scale_format, block = (get_format(scales[1]), int(scales[2])) if scales else (None, 0)
    formats, dtype = (_element(a), _element(b)), _dtype(accumulator, ACCUMULATORS)
    fixed = get_fixed_point(unit_name) if re.match(r"fixed(\d+(\.(?!toml)|$)|$)", unit_name) else None
    unit = None if fixed else get_unit(unit_name)
    lanes = lanes or (unit.group if unit else 64)
    if block and lanes % block:
        raise ValueError(f"k{lanes} is not a whole number of blocks of {block}; add a /kN that is")
    if fixed:
        if ftz or daz or dtype != F32:
            raise ValueError("f16, ftz and daz are for a floating-point accumulator")
        return FixedDot(*formats, fixed, lanes, scale_format, block, addend=addend, packed=packed)
    if unit:
        unit.require(formats, scale_format, block)
        if dtype != F32 and (unit.min_exponent_float16 is None or block):
            raise ValueError(f"unit {unit} lacks a float16 accumulator{' for scaled operands' * bool(block)}")
    op = Dot(*formats, unit_argument(unit), lanes, scale_format, block, dtype)
    return replace(op, addend=addend, packed=packed, ftz=ftz, daz=daz)


def _one_of(parts: list[str], words: Iterable[str]) -> str | None:
    if len(found := [part for part in parts if part in words]) > 1:
        raise ValueError(f"an operation id cannot have both {found[0]} and {found[1]}")
    return parts.pop(parts.index(found[0])) if found else None


def _arithmetic(operation: str, parts: list[str], overflow: str = "nonfinite") -> Arithmetic:
    count, flags = OPERAND_COUNTS[operation], _one_of(parts, ("flags", "flags-after", "flags-before"))
    rules = Policy(
        _one_of(parts, ARITHMETIC_ROUNDINGS) or "nearest-even",
        _one_of(parts, OVERFLOWS) or overflow,
        _one_of(parts, FLUSHES),
        _has(parts, "daz"),
        "before" if flags == "flags-before" else "after",
    )
    formats = []
    for place, part in enumerate(parts):
        try:
            formats.append(get_any_format(part))
        except ValueError:
            if place > count or (place == len(parts) - 1 == 1 and operation != "convert"):
                raise unknown_name("option", part, (*ARITHMETIC_ROUNDINGS, *OVERFLOWS, *_POLICY_WORDS)) from None
            raise
    if len(formats) == 1 and operation != "convert":
        formats *= count + 1
    if len(formats) != count + 1:
        raise _Misshapen
    *operands, out = formats
    check_widths(operation, operands, out)
    if min(fmt.bits for fmt in formats) > 16:
        raise ValueError("one of the formats must have 16 bits or fewer; Berkeley TestFloat covers the wider ones")
    return Arithmetic(operation, tuple(operands), out, rules, bool(flags))


_PARSERS: dict[str, Callable[[list[str]], Op]] = {
    "encode": _encode,
    "decode": _decode,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "dot": _dot,
    **{name: partial(_arithmetic, name) for name in OPERAND_COUNTS},
}
