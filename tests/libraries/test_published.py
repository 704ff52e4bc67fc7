"""The expected-failure files and the published report say what the libraries were shown to do."""

import re
from importlib import import_module
from pathlib import Path

import pytest

from fpsim.backends._libraries import LIBRARIES, expected_failures
from fpsim.harness.report.document import read_results
from fpsim.harness.runner.excuses import read_excuses
from reports.catalogue import rows
from tests.libraries.confirming import CONFIRMED

REPORTS = Path(__file__).parents[2] / "reports"
THEIRS = [name for name in LIBRARIES if name not in ("fpsim", "fastpath-cpu", "triton")]


@pytest.fixture(scope="module")
def published():
    return read_results(REPORTS)


@pytest.fixture(scope="module")
def excuses():
    return [excuse for name in THEIRS for excuse in read_excuses(Path(expected_failures(name)), name)]


def test_every_expected_failure_has_a_confirmation(excuses):
    for path in Path(__file__).parent.glob("test_*_alone.py"):
        import_module(f"tests.libraries.{path.stem}")
    assert {(excuse.backend, excuse.case, excuse.fault) for excuse in excuses} == CONFIRMED


def test_the_report_holds_exactly_the_expected_failures(published, excuses):
    problems = [(f["backend"], f["excused"]) for f in published["findings"]]
    problems += [(v["backend"], error["excused"]) for v in published["verdicts"] for error in v["errors"]]
    names = {backend["name"] for backend in published["backends"]}
    of_functions = {(row.name, entry["reason"]) for row in rows() if row.name in names for entry in row.expected}
    assert set(problems) == {(excuse.backend, excuse.reason) for excuse in excuses} | of_functions


def test_the_report_has_every_library_at_its_pinned_version(published):
    backends = {backend["name"]: backend for backend in published["backends"]}
    pinned = dict(re.findall(r"^(\S+)==(\S+)", (REPORTS / "requirements.txt").read_text(), re.MULTILINE))
    for name in THEIRS:
        versions = backends[name]["versions"]
        assert versions
        assert all(pinned.get(package, version) == version for package, version in versions.items())


def test_each_published_function_is_at_its_pinned_version(published):
    backends = {backend["name"]: backend for backend in published["backends"]}
    for row in rows():
        if row.name in backends and row.library.packages:
            versions = backends[row.name]["versions"]
            assert versions and {f"{name}=={number}" for name, number in versions.items()} <= {*row.library.packages}


@pytest.mark.parametrize(
    ("backend", "dialect"),
    [
        ("torchao", "mxfp4:torchao-rceil"),
        ("modelopt", "mxfp4:modelopt"),
        ("compressed-tensors", "mxfp8-e4m3:compressed-tensors"),
        ("gguf", "mxfp4:gguf"),
        ("fbgemm", "mxfp4:fbgemm"),
        *((name, f"nvfp4:{name}") for name in ("torchao", "jax", "modelopt", "compressed-tensors")),
    ],
)
def test_odd_rounding_is_a_dialect_and_not_a_finding(published, backend, dialect):
    assert (backend, dialect) in {(verdict["backend"], verdict["dialect"]) for verdict in published["verdicts"]}
    faults = {f["fault"] for f in published["findings"] if (f["backend"], f["operation"]) == (backend, "quantize")}
    assert not faults & {"rounding", "e8m0-rule", "operation-order", "unclassified"}
