"""Integer and bit instructions, against the PTX ISA's definitions worked out on Python's integers, bit by bit."""

import operator
from fractions import Fraction
from math import trunc

import pytest

from tests.emulator.support import check, check_halves, execute, integers, rows_of, spelled, width

INTEGERS = "s16 u16 s32 u32 s64 u64"
COUNTS = [0, 1, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256 + 3, 2**32 - 1]
PLAIN = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul.lo": lambda a, b: a * b,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": lambda a, b: trunc(Fraction(a, b)) if b else None,
    "rem": lambda a, b: a - b * trunc(Fraction(a, b)) if b else None,
    "min": lambda a, b: min(a, b),
    "max": lambda a, b: max(a, b),
    "abs": lambda a: abs(a),
    "neg": lambda a: -a,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "not": lambda a: ~a,
    "mov": lambda a: a,
}


def from_bits(bits):
    return sum(bit << place for place, bit in enumerate(bits))


@pytest.mark.parametrize(
    "opcode",
    spelled("add sub mul.lo mad.lo div rem min max", INTEGERS)
    + spelled("abs neg", "s16 s32 s64")
    + spelled("add min max", "s16x2 u16x2")
    + spelled("and or xor not mov", "pred b16 b32 b64")
    + spelled("mov", f"{INTEGERS} f32 f64"),
)
def test_arithmetic_and_logic(opcode):
    name, _, kind = opcode.rpartition(".")
    operands = [integers(kind.removesuffix("x2"))] * PLAIN[name].__code__.co_argcount
    check_halves(opcode, kind, rows_of(*operands, most=600), PLAIN[name])


@pytest.mark.parametrize("opcode", spelled("mul mad", "hi", INTEGERS) + spelled("mul mad", "wide", "s16 u16 s32 u32"))
def test_the_rest_of_a_product(opcode):
    name, part, kind = opcode.split(".")
    result, shift = (kind, width(kind)) if part == "hi" else (f"{kind[0]}{2 * width(kind)}", 0)
    kinds = [kind, kind, result][: 3 if name == "mad" else 2]
    check(opcode, result, kinds, rows_of(*map(integers, kinds)), lambda a, b, c=0: (a * b >> shift) + c)


@pytest.mark.parametrize("opcode", spelled("shl", "b16 b32 b64") + spelled("shr", f"b16 b32 b64 {INTEGERS}"))
def test_shifts_clamp_their_count(opcode):
    kind, shift = opcode[4:], operator.lshift if opcode.startswith("shl") else operator.rshift
    check(opcode, kind, [kind, "u32"], rows_of(integers(kind), COUNTS), lambda a, n: shift(a, min(n, width(kind))))


@pytest.mark.parametrize("opcode", spelled("shf", "l r", "wrap clamp", "b32"))
def test_funnel_shifts(opcode):
    def meaning(a, b, c):
        n = min(c, 32) if "clamp" in opcode else c & 31
        return b << n | a >> 32 - n if ".l." in opcode else b << 32 - n | a >> n

    check(opcode, "b32", ["b32"] * 3, rows_of(integers("b32"), integers("b32"), COUNTS), meaning)


@pytest.mark.parametrize("opcode", spelled("bfe", "s32 u32 s64 u64"))
def test_extracting_a_field(opcode):
    kind, top = opcode[4:], width(opcode[4:]) - 1

    def meaning(a, b, c):
        start, length = b & 255, c & 255
        sign = a >> min(start + length - 1, top) & 1 if kind[0] == "s" and length else 0
        return from_bits(a >> start + i & 1 if i < length and start + i <= top else sign for i in range(top + 1))

    check(opcode, kind, [kind, "u32", "u32"], rows_of(integers(kind), COUNTS, COUNTS, most=1000), meaning)


@pytest.mark.parametrize("opcode", spelled("bfi", "b32 b64"))
def test_inserting_a_field(opcode):
    kind = opcode[4:]

    def meaning(a, b, c, e):
        start, length = c & 255, e & 255
        return from_bits((a >> i - start if 0 <= i - start < length else b >> i) & 1 for i in range(width(kind)))

    rows = rows_of(integers(kind), integers(kind), COUNTS, COUNTS, most=1000)
    check(opcode, kind, [kind, kind, "u32", "u32"], rows, meaning)


@pytest.mark.parametrize(
    "opcode", spelled("popc clz brev", "b32 b64") + spelled("bfind", "- shiftamt", "s32 u32 s64 u64")
)
def test_counting_bits(opcode):
    name, kind = opcode.split(".")[0], opcode[-3:]

    def find(a):
        place = (~a if a < 0 else a).bit_length() - 1
        return width(kind) - 1 - place if "shiftamt" in opcode and place >= 0 else place

    meaning = {
        "popc": int.bit_count,
        "clz": lambda a: width(kind) - a.bit_length(),
        "brev": lambda a: int(f"{a:0{width(kind)}b}"[::-1], 2),
        "bfind": find,
    }[name]
    check(opcode, kind if name == "brev" else "u32", [kind], rows_of(integers(kind)), meaning)


@pytest.mark.parametrize("opcode", ["prmt.b32"])
@pytest.mark.parametrize("constant", [None, 0x3210, 0x7531, 0x0C4F, 0xBA98])
def test_permuting_bytes(opcode, constant):
    def meaning(a, b, c):
        source, picked = (b << 32 | a).to_bytes(8, "little"), []
        for nibble in ((constant or c) >> 4 * place & 15 for place in range(4)):
            picked.append(255 * (source[nibble & 7] >> 7) if nibble & 8 else source[nibble & 7])
        return int.from_bytes(picked, "little")

    rows = rows_of([0x80FF017F, 0x12C456E8], [0x9A3BDC5D, 0x61F273A4], range(0, 2**20, 1031))
    check(opcode, "b32", ["b32"] * 3, rows, meaning, f"d, a, b, {constant or 'c'}")


@pytest.mark.parametrize("opcode", ["lop3.b32"])
@pytest.mark.parametrize(
    "meaning", [lambda a, b, c: a & b | ~c, lambda a, b, c: a ^ b ^ c, lambda a, b, c: (a | ~b) & c & ~a]
)
def test_a_truth_table(opcode, meaning):
    table = meaning(0xF0, 0xCC, 0xAA) & 255  # as the ISA derives it
    check(opcode, "b32", ["b32"] * 3, rows_of(*[integers("b32")] * 3), meaning, f"d, a, b, c, {table}")


@pytest.mark.parametrize("opcode", spelled("selp", f"b16 b32 b64 f32 f64 {INTEGERS}"))
def test_selecting(opcode):
    kinds = [opcode[5:], opcode[5:], "pred"]
    check(opcode, kinds[0], kinds, rows_of(*map(integers, kinds)), lambda a, b, c: a if c else b)


@pytest.mark.parametrize(("kind", "part", "count"), [("b32", "b16", 2), ("b32", "b8", 4), ("b64", "b32", 2)])
def test_packing_puts_the_first_part_lowest(kind, part, count):
    names, whole = "abce"[:count], integers(kind)
    parts = [[number >> width(part) * place & 2 ** width(part) - 1 for number in whole] for place in range(count)]
    listed = "{" + ", ".join(names) + "}"
    assert execute(f"mov.{kind} {listed}, d", dict.fromkeys(names, part), {"d": (kind, whole)}) == parts
    operands = {name: (part, values) for name, values in zip(names, parts, strict=True)}
    assert execute(f"mov.{kind} d, {listed}", {"d": kind}, operands) == [whole]


@pytest.mark.parametrize(
    ("kind", "text", "bits"),
    [
        ("s32", "-1", 0xFFFFFFFF),
        ("u32", "0x1FU", 31),
        ("u16", "0b101", 5),
        ("u64", "-9223372036854775808", 2**63),
        ("f32", "0f3F800001", 0x3F800001),
        ("f32", "1.5", 0x3FC00000),
        ("f32", "0d3FF8000000000001", 0x3FC00000),
        ("f64", "0d3FF0000000000001", 0x3FF0000000000001),
        ("pred", "-1", 1),
    ],
)
def test_literals(kind, text, bits):
    assert execute(f"mov.{kind} d, {text}", {"d": kind}, {"a": ("b32", [0])}) == [[bits]]
