"""Reading, merging and comparing results."""

import copy
import json

import pytest

from fpsim.harness.report import document
from fpsim.harness.report.changes import changes
from fpsim.harness.report.document import read_results
from fpsim.harness.report.merging import merge
from fpsim.harness.report.writing import write_results
from tests.report.support import fpsim_command


def names(merged):
    return [backend["name"] for backend in merged["backends"]]


def only(results, operation):
    kept = {key: [item for item in results[key] if item["operation"] == operation] for key in ("verdicts", "findings")}
    return results | kept


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, bad, encoding):
    (tmp_path / "results.json").write_text(json.dumps(bad, indent=1), encoding, newline="\r\n")
    assert read_results(tmp_path) == bad


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda d: d.pop("schema_version"), "no schema_version"),
        (lambda d: d.update(schema_version=2), "schema_version is 2, and this release reads 1"),
        (lambda d: d["findings"][0].pop("replay"), r"findings\[0\], 'replay' is a required"),
        (lambda d: d["verdicts"][0].update(checked="9"), r"verdicts\[0\].checked, '9' is not of type 'integer'"),
        (lambda d: d["verdicts"][0].update(verdict="fine"), "'fine' is not one of"),
        (lambda d: d["backends"].clear(), "not among its backends"),
        (lambda d: d["backends"].append(d["backends"][0]), "listed twice"),
        (lambda d: d["verdicts"].pop(), "has no verdict"),
        (
            lambda d: d["verdicts"][1]["observed"].update(error_by_magnitude=[[0, "a", 0]]),
            "error_by_magnitude.*'a' is not of type",
        ),
        (lambda d: d["verdicts"][1]["observed"].update(error_by_magnitude=[[0, float("nan"), 0]]), "NaN is not JSON"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, bad, spoil, cause):
    spoil(bad)
    (tmp_path / "results.json").write_text(json.dumps(bad))
    with pytest.raises(ValueError, match=f"cannot read results from .*{cause}"):
        read_results(tmp_path)


def test_what_is_not_a_results_file_is_refused(tmp_path, good, monkeypatch):
    for text in ("", "[]", "{", "[" * 100_000):
        (tmp_path / "other.json").write_text(text)
        with pytest.raises(ValueError, match="cannot read results"):
            read_results(tmp_path / "other.json")
    with pytest.raises(ValueError, match="No such file"):
        read_results(tmp_path)
    monkeypatch.setattr(document, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="larger than"):
        read_results(write_results(tmp_path, good))


def test_parts_of_one_run_join(bad):
    merged = merge([only(bad, "encode"), only(bad, "quantize"), bad])
    assert names(merged) == ["kernel"]
    assert (merged["verdicts"], merged["findings"]) == (bad["verdicts"], bad["findings"])


def test_machines_and_versions_keep_their_own_rows(good):
    arm, newer = copy.deepcopy(good) | {"device": "Linux aarch64"}, copy.deepcopy(good)
    good["device"] = newer["device"] = "Linux x86_64"
    newer["backends"][0]["versions"]["kernel"] = "2.0"
    assert names(merge([good, arm, newer])) == [
        "kernel (Linux x86_64, kernel 1.0)",
        "kernel (Linux aarch64)",
        "kernel (Linux x86_64, kernel 2.0)",
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_a_pass_never_hides_a_failure(good, bad, order):
    merged = merge([good, bad][::order])
    assert names(merged) == ["kernel", "kernel #2"]
    assert [f["sentence"] for f in merged["findings"]] == [f["sentence"] for f in bad["findings"]]
    assert {f["backend"] for f in merged["findings"]} == {names(merged)[::order][1]}


def test_a_merged_file_merges_again(tmp_path, good, bad):
    merged = merge([good, bad | {"device": "Darwin arm64"}])
    assert merge([read_results(write_results(tmp_path, merged)), good]) == merged


def test_changes_name_verdicts_findings_and_versions(good, bad):
    bad["backends"][0]["versions"]["kernel"] = "2.0"
    worse, better = changes(good, bad), changes(bad, good)
    assert worse.setup == ["kernel: kernel: 1.0 -> 2.0"]
    assert "kernel: encode e4m3fn: exact -> fail: rounding (minor)" in worse.behaviour
    assert any("new: rounding" in line and bad["findings"][0]["replay"] in line for line in worse.behaviour)
    assert any("gone: rounding" in line for line in better.behaviour)


def test_changes_name_dialects_policies_and_backends(good, hostile):
    other = copy.deepcopy(good)
    other["verdicts"][0]["observed"]["nan"] = ["0x7e (448)"]
    other["verdicts"][1]["dialect"] = "mxfp4:gguf"
    assert changes(good, other).behaviour == [
        "kernel: encode e4m3fn: NaN: NaN (0x7f, 0xff) -> 0x7e (448)",
        "kernel: quantize mxfp4: exact (is mxfp4:ocp) -> exact (is mxfp4:gguf)",
    ]
    assert changes(merge([good, hostile]), merge([hostile])).behaviour == ["kernel: no longer in the results"]


def test_the_command_merges_and_compares(tmp_path, good, bad):
    old, new = write_results(tmp_path / "old", good), write_results(tmp_path / "new", bad)
    assert fpsim_command("report", old, new.parent, "--out", tmp_path / "both").exit_code == 0
    assert {path.name for path in (tmp_path / "both").iterdir()} == {"index.html", "matrix.md", "results.json"}
    assert len(read_results(tmp_path / "both")["backends"]) == 2
    same, changed = (fpsim_command("report", "--diff", old, other) for other in (old, new))
    assert (same.exit_code, changed.exit_code) == (0, 1)
    assert "exact -> fail: rounding (minor)" in changed.stdout
    with pytest.raises(ValueError, match="two files"):
        fpsim_command("report", "--diff", old)
