"""`fpsim verify` on a user's own rows, on rows in any order, and with expected failures."""

import random

import pytest

from fpsim.golden.rows.ids import parse_op
from fpsim.harness.runner.excuses import read_excuses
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
