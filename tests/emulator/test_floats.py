"""Floating-point arithmetic against MPFR, and comparisons against Python's, with the PTX ISA's modifiers."""

import operator
from math import copysign, inf, isfinite, isinf, isnan, ulp

import gmpy2
import ml_dtypes
import numpy as np
import pytest

from fpsim.emulator import ROUNDINGS
from tests.emulator.support import (
    FLOATS,
    MODES,
    check,
    check_halves,
    clamp,
    execute,
    floats,
    flushed,
    integers,
    launch,
    rounded,
    rows_of,
    spelled,
    to_bits,
    to_float,
    width,
)

ALL_MODES = " ".join(MODES)
ARITIES = {"fma": 3, "mad": 3, "rcp": 1, "sqrt": 1}


def parts(opcode):
    words = opcode.split(".")
    return words, words[-1], words[-1].removesuffix("x2")


def nearly_tied(kind):
    """Products that are ties, under addends too small for a float64 sum to keep; and products that nearly cancel."""
    places = ml_dtypes.finfo(FLOATS[kind]).nmant
    one, sign = to_bits(1, kind), 2 ** (width(kind) - 1)
    rows = [(one + odd, to_bits(1.5, kind), addend) for odd in (1, 3) for addend in (0, 1, sign | 1)]
    return [*rows, (one + 1, one + 1, sign | one + 2), (one + 1, one - 2, sign | one), (one + 1, 1 << places - 1, 1)]


@pytest.mark.parametrize(
    "opcode",
    spelled("add sub mul", f"- {ALL_MODES}", "- ftz", "f32")
    + spelled("fma div rcp sqrt", ALL_MODES, "- ftz", "f32")
    + spelled("add sub mul fma", "rn", "- ftz sat", "f16 f16x2")
    + spelled("add sub mul fma", "rn", "bf16 bf16x2 f32x2 sat.f32")
    + spelled("add sub mul fma mad div rcp sqrt", "rn", "f64")
    + spelled("fma.rn.relu", "f16 bf16x2")
    + spelled("mad", "rn rz", "f32"),
)
def test_arithmetic_rounds_once(opcode):
    words, kind, scalar = parts(opcode)
    name, mode, flush = words[0], next((word for word in words if word in MODES), "rn"), "ftz" in words

    def meaning(*bits):
        numbers = [1.0] * (name == "rcp") + [to_float(each, scalar, flush) for each in bits]
        result = rounded({"mad": "fma", "rcp": "div"}.get(name, name), numbers, scalar, mode)
        return to_bits(clamp(flushed(result, scalar) if flush else result, words), scalar)

    arity = ARITIES.get(name, 2)
    rows = rows_of(*[floats(scalar)] * arity, most=300) + (nearly_tied(scalar) if arity == 3 else [])
    check_halves(opcode, kind, rows, meaning)


@pytest.mark.parametrize("opcode", spelled("abs neg", "f32 ftz.f32 f64 f16 f16x2 bf16 bf16x2"))
def test_changing_a_sign(opcode):
    words, kind, scalar = parts(opcode)
    change = getattr(operator, words[0])
    rows = [(bits,) for bits in floats(scalar) if not isnan(to_float(bits, scalar))]  # the ISA leaves NaN open
    check_halves(opcode, kind, rows, lambda a: to_bits(change(to_float(a, scalar, "ftz" in words)), scalar))


@pytest.mark.parametrize("opcode", spelled("copysign", "f32 f64"))
def test_copysign_takes_the_sign_of_its_first_operand(opcode):
    kind = opcode[-3:]
    sign = 2 ** (width(kind) - 1)
    check(opcode, kind, [kind] * 2, rows_of(floats(kind), floats(kind)), lambda a, b: a // sign * sign + b % sign)


@pytest.mark.parametrize(
    "opcode",
    spelled("min max", "- NaN", "- xorsign.abs", "f32 f16 bf16x2")
    + spelled("min max", "ftz.f32 ftz.NaN.f16x2 bf16 f64"),
)
def test_extremes(opcode):
    words, kind, scalar = parts(opcode)

    def meaning(*bits):
        a, b = (to_float(each, scalar, "ftz" in words) for each in bits)
        numbers = [abs(each) if "abs" in words else each for each in (a, b) if not isnan(each)]
        if len(numbers) < (2 if "NaN" in words else 1):
            return to_bits(np.nan, scalar)
        best = {"min": min, "max": max}[words[0]](numbers, key=lambda each: (each, copysign(1, each)))
        if "xorsign" in words:
            best = copysign(best, -((bits[0] ^ bits[1]) >> width(scalar) - 1))
        return to_bits(best, scalar)

    check_halves(opcode, kind, rows_of(floats(scalar), floats(scalar), most=1500), meaning)


@pytest.mark.parametrize("opcode", spelled("min max", "- abs", "f32"))
def test_the_extreme_of_three(opcode):
    values = [to_bits(number, "f32") for number in (-3, -0.5, 1, 2, inf)]
    pick, change = {"min": min, "max": max}[opcode[:3]], abs if "abs" in opcode else float

    def meaning(*bits):
        return to_bits(pick(change(to_float(each, "f32")) for each in bits), "f32")

    check(opcode, "f32", ["f32"] * 3, rows_of(values, values, values), meaning)


def holds(words, scalar, a, b):
    relation = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(words[1], words[1])
    if scalar in FLOATS:
        a, b = (to_float(each, scalar, "ftz" in words) for each in (a, b))
        if isnan(a) or isnan(b):
            return relation == "nan" or relation.endswith("u")
    return relation == "num" if relation in ("num", "nan") else getattr(operator, relation[:2])(a, b)


def compared(scalar):
    values = floats(scalar) if scalar in FLOATS else integers(scalar)
    return rows_of(values, values, most=200) + [(each, each) for each in values] + [(values[0], values[1])]


@pytest.mark.parametrize(
    "opcode",
    spelled("setp", "eq ne lt le gt ge", "s16 u16 s32 u32 s64 u64 f32 f64 f16 bf16")
    + spelled("setp", "equ neu ltu leu gtu geu num nan", "f32 bf16")
    + spelled("setp", "lo ls hi hs", "u32")
    + spelled("setp", "eq ne", "b16 b32 b64 ftz.f32"),
)
def test_comparisons(opcode):
    words, kind, _ = parts(opcode)
    check(opcode, "pred", [kind] * 2, compared(kind), lambda a, b: holds(words, kind, a, b))


@pytest.mark.parametrize("opcode", spelled("setp.lt", "and or xor", "s32"))
def test_a_comparison_and_its_opposite_join_a_predicate(opcode):
    logic = getattr(operator, {"and": "and_", "or": "or_"}.get(opcode.split(".")[2], "xor"))
    a, b, c = zip(*(rows := rows_of([-1, 1], [0], [0, 1])), strict=True)
    operands = {"a": ("s32", a), "b": ("s32", b), "c": ("pred", c)}
    got = execute(f"{opcode} d|e, a, b, !c", {"d": "pred", "e": "pred"}, operands)
    assert got == [[logic(a < b, not c) for a, b, c in rows], [logic(a >= b, not c) for a, b, c in rows]]


def test_a_comparison_of_pairs_gives_the_lower_half_first():
    operands = {"a": ("b32", [0x3C00_4000, 0x4000_3C00]), "b": ("b32", [0x3E00_3E00] * 2)}
    assert execute("setp.lt.f16x2 d|e, a, b", {"d": "pred", "e": "pred"}, operands) == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    "opcode", spelled("set", "lt neu", "u32.f32 s32.f64 f32.f32 u16.f16 bf16.f32 f16x2.f16x2 u32.bf16x2")
)
def test_a_comparison_as_a_number(opcode):
    words, kind, scalar = parts(opcode)
    result = words[-2].removesuffix("x2")
    true = to_bits(1, result) if result in FLOATS else -1
    check_halves(opcode, kind, compared(scalar), lambda a, b: true * holds(words, scalar, a, b), words[-2])


@pytest.mark.parametrize("opcode", spelled("testp", "finite infinite number notanumber normal subnormal", "f32 f64"))
def test_classes(opcode):
    _, name, kind = opcode.split(".")

    def meaning(bits):
        x = to_float(bits, kind)
        subnormal = x != 0 and flushed(x, kind) == 0
        classes = {"finite": isfinite(x), "infinite": isinf(x), "number": not isnan(x), "notanumber": isnan(x)}
        return (classes | {"normal": isfinite(x) and not subnormal, "subnormal": subnormal})[name]

    check(opcode, "pred", [kind], rows_of(floats(kind)), meaning)


def last_place(y):
    return ulp(y) * 2**29


# Each one's function in MPFR, and the error that the ISA allows in a result y.
APPROXIMATE = {
    "div.full.f32": ("div", lambda y: 2 * last_place(y)),
    "div.approx.f32": ("div", lambda y: 2 * last_place(y)),
    "rcp.approx.ftz.f32": ("rcp", last_place),
    "sqrt.approx.f32": ("sqrt", lambda y: 2**-23 * y),
    "rsqrt.approx.f32": ("rec_sqrt", lambda y: 2**-22.9 * y),
    "ex2.approx.f32": ("exp2", lambda y: 2 * last_place(y)),
    "ex2.approx.f16": ("exp2", lambda y: 2**-9.9 * y),
    "ex2.approx.ftz.bf16": ("exp2", lambda y: 2**-7 * y),
    "lg2.approx.f32": ("log2", lambda y: 2**-22 * max(y, 1)),
    "sin.approx.f32": ("sin", lambda y: 2**-20.5),
    "cos.approx.f32": ("cos", lambda y: 2**-20.5),
    "tanh.approx.f32": ("tanh", lambda y: 2**-11 * y),
    "tanh.approx.f16": ("tanh", lambda y: 2**-10.987),
    "tanh.approx.bf16": ("tanh", lambda y: 2**-8),
}


@pytest.mark.parametrize("opcode", list(APPROXIMATE))
def test_approximations_reach_both_ends_of_their_bound_and_stay_inside(opcode):
    (function, bound), kind = APPROXIMATE[opcode], opcode.rpartition(".")[2]
    columns = np.random.default_rng(3).uniform(0.1, 3, (1 + (function == "div"), 200)).astype(FLOATS[kind])
    operands = {name: (kind, [to_bits(float(x), kind) for x in xs]) for name, xs in zip("ab", columns, strict=False)}
    rows = [[1.0] * (function == "rcp") + row for row in columns.T.astype(float).tolist()]
    function = "div" if function == "rcp" else function
    exact = np.array([rounded(function, row, "f64") for row in rows])
    allowed = np.array([bound(abs(y)) for y in exact])
    got = {}
    for rounding in ROUNDINGS:
        (bits,) = execute(f"{opcode} d, {', '.join(operands)}", {"d": kind}, operands, rounding)
        got[rounding] = np.array([to_float(each, kind) for each in bits])
        assert (abs(got[rounding] - exact) <= allowed).all()
    assert got["nearest"].tolist() == [rounded(function, row, kind) for row in rows]
    assert ((exact - got["low"]) / allowed).max() > 0.9 < ((got["high"] - exact) / allowed).max()
    assert (got["scattered"] < exact).any() and (got["scattered"] > exact).any()


@pytest.mark.parametrize(
    ("opcode", "operands", "result"),
    [
        ("div.full.f32", (1, 0), inf),
        ("div.full.f32", (0, 0), np.nan),
        ("div.full.f32", (2.0**127, 2.0**127), 1),
        ("div.approx.f32", (2.0**127, 2.0**127), 0),
        ("div.approx.f32", (inf, 2.0**127), np.nan),
        ("rcp.approx.ftz.f32", (-(2.0**-127),), -inf),
        ("rsqrt.approx.f32", (-1,), np.nan),
        ("ex2.approx.f32", (-inf,), 0),
        ("ex2.approx.f32", (-127,), 2.0**-127),
        ("ex2.approx.ftz.f32", (-127,), 0),
        ("lg2.approx.f32", (0,), -inf),
        ("tanh.approx.f32", (inf,), 1),
    ],
)
def test_special_operands_of_approximations_do_not_depend_on_the_rounding(opcode, operands, result):
    given = {name: ("f32", [to_bits(x, "f32")]) for name, x in zip("ab", operands, strict=False)}
    for rounding in ROUNDINGS:
        assert execute(f"{opcode} d, {', '.join(given)}", {"d": "f32"}, given, rounding) == [[to_bits(result, "f32")]]


@pytest.mark.parametrize(("sum_", "sign"), [("add.f32 r3, r2, 0fBF800000", 1), ("sub.f32 r3, 0f3F800000, r2", -1)])
@pytest.mark.parametrize("rounding", ["", ".rn"])
def test_a_product_that_names_no_rounding_may_be_fused(sum_, sign, rounding):
    x = np.float32(1 + 2**-12)
    apart, together = sign * (x * x - 1), sign * float(gmpy2.fma(float(x), float(x), -1))
    assert apart != together
    for how, expected in (("nearest", apart), ("high", apart if rounding else together)):
        cell = np.array([x])
        body = f"ld.f32 r1, [p0]; mul{rounding}.f32 r2, r1, r1; mov.b32 r1, 0; {sum_}; st.f32 [p0], r3;"
        emulation = launch(body, cell, block=1, rounding=how)
        assert (cell[0], bool(emulation.approximate)) == (expected, not rounding)
