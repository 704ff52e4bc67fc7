"""Rows that release 0.1.0 wrote still verify. It gave these digests, of 20 rows from seed 3 without the comments."""

import hashlib
import json
import re
from pathlib import Path

import pytest

from fpsim.golden.rows.ids import parse_op
from fpsim.golden.rows.stream import FirstReleaseStream
from tests.bringup.support import CAST, text_of, verified

DIGESTS = json.loads((Path(__file__).with_name("files") / "row_digests.json").read_text())


def released(op):
    return re.sub(rb"//.*\n", b"", b"".join(FirstReleaseStream(parse_op(op), 20, 3).text(answers=True)))


def test_its_rows_can_be_made_again():
    assert {op: hashlib.sha256(released(op)).hexdigest()[:16] for op in DIGESTS} == DIGESTS


@pytest.mark.parametrize("op", ["quantize/f32/fp8-e5m2-row", "dequantize/mxfp4", "dot/e4m3fn/e5m2/hopper/k32/f16"])
def test_they_verify_without_a_header_and_are_said_to_be_older(op):
    text = released(op)
    outcome = verified(op, text, count=20, seed=3)
    assert (outcome.status, outcome.rows) == (0, text.count(b"\n"))
    assert any("earlier fpsim" in note for note in outcome.result.notes)
    assert verified(op, text[: text.rindex(b"\n", 0, -1) + 1], count=20, seed=3).status == 2


def test_under_todays_header_they_are_rows_that_went_missing():
    header = text_of(CAST, count=20, seed=3).partition(b"// case")[0]
    assert verified(CAST, header + released(CAST)).status == 2
