"""Units that are wrong only at one end of a range, on the directed rows alone."""

import math
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

from fpsim.golden.rows.ids import parse_op
from fpsim.harness.ops import checks_of, run_check
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.rows.device import row_backend
from tests.bringup.support import CAST, faults, through

MXFP4 = "dot/e2m1/e2m1/exact/e8m0-per-32/k32"
DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


def wrapped(x, bits):
    return (x + (1 << (bits - 1))) % (1 << bits) - (1 << (bits - 1))


def odd_sum(term, c):
    """Rounded to odd, so that float32 then rounds it as it would the exact sum."""
    total = term + c
    if math.isfinite(total) and (lost := Fraction(term) + Fraction(c) - Fraction(total)):
        return total if np.float64(total).view(np.int64) & 1 else math.nextafter(total, math.copysign(math.inf, lost))
    return total


@np.errstate(all="ignore")
def mxfp4_unit(rows, sum_bits=14, scale_bits=9, add=odd_sum, finish=np.asarray):
    sums = wrapped((DOUBLED[rows["a"]] * DOUBLED[rows["b"]]).sum(axis=1), sum_bits)
    a, b = (rows[name].ravel().astype(int) for name in ("a_scales", "b_scales"))
    terms = np.where((a == 255) | (b == 255), np.nan, np.ldexp(sums, wrapped(a + b - 254, scale_bits) - 2))
    return {"out": finish(np.array(list(map(add, terms.tolist(), rows["c"].ravel().tolist())), np.float32))[:, None]}


@pytest.mark.parametrize(
    ("flaw", "expected"),
    [
        ({}, []),
        ({"sum_bits": 13}, ["overflow"]),
        ({"scale_bits": 8}, ["scale-misapplied"]),
        ({"finish": lambda x: np.where(np.abs(x) < 2.0**-126, 0 * x, x)}, ["subnormal"]),
        ({"add": lambda term, c: 0 if 2**128 <= abs(term) < math.inf > abs(c) else odd_sum(term, c)}, ["overflow"]),
    ],
)
def test_verify_and_check_both_name_a_width_that_is_cut(flaw, expected):
    unit = partial(mxfp4_unit, **flaw)
    outcome = through(MXFP4, unit)
    assert (outcome.status, faults(outcome)) == (len(expected), expected)
    backend = Backend.of(lambda: row_backend([parse_op(MXFP4)], lambda _, rows: unit(rows)))
    assert ("dot", "exact") in checks_of(backend.declared)
    assert faults(run_check(backend, "dot", "exact")) == expected


def test_an_addend_far_under_a_tie_must_break_it():
    op = parse_op("dot/e5m2/e5m2/exact/k4")
    outcome = through(str(op), lambda rows: op.answer(rows | {"c": np.where(abs(rows["c"]) < 1e-36, 0, rows["c"])}))
    assert any(case.endswith("addend-sticky") for finding in outcome.result.findings for case in finding.cases)


def test_a_fixed_point_accumulator_that_is_one_bit_short():
    right, short = (parse_op(f"dot/int8/int8/fixed{bits}.12/k32/no-c") for bits in (21, 20))
    outcome = through(str(right), lambda rows: {"out": right.stored(short.steps(short.answer(rows)["out"]))})
    assert [finding.sentence for finding in outcome.result.findings] == ["The accumulator has 20 bits, not 21."]


def test_a_cast_that_takes_one_binade_for_another():
    def device(rows):
        x = rows["x"].view(np.uint32)
        return parse_op(CAST).answer({"x": np.where(x >> 23 == 56, x | 64 << 23, x).view(np.float32)})

    assert through(CAST, device).status == 1


@pytest.mark.parametrize("op", ["quantize/f32/mxfp4:ocp", "quantize/f32/nvfp4"])
def test_a_quantizer_that_gets_one_scale_wrong(op):
    def device(rows):
        right = parse_op(op).answer(rows)
        return right | {"scale": np.where(right["scale"] == 0x4B, np.uint8(0x4F), right["scale"])}

    assert through(op, device).status == 1


def test_a_dequantizer_that_misreads_one_scale():
    op = parse_op("dequantize/mxfp4")
    assert through(str(op), lambda rows: op.answer(rows | {"scale": rows["scale"] + (rows["scale"] == 77)})).status == 1


def test_flushing_frees_the_sign_of_flushed_results_alone():
    op = parse_op("dot/e4m3fn/e4m3fn/exact/k4/ftz")

    def negative_zeros(rows):
        out = op.answer(rows)["out"]
        return {"out": np.where(out == 0, -np.zeros_like(out), out)}

    assert [through(str(op), device).status for device in (op.answer, negative_zeros)] == [0, 1]


def test_edge_rows_that_differ_are_noted_and_fail_when_total():
    op = parse_op("quantize/f32/mxfp4:ocp")

    def device(rows):
        right = op.answer(rows)
        return right | {"scale": right["scale"] + (right["scale"] == 15)}

    lenient = through(str(op), device)
    assert lenient.status == 0 and "--total fails them" in lenient.result.notes[0]
    assert [through(str(op), unit, total=True).status for unit in (device, op.answer)] == [1, 0]


def test_mxint8_is_in_twos_complement():
    op = parse_op("quantize/f32/mxint8")
    assert op.answer({"x": np.resize(np.float32([-3, 1]), (1, 32))})["codes"][0, :2].tolist() == [0xA0, 0x20]
    assert through(str(op), parse_op(f"{op}:round-up").answer).status == 0

    def sign_and_magnitude(rows):
        codes = (right := op.answer(rows))["codes"]
        return right | {"codes": np.where(codes > 127, -codes | 128, codes)}

    assert faults(through(str(op), sign_and_magnitude)) == ["wrong-format"]
