"""`fpsim verify` on a user's own rows, on rows in any order, and with expected failures."""

import random

import numpy as np
import pytest

from fpsim.golden.rows.ids import parse_op
from fpsim.golden.rows.layout import render
from fpsim.harness.runner.excuses import Excuse, read_excuses
from tests.bringup.support import CAST, faults, text_of, through, verified

FLAGGED = "encode/f32/e5m2/nonfinite/flags"


def shuffled(op):
    rows = [line for line in text_of(op).splitlines(keepends=True) if not line.startswith(b"//")]
    random.Random(1).shuffle(rows)
    return rows


def test_rows_in_any_order_must_all_be_there():
    rows = shuffled(CAST)
    assert "--any-order" in verified(CAST, b"".join(rows)).result.errors[0].cause
    wrong = [row.replace(b"3f880001 39", b"3f880001 38") for row in rows]
    texts = rows, wrong, rows[1:], [*rows, rows[0]]
    assert [verified(CAST, b"".join(text), any_order=True).status for text in texts] == [0, 1, 2, 2]


def test_own_rows_are_judged_and_their_gaps_listed():
    outcome = verified("mul/e4m3fn/flags", b"38 40 40 00\n7E 7e 7F 05\n", own_stimulus=True)
    assert (outcome.status, outcome.rows) == (0, 2)
    assert "underflow" in outcome.missed["the exceptions"] and "overflow" not in outcome.missed["the exceptions"]
    assert "254 of 256 codes" in outcome.missed["a"]
    assert verified("mul/e4m3fn/flags", b"38 40 41 00\n", own_stimulus=True).status == 1
    assert verified("mul/e4m3fn/flags", b"// nothing\n", own_stimulus=True).status == 2


@pytest.mark.parametrize("op", [CAST, "quantize/f32/mxfp4", "dot/e2m1/e2m1/exact/e8m0-per-32/k32"])
def test_the_directed_rows_as_a_users_own_reach_every_corner(op):
    rows = shuffled(op)
    whole, few = (verified(op, b"".join(part), own_stimulus=True) for part in (rows, rows[:3]))
    assert (whole.status, whole.missed, few.status, bool(few.missed)) == (0, {}, 0, True)


def test_a_missing_underflow_is_seen_in_one_row():
    outcome = verified(FLAGGED, b"38600000 04 01\n", own_stimulus=True)
    assert (outcome.status, faults(outcome)) == (1, ["flags"])
    assert outcome.first[0].endswith("flags 01 (inexact), not 03 (inexact, underflow)")


def test_an_expected_failure_excuses_one_flag_and_must_occur(tmp_path):
    (path := tmp_path / "known.toml").write_text(
        '[[expected]]\ncase = "convert/f32/e5m2/*/*/flags/*/underflow-flag"\nreason = "an erratum"\n'
    )
    op, excuses = parse_op(FLAGGED), read_excuses(path)

    def without(bits):
        return through(
            FLAGGED, lambda rows: (r := op.answer(rows)) | {"flags": r["flags"] & 31 - bits}, excuses=excuses
        )

    assert [without(bits).status for bits in (2, 2 | 4, 0)] == [0, 1, 1]
    assert "remove the entry" in without(0).stale[0]


def test_max_errors_stops_early_but_never_on_what_may_pass():
    away = parse_op("add/e5m2/nearest-away").answer
    outcome = through("add/e5m2", away, max_errors=1)
    assert (outcome.status, outcome.rows) == (1, 1 << 14)
    with pytest.raises(ValueError, match="--max-errors"):
        through("add/e5m2", away, max_errors=1, fail_on="major")


def spoiled_blocks(name, odd, global_scale=0.01):
    """Eight blocks, of which the first holds `odd` and the last four get wrong codes."""
    op = parse_op(name)
    x = np.random.default_rng(0).normal(size=(8, op.lanes)).astype(np.float32)
    x[0, 3] = odd
    table = {"x": x, "global_scale": np.full((8, 1), global_scale, np.float32)}
    table |= op.answer(table)
    table["codes"][4:] ^= 4
    return verified(name, render([*op.inputs, *op.outputs], table), own_stimulus=True)


@pytest.mark.parametrize(("recipe", "odd"), [("mxfp4", np.inf), ("mxfp4:ocp", np.nan), ("nvfp4", 1e30)])
def test_one_extreme_row_lifts_no_law_from_the_others(recipe, odd):
    outcome = spoiled_blocks(f"quantize/f32/{recipe}", odd)
    assert (outcome.status, outcome.wrong) == (1, 4)


def test_own_rows_of_which_none_is_judged_do_not_pass():
    inverted = spoiled_blocks("quantize/f32/nvfp4", 1, global_scale=1000)
    nan = verified("dot/e4m3fn/e4m3fn/fixed32.8/k1/no-c", b"7f 38 12345678\n", own_stimulus=True)
    assert all("no row could be judged" in outcome.result.errors[0].cause for outcome in (inverted, nan))


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (b"38 40 UU\n38 40 40\n", 2),
        (b"38 40 40\n38 42 -1\n", 2),
        (b"a b out\n38 40 40\n12 tests were run\n", 0),
        (b"// op: multiply\n// seed: 0xbeef\n38 40 40\n", 0),
        (b"// op: add/e4m3fn\n38 40 40\n", 2),
    ],
)
def test_text_around_a_users_own_rows(text, status):
    assert verified("mul/e4m3fn", text, own_stimulus=True).status == status


def test_an_excuse_for_unknown_digits_covers_its_own_case_alone():
    cases = text_of(CAST).split(b"// case: ")
    excuses = [Excuse("known", "an erratum", f"{CAST}/{cases[1].split(b',')[0].decode()}")]

    def status(*undriven):
        parts = (case[:-3] + b"xx\n" if number in undriven else case for number, case in enumerate(cases))
        return verified(CAST, b"// case: ".join(parts), excuses=excuses).status

    assert [status(1), status(1, 3)] == [0, 1]


def test_an_excuse_for_a_longer_id_is_not_stale():
    op = "sqrt/e5m2/nearest-even/nonfinite"
    excuses = ([Excuse("known", "an erratum", f"{op}/{end}")] for end in ("flags/*/inexact-flag", "every-input"))
    assert [verified(op, text_of(op), excuses=one).status for one in excuses] == [0, 1]


def test_results_without_a_code_are_counted_and_fail_when_total():
    op = parse_op("sub/binary4p2ue/down")

    def device(where):
        return lambda rows: {"out": np.where(where(op.exact(rows).values)[:, None], 5, op.answer(rows)["out"])}

    negative = device(lambda exact: exact < 0)
    lenient = through(str(op), negative)
    assert lenient.status == 0 and f"{lenient.let_pass} let pass at the edges" in list(lenient.lines())[-1]
    assert through(str(op), negative, total=True).wrong == lenient.let_pass
    assert through(str(op), device(lambda exact: exact == 0)).status == 1


def test_a_bare_recipe_counts_what_it_lets_pass():
    quantizer, dequantizer = parse_op("quantize/f32/mxfp4"), parse_op("dequantize/mxfp4")

    def junk_when_tiny(rows):
        tiny = (np.abs(rows["x"]) < 2.0**-100).all(axis=1) & rows["x"].all(axis=1)
        return (right := quantizer.answer(rows)) | {"codes": np.where(tiny[:, None], 7, right["codes"])}

    def unsigned_zeros(rows):
        return {"values": dequantizer.answer(rows)["values"] + np.float32(0)}

    assert through(str(quantizer), junk_when_tiny).let_pass and through(str(dequantizer), unsigned_zeros).let_pass
    assert not through(str(quantizer), parse_op("quantize/f32/mxfp4:round-up").answer).let_pass
    with pytest.raises(ValueError, match="name it"):
        through(str(dequantizer), unsigned_zeros, total=True)
