"""Arithmetic and its flags against MPFR, on values that gfloat decodes. The oracle uses nothing of the simulator."""

import math
from functools import cache
from itertools import product

import gfloat
import gfloat.formats
import gmpy2
import numpy as np
import pytest
from gfloat.types import Domain, Signedness

import fastpath
import fpsim
from fpsim import Flags

ROUNDINGS = ("nearest-even", "nearest-away", "toward-zero", "up", "down", "odd")
# Wide enough for any sum of two e8m0 values, so that only quotients and roots are ever cut.
PRECISION = 600


def described(name, precision, bias, has_nz, domain, high_nans, bits=8):
    return gfloat.FormatInfo(
        name,
        k=bits,
        precision=precision,
        bias=bias,
        has_nz=has_nz,
        domain=domain,
        num_high_nans=high_nans,
        has_subnormals=True,
        is_signed=True,
        is_twos_complement=False,
    )


def p3109(bits, precision, kind):
    sign = Signedness.Signed if kind[0] == "s" else Signedness.Unsigned
    return gfloat.formats.format_info_p3109(bits, precision, sign, Domain.Extended if kind[1] == "e" else Domain.Finite)


EIGHT_BITS = {
    "e4m3fn": gfloat.formats.format_info_ocp_e4m3,
    "e5m2": gfloat.formats.format_info_ocp_e5m2,
    "e8m0": gfloat.formats.format_info_ocp_e8m0,
    "e4m3fnuz": described("e4m3fnuz", 4, 8, False, Domain.Finite, 0),
    "e4m3b11fnuz": described("e4m3b11fnuz", 4, 11, False, Domain.Finite, 0),
    "e5m2fnuz": described("e5m2fnuz", 3, 16, False, Domain.Finite, 0),
    "e4m3ieee": described("e4m3ieee", 4, 7, True, Domain.Extended, 7),
    "e3m4": described("e3m4", 5, 3, True, Domain.Extended, 15),
    "int8": gfloat.formats.format_info_ocp_int8,
    "binary8p1se": p3109(8, 1, "se"),
    "binary8p3se": p3109(8, 3, "se"),
    "binary8p4se": p3109(8, 4, "se"),
    "binary8p4sf": p3109(8, 4, "sf"),
    "binary8p4ue": p3109(8, 4, "ue"),
}
FORMATS = EIGHT_BITS | {
    "e2m1": gfloat.formats.format_info_ocp_e2m1,
    "e3m2": gfloat.formats.format_info_ocp_e3m2,
    "float16": gfloat.formats.format_info_binary16,
    "bfloat16": gfloat.formats.format_info_bfloat16,
    "float32": gfloat.formats.format_info_binary32,
}
OPERATIONS = {
    "add": lambda context, a, b: context.add(a, b),
    "sub": lambda context, a, b: context.sub(a, b),
    "mul": lambda context, a, b: context.mul(a, b),
    "div": lambda context, a, b: context.div(a, b),
    "fma": lambda context, a, b, c: context.fma(a, b, c),
    "sqrt": lambda context, a: context.sqrt(a),
    "convert": lambda context, a: context.plus(a),
}
WIDE = gmpy2.context(precision=PRECISION)


@cache
def decoded(name, code):
    """The value, and whether it is a signalling NaN: one of several, with the top bit of its fraction clear."""
    info = FORMATS[name]
    value = gfloat.decode_float(info, code)
    several = math.isnan(value.fval) and info.num_high_nans > 1
    return gmpy2.mpfr(value.fval), several and not value.significand >> (info.precision - 2)


def true_result(operation, operands, rounding):
    """With MPFR's own invalid and divide-by-zero flags. Its rounding matters only to the sign of a zero sum."""
    context = gmpy2.context(precision=PRECISION, round=gmpy2.RoundDown if rounding == "down" else gmpy2.RoundToNearest)
    values = [value for value, _ in operands]
    exact = OPERATIONS[operation](context, *values)
    invalid = context.invalid and not any(map(gmpy2.is_nan, values))
    if operation == "fma" and not any(map(gmpy2.is_nan, values[:2])):
        invalid |= gmpy2.is_nan(values[0] * values[1])
    invalid |= any(signalling for _, signalling in operands)
    return exact, Flags.INVALID.value * invalid | Flags.DIVIDE_BY_ZERO.value * context.divzero


def on_grid(size, negative, info, rounding, least):
    """A positive number with the format's precision, and no binade under 2^least."""
    exponent = max(gmpy2.get_exp(size) - 1, least)
    steps = WIDE.mul_2exp(size, info.precision - 1 - exponent) if exponent < info.precision else None
    steps = WIDE.div_2exp(size, exponent - info.precision + 1) if steps is None else steps
    low, high = int(WIDE.rint_floor(steps)), int(WIDE.rint_ceil(steps))
    # With no fraction field, the last bit of a code is its exponent's.
    low_is_odd = low % 2 if info.precision > 1 else low and (exponent + info.bias) % 2
    nearest = int(WIDE.rint_round(steps))
    to_even = int(WIDE.rint(steps))
    if info.precision == 1 and info.has_subnormals and steps == 1.5:
        to_even = high if low_is_odd else low
    chosen = {
        "nearest-even": to_even,
        "nearest-away": nearest,
        "toward-zero": low,
        "up": low if negative else high,
        "down": high if negative else low,
        "odd": low if low_is_odd else high,
    }
    return math.ldexp(chosen[rounding], exponent - info.precision + 1)


@cache
def rounded(name, exact, negative, rounding):
    """The value, and the flags with tininess after rounding and before. `negative` tells the zeros apart."""
    info = FORMATS[name]
    if gmpy2.is_nan(exact):
        return (math.nan, 0, 0) if info.num_nans else (info.max, Flags.INVALID, Flags.INVALID)
    if exact < 0 and not info.is_signed:
        return math.nan, Flags.INVALID, Flags.INVALID
    beyond = math.inf if info.domain == Domain.Extended else math.nan if info.num_nans else info.max
    sign = -1 if negative else 1
    if gmpy2.is_infinite(exact):
        lost = 0 if beyond == math.inf else Flags.INVALID
        return sign * beyond, lost, lost
    least, size = (1 if info.has_subnormals else 0) - info.bias, WIDE.abs(exact)
    if size == 0:
        return (sign * 0.0 if info.has_nz else 0.0, 0, 0) if info.has_zero else (2.0**least, 1, 1)
    value = on_grid(size if info.has_zero else max(size, gmpy2.mpfr(2.0**least)), negative, info, rounding, least)
    if value > info.max:
        inward = rounding in ("toward-zero", "odd", "up" if negative else "down")
        return sign * (info.max if inward else beyond), *[Flags.OVERFLOW | Flags.INEXACT] * 2
    inexact = int(value != size)
    before = size < 2.0**least and not info.is_twos_complement
    after = before and (not info.has_zero or on_grid(size, negative, info, rounding, -1000) < 2.0**least)
    return sign * value if value or info.has_nz else 0.0, inexact * (1 + 2 * after), inexact * (1 + 2 * before)


def compare(operation, codes, formats, out):
    """`codes` is [operands, rows]."""
    rows = [[decoded(name, code) for name, code in zip(formats, row, strict=True)] for row in codes.T.tolist()]
    operands = [
        column.astype(f"u{FORMATS[name].k // 8}").view(name) if "float" in name else column
        for name, column in zip(formats, codes, strict=True)
    ]
    results = {way: [true_result(operation, row, way) for row in rows] for way in ("nearest-even", "down")}
    for rounding in ROUNDINGS:
        exact = results.get(rounding, results["nearest-even"])
        raised = np.array([flags for _, flags in exact])
        values, *flags = np.array([rounded(out, x, gmpy2.is_signed(x), rounding) for x, _ in exact], float).T
        for tininess, more in zip(("after", "before"), flags, strict=True):
            got = fpsim.compute(
                operation, *operands, format=formats, out_format=out, rounding=rounding, tininess=tininess
            )
            wide = (got.result if "float" in out else fpsim.decode(got.result, out)).astype(float)
            wrong = (wide.view(np.uint64) != values.view(np.uint64)) & ~(np.isnan(wide) & np.isnan(values))
            wrong |= got.flags != np.where(raised & Flags.DIVIDE_BY_ZERO, raised, raised | more.astype(int))
            row = wrong.argmax()
            assert not wrong.any(), (rounding, tininess, codes[:, row], wide[row], values[row], got.flags[row])


def sample(formats, count):
    """Any codes, and in a third of the places one at an end of the range."""
    random, columns = np.random.default_rng(1), []
    for bits in (FORMATS[name].k for name in formats):
        ends = (random.integers(-4, 3, count) + (random.integers(0, 2, count) << (bits - 1))) % (1 << bits)
        columns.append(np.where(random.random(count) < 1 / 3, ends, random.integers(0, 1 << bits, count)))
    return np.array(columns)


@pytest.mark.slow
@pytest.mark.parametrize("name", EIGHT_BITS)
def test_every_pair_of_operands(name):
    for operation in ("add", "sub", "mul", "div"):
        compare(operation, np.indices((256, 256)).reshape(2, -1), [name] * 2, name)
    compare("sqrt", np.arange(256)[None], [name], name)
    compare("fma", np.vstack([np.indices((256, 256)).reshape(2, -1), sample([name], 1 << 16)]), [name] * 3, name)
    for out in FORMATS:
        compare("convert", np.arange(256)[None], [name], out)
    rounded.cache_clear()


@pytest.mark.parametrize("name", FORMATS)
def test_a_sample_of_operands(name):
    for operation, count in {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "sqrt": 1}.items():
        compare(operation, sample([name] * count, 100), [name] * count, name)
    compare("convert", sample([name], 100), [name], "e4m3fn")
    compare("fma", sample([name, "e5m2", "float16"], 100), [name, "e5m2", "float16"], "float16")


def test_underflow_that_only_unbounded_rounding_shows():
    """0x38600000 is a tie that goes up to the least normal, but it has three bits, so it is tiny either way."""
    x = np.array([0x38600000, 0x38700000], np.uint32).view(np.float32)
    after, before = (
        fpsim.compute("convert", x, format="f32", out_format="e5m2", tininess=when) for when in ("after", "before")
    )
    assert (after.result.tolist(), after.flags.tolist(), before.flags.tolist()) == ([4, 4], [3, 1], [3, 3])


@pytest.mark.parametrize(
    ("flush", "codes", "flags"),
    [
        (None, [0x83, 4, 4], [0, 3, 1]),
        ("ftz", [0x80, 4, 4], [3, 3, 1]),
        ("ftz-after", [0x80, 0, 4], [3, 3, 1]),
        ("ftz-before", [0x80, 0, 0], [3, 3, 3]),
    ],
)
def test_each_way_to_flush(flush, codes, flags):
    x = np.array([0xB8400000, 0x38600000, 0x38700000], np.uint32).view(np.float32)
    got = fpsim.compute("convert", x, format="f32", out_format="e5m2", flush=flush)
    assert (got.result.tolist(), got.flags.tolist()) == (codes, flags)


def test_subnormal_operands_read_as_zero():
    assert [int(part) for part in fpsim.compute("div", 0x3C, 0x81, format="e5m2", daz=True)] == [0xFC, 8]


def test_p3109_formats_are_gfloats():
    checked = 0
    for bits, precision, kind in product(range(3, 9), range(1, 9), ("se", "sf", "ue", "uf")):
        if precision + (kind[0] == "s") > bits:
            continue
        info, name = p3109(bits, precision, kind), f"binary{bits}p{precision}{kind}"
        values = gfloat.decode_ndarray(info, np.arange(1 << bits))
        assert np.array_equal(fpsim.decode(np.arange(1 << bits), name), values, equal_nan=True), name
        grid = np.append(np.unique(values[np.isfinite(values)]), 2 * info.max)
        x = np.concatenate([grid[:-1] + np.diff(grid) * share for share in (0, 0.25, 0.5, 0.75)])
        got = fpsim.decode(fpsim.encode(x, name, overflow="nonfinite"), name)
        assert np.array_equal(got, gfloat.round_ndarray(info, x), equal_nan=True), name
        checked += 1
    assert checked == 120


def test_seven_mantissa_bits_round_once_from_float32():
    assert fpsim.encode(np.float32(1 + 2**-8 + 2**-20), "binary8p8uf") == 0x81


def test_fixed_point_sums():
    largest = np.full(32, 0x7B)
    assert fpsim.fixed_dot(largest, largest, "e5m2", "e5m2", "fixed73.32") == 32 * 57344**2 << 32
    sixes, half = np.full(32, 7), np.array([1, 1, 1])
    assert fpsim.fixed_dot(sixes, sixes, "e2m1", "e2m1", "fixed13.2") == 32 * 36 * 4 - 8192
    assert fpsim.fixed_dot(sixes, sixes, "e2m1", "e2m1", "fixed13.2-saturate") == 4095
    ways = ("down", "toward-zero", "nearest-even")  # of -0.75 + 2 * 0.5, in halves
    assert [fpsim.fixed_dot(half, half + 8, "e2m1", "e2m1", f"fixed8.1-{way}", c=1) for way in ways] == [-1, 0, 0]
    scales = {"a_scales": [130], "b_scales": [126], "scale_format": "e8m0"}
    assert fpsim.fixed_dot(sixes, sixes, "e2m1", "e2m1", "fixed32.0", **scales) == 32 * 36 * 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fpsim.compute("add", 1, format="e5m2"), "takes 2 operands"),
        (lambda: fpsim.compute("mul", 1, 1, format="e5m2", out_format="f64"), "float64 can only"),
        (lambda: fpsim.compute("sqrt", 1, format="f16"), "arrays of that dtype"),
        (lambda: fpsim.compute("sqrt", 1, format="e5m2", flush="yes"), "flush policy"),
        (lambda: fpsim.get_format("binary8p8se"), "precision"),
        (lambda: fpsim.fixed_dot([0x7C], [1], "e5m2", "e5m2", "fixed32.0"), "no NaN or infinity"),
        (lambda: fpsim.fixed_dot([1], [1], "e5m2", "e5m2", "fixed8.0", c=128), "fit 8 signed bits"),
        (lambda: fastpath.encode(np.ones(1), "e5m2", rounding="odd"), "no kernels for rounding='odd'"),
        (lambda: fastpath.decode(np.ones(1, np.uint8), "binary8p3se"), "no kernels for binary8p3se"),
        (lambda: fastpath.dot([1], [1], "int8", "int8"), "no kernels for int8"),
        (lambda: fastpath.quantize(np.ones(32, np.float32), "mxint8"), "int8"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call()
