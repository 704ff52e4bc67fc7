"""`cvt`, against MPFR for the wide types and gfloat for the narrow ones."""

from math import ceil, copysign, floor, inf, isfinite, isinf, isnan, log2, trunc

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats

from tests.emulator.support import (
    FLOATS,
    MODES,
    check,
    clamp,
    floats,
    flushed,
    integers,
    rounded,
    rows_of,
    spelled,
    to_bits,
    to_float,
    width,
)

INTEGERS, ALL_MODES = "s8 u8 s16 u16 s32 u32 s64 u64", " ".join(MODES)
TO_WHOLE = {"rni": round, "rzi": trunc, "rmi": floor, "rpi": ceil}
NARROW = {
    name: getattr(formats, f"format_info_ocp_{name}") for name in ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "e8m0")
}


def limits(kind):
    half = 2 ** (width(kind) - 1)
    return (-half, half - 1) if kind[0] == "s" else (0, 2 * half - 1)


def around(numbers, kind):
    """The bits of the nearest values of either sign and their neighbours, and the special values."""
    nearest = [to_bits(rounded("plus", [number], kind), kind) for number in numbers]
    magnitudes = {max(bits + step, 0) for bits in nearest for step in (-1, 0, 1)}
    return [sign | bits for bits in sorted(magnitudes) for sign in (0, 2 ** (width(kind) - 1))] + floats(kind)


@pytest.mark.parametrize("opcode", spelled("cvt", "- sat", INTEGERS, INTEGERS))
def test_between_integers(opcode):
    *words, to, source = opcode.split(".")
    least, most = limits(to) if "sat" in words else (-inf, inf)
    check(opcode, to, [source], rows_of(integers(source)), lambda a: min(max(a, least), most))


def test_a_wider_register_is_chopped_as_a_source_and_extended_as_a_result():
    rows = rows_of(integers("b32"))
    check("cvt.s32.s8", "b32", ["b32"], rows, lambda a: (a & 127) - (a & 128))
    check("cvt.s8.s32", "b32", ["b32"], rows, lambda a: (a & 127) - (a & 128))
    check("cvt.u8.s32", "b32", ["b32"], rows, lambda a: a & 255)


@pytest.mark.parametrize(
    "opcode",
    spelled("cvt", ALL_MODES, "f32 f16 bf16", "s16 s32 u32 s64 u64")
    + spelled("cvt.rn", "f32.s8 f32.u8 f32.u16 f64.s32 f64.s64 f64.u64"),
)
def test_from_an_integer(opcode):
    _, mode, to, source = opcode.split(".")
    top = 2 ** (width(source) - 2)
    ties = [top + (top >> places) + step for places in (8, 11, 24, 53) for step in (-1, 0, 1)]
    rows = rows_of(integers(source) + [min(tie, limits(source)[1]) for tie in ties])
    check(opcode, to, [source], rows, lambda a: to_bits(rounded("plus", [a], to, mode), to))


@pytest.mark.parametrize(
    "opcode",
    spelled("cvt", " ".join(TO_WHOLE), INTEGERS, "f32")
    + spelled("cvt", "rni rpi", "s32.f64 u64.f64 s16.f16 s32.bf16 ftz.s32.f32 sat.s8.f32"),
)
def test_to_an_integer_saturates(opcode):
    _, mode, *words, to, source = opcode.split(".")
    least, most = limits(to)

    def meaning(bits):
        x = to_float(bits, source, "ftz" in words)
        if isnan(x):
            return 2 ** (width(to) - 1) if source == "f64" or width(to) == 64 else 0
        return min(max(x if isinf(x) else TO_WHOLE[mode](x), least), most)

    check(opcode, to, [source], rows_of(around([-least, most, 2 * most], source)), meaning)


@pytest.mark.parametrize(
    "opcode",
    spelled("cvt", ALL_MODES, "f32.f64 f16.f64 bf16.f64 f16.f32 bf16.f32 ftz.f32.f64")
    + spelled("cvt", "rn rz", "relu satfinite relu.satfinite -", "f16x2.f32 bf16x2.f32")
    + spelled("cvt", " ".join(TO_WHOLE), "f32.f32 f64.f64 f16.f16 ftz.f32.f32")
    + spelled("cvt", "f32.f16 f64.f32 f64.f16 ftz.f64.f32 sat.f32.f32 rn.sat.f16.f32 rn.bf16.f16 rn.f16.bf16"),
)
def test_between_floats(opcode):
    *words, packed, source = opcode.split(".")
    to, mode = packed.removesuffix("x2"), words[1] if len(words) > 1 else ""
    info = ml_dtypes.finfo(FLOATS[to])
    largest, step, least = float(info.max), float(info.eps), float(info.smallest_subnormal)

    def convert(bits):
        x = to_float(bits, source, "ftz" in words and source == "f32")
        if mode in TO_WHOLE and isfinite(x):
            x = copysign(TO_WHOLE[mode](x), x)
        x = clamp(rounded("plus", [x], to, mode if mode in MODES else "rn"), words)
        x = copysign(largest, x) if isinf(x) and "satfinite" in words else x
        return to_bits(flushed(x, to) if "ftz" in words and to == "f32" else x, to)

    values = around([1 + step / 2, 1 + 3 * step / 2, largest, largest * (1 + step / 4), least / 2, 1.5 * least], source)
    if to == packed:
        check(opcode, to, [source], rows_of(values), convert)
    else:
        rows = list(zip(values, values[::-1], strict=True))
        check(opcode, packed, [source] * 2, rows, lambda a, b: convert(a) << 16 | convert(b))


def test_bfloat16_widens_by_a_shift():
    check("cvt.f32.bf16", "f32", ["bf16"], rows_of(floats("bf16")), lambda a: a << 16)


def check_pairs(opcode, source, values, encode, size=8):
    """The first operand, or the upper half of a packed one, goes to the upper part of the result."""
    codes = {bits: encode(to_float(bits, source.removesuffix("x2"))) for bits in values}
    rows, result = list(zip(values, values[::-1], strict=True)), f"b{2 * size}"
    if source == "f32":
        check(opcode, result, ["f32"] * 2, rows, lambda a, b: codes[a] << size | codes[b])
    else:
        rows = [(a << 16 | b,) for a, b in rows]
        check(opcode, result, [source], rows, lambda pair: codes[pair >> 16] << size | codes[pair & 0xFFFF])


@pytest.mark.parametrize(
    "opcode",
    spelled("cvt.rn.satfinite", "- relu", "e4m3x2 e5m2x2 e2m3x2 e3m2x2 e2m1x2", "f32")
    + spelled("cvt.rn.satfinite", "e4m3x2 e5m2x2", "f16x2 bf16x2"),
)
def test_to_a_narrow_format(opcode):
    *words, to, source = opcode.split(".")
    info = NARROW[to[:4]]
    levels = np.array([x for code in range(2 ** (info.k - 1)) if isfinite(x := gfloat.decode_float(info, code).fval)])
    values = around([*(levels[1:] + levels[:-1]) / 2, info.max, info.max * 1.125], source.removesuffix("x2"))

    def encode(x):
        if isnan(x):
            return 2 ** (info.k - 1) - 1
        return gfloat.encode_float(info, gfloat.round_float(info, clamp(x, words), sat=True))

    check_pairs(opcode, source, values, encode, 4 if info.k == 4 else 8)


@pytest.mark.parametrize("opcode", spelled("cvt", "rz rp", "- satfinite", "ue8m0x2", "f32 bf16x2"))
def test_to_an_exponent(opcode):
    source = opcode.rpartition(".")[2]

    def encode(x):
        if isnan(x):
            return 255
        exponent = (floor if ".rz" in opcode else ceil)(log2(min(max(abs(x), 2.0**-127), 2.0**128)))
        return min(exponent + 127, 254 if "satfinite" in opcode else 255)

    check_pairs(opcode, source, around([2.0**n for n in (-128, -127, -126, 0, 127)], source.removesuffix("x2")), encode)


@pytest.mark.parametrize(
    "opcode", [*spelled("cvt.rn", "- relu", "f16x2", "e4m3x2 e5m2x2 e2m3x2 e3m2x2 e2m1x2"), "cvt.rn.bf16x2.ue8m0x2"]
)
def test_from_a_narrow_format(opcode):
    *words, to, source = opcode.split(".")
    info = NARROW[source.removeprefix("u")[:4]]
    size, codes = 4 if info.k == 4 else 8, range(2**info.k)
    wide = [to_bits(clamp(gfloat.decode_float(info, code).fval, words), to[:-2]) for code in codes]
    rows = [(code << size | codes[-1 - code],) for code in codes]
    check(opcode, to, [f"b{2 * size}"], rows, lambda pair: wide[pair >> size] << 16 | wide[pair % 2**size])
