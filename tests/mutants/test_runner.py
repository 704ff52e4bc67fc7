"""What counts as a kill, and what the runner writes."""

import json

import pytest

from mutants import report, scoring
from mutants.__main__ import main
from mutants.oracle.judge import Ruling
from mutants.population import Mutant
from mutants.suite import Check

MUTANT = Mutant("fp8_row_quantize", 12, 10, "NumberReplacer", 0, 0)
WITNESS = {"shape": [70001, 32], "dtype": "float16", "data": "gaussian", "options": {}}
SCALES = {"dtype": "e4m3fn", "shape": [2], "hex": "7e 38", "values": "448 1"}
FINDING = {"fault": "ragged", "sentence": "The tail is lost.", "case": "quantize/tail", "got": {"scales": SCALES}}
KILLED = Check(1, ["fail"], [FINDING], [], 1.0, "")
PASSED = Check(0, ["exact"], [], [], 1.0, "")


@pytest.mark.parametrize(
    ("status", "verdicts", "verdict"),
    [
        (1, ["unsupported", "fail"], "killed"),
        (1, ["error"], "killed"),
        (0, ["lawful"], "passed"),
        (1, ["unsupported"], "no-verdict"),
        (2, [], "no-verdict"),
        (None, ["fail"], "no-verdict"),
    ],
)
def test_only_a_failing_verdict_kills(status, verdicts, verdict):
    assert Check(status, verdicts, [], [], 1.0, "").verdict == verdict


def results(killed, survived):
    small, large = Ruling("raises", "IndexError", WITNESS), Ruling("wrong-values", "block scale", WITNESS, True)
    mutants = [scoring.record(MUTANT, small, KILLED)] * killed + [scoring.record(MUTANT, large, PASSED)] * survived
    return {"seed": 1, "population": 999, "mutants": [*mutants, scoring.record(MUTANT, Ruling("harmless"), KILLED)]}


@pytest.mark.parametrize(("killed", "status"), [(99, 0), (98, 1)])
def test_the_exit_status_follows_the_score(tmp_path, monkeypatch, killed, status):
    monkeypatch.setattr(scoring, "score", lambda *arguments: results(killed, 1))
    assert main(["--report", str(tmp_path), "--kernel=nvfp4_quantize"]) == status
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mutants.json", "mutants.md"]


def test_the_page_scores_large_shapes_apart_and_lists_the_rest():
    table, survivors, harmless = report.page(results(3, 1)).split("## ")
    assert "| All | 3 of 4 (75.0%) | 0 of 1 (0.0%) | 3 of 3 (100.0%) |" in table
    assert "| Need a large shape | 0 of 1 (0.0%) |" in table
    assert "`FP8_MAX = 448.0` became `FP8_MAX = 449.0`" in survivors
    assert "ragged in quantize/tail" in harmless


def test_findings_are_read_beside_their_mutation(tmp_path, capsys):
    (tmp_path / "mutants.json").write_text(json.dumps(results(3, 1)))
    assert main(["--report", str(tmp_path), "--read", "2"]) == 0
    printed = capsys.readouterr().out
    assert [printed.count(text) for text in ("+FP8_MAX = 449.0", "70001x32", "The tail is lost.")] == [2, 2, 2]
    assert "scales = 448 1  [e4m3fn, shape [2]]" in printed


def test_an_unwritable_report_is_refused_first(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "score", lambda *arguments: pytest.fail("it began to score"))
    (tmp_path / "file").touch()
    assert main(["--report", str(tmp_path / "file")]) == 2


@pytest.mark.slow
def test_a_whole_run_scores_as_many_as_were_asked_for(tmp_path):
    status = main(["--count=2", "--jobs=1", "--kernel=mxfp4_dequantize", f"--report={tmp_path}"])
    written = json.loads((tmp_path / "mutants.json").read_text())
    verdicts = [mutant["verdict"] for mutant in report.really_wrong(written)]
    assert len(verdicts) == 2 and set(verdicts) <= {"killed", "passed"}
    assert status == ("passed" in verdicts)
