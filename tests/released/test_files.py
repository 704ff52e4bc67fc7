"""Files of release 0.1.0 (c4d0d11) must open whole. That release wrote those in files/, or accepted them.

The manifest there is cut down to two entries, and case_ids.json lists the ids that its checks of `fpsim` offered.
"""

import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.golden.rows.ids import parse_op
from fpsim.golden.store import VectorSet
from fpsim.harness.core.results import Result
from fpsim.harness.ops import run_check
from fpsim.harness.ops.check import Check, Settings, matches
from fpsim.harness.runner.recorded.verify import verify
from fpsim.harness.sources.backend import Backend
from tests.suite.running import results, run

FILES = Path(__file__).with_name("files")
OLD = results(FILES)
(FINDING,) = OLD["findings"]


def test_results_merge_with_todays_and_their_replay_is_excused(tmp_path):
    replay = [*shlex.split(FINDING["replay"]), f"--expected-failures={FILES / 'expected.toml'}"]
    status, output = run(*replay, f"--report={tmp_path / 'new'}")
    assert (status, "fail: zero-collapse" in output, "does not reach the elements" in output) == (0, True, True), output
    assert run("fpsim", "report", FILES, tmp_path / "new", "--out", tmp_path)[0] == 0
    kept = [finding for finding in results(tmp_path)["findings"] if not finding["excused"]]
    assert [{key: finding[key] for key in FINDING} | {"backend": FINDING["backend"]} for finding in kept] == [FINDING]
    assert FINDING["sentence"] in (tmp_path / "index.html").read_text()
    assert run("fpsim", "report", "--diff", FILES, FILES)[0] == 0


def test_a_verdict_loads_with_its_finding():
    result = Result.from_json(OLD["verdicts"][0] | {"findings": [FINDING]})
    assert (result.passed, result.findings[0].cases) == (False, FINDING["cases"])


@pytest.mark.parametrize(
    ("name", "op"),
    [("decode_e2m1_f32.hex", "decode/e2m1"), ("encode_f32_e2m1.hex", "encode/f32/e2m1/nearest-even/saturate")],
)
def test_hex_rows_verify(name, op):
    text = (FILES / name).read_bytes()
    outcome = verify(parse_op(op), [text], name, count=None, seed=None)
    assert outcome.status == 0, outcome.lines()
    assert f"{sum(not line.startswith(b'//') for line in text.splitlines())} rows" in " ".join(outcome.lines())
    spoiled = text.replace(b"3f800000\n", b"3f800001\n").replace(b"3f400000 2\n", b"3f400000 1\n")
    assert verify(parse_op(op), [spoiled], name, count=None, seed=None).status == 1


def test_vectors_load_and_hold():
    vectors = VectorSet(FILES / "vectors")
    (case,) = vectors.cases("decode", "e2m1")
    assert fpsim.decode(case.inputs["codes"], "e2m1").tobytes() == case.variants[0].outputs["values"].tobytes()
    for case in vectors.cases("fake_quantize", "nvfp4"):
        for variant in case.variants:
            got = fpsim.fake_quantize(case.inputs["x"], variant.options["recipe"])
            assert np.array_equal(got, variant.outputs["values"])


CASE_IDS = json.loads((FILES / "case_ids.json").read_text())


@pytest.mark.parametrize("check", CASE_IDS)
def test_case_ids_still_select_cases(monkeypatch, check):
    """The cases are only listed. Some are offered only to a total backend, or to one with swizzled scales."""
    offered = set()
    monkeypatch.setattr(Check, "wants", lambda self, case: offered.add(case) or case == check)
    for declared in ({}, {"TOTAL": True, "LAYOUT": "swizzled"}):
        module = SimpleNamespace(**vars(fpsim) | declared)
        run_check(Backend.of(lambda module=module: module), *check.split("/"), Settings(("none",), examples=1))
    ids = [f"{check}/{name}" for name in CASE_IDS[check]]
    assert [old for old in ids if old not in offered and not any(matches(old, case) for case in offered)] == []
