"""What keeps the suite from skipping things in silence, and the shape of its commands."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import fpsim
from fpsim import cli, testing
from fpsim.harness.core.errors import BackendError, Unavailable
from fpsim.harness.runner import launch
from fpsim.harness.sources.backend import Backend
from tests.shared_data import ROOT
from tests.suite.running import run, write


def test_a_property_can_be_chosen_by_name(tmp_path):
    source = """
        from fpsim.harness.ops.quantize.mutants import MUTANTS
        RECIPES = ["nvfp4"]
        quantize = next(m for m in MUTANTS if m.name == "quantize-ties-away").make("nvfp4").quantize
    """
    backend = write(tmp_path / "away.py", source)
    status, output = run("pytest", "conformance", "-k", "ties", f"--backend={backend}", "--examples=1")
    assert (status, "failed test_quantize.py::test_ties_go_to_even" in output) == (1, True), output


@pytest.mark.parametrize(("name", "meant"), [("LAYOUTS", "LAYOUT"), ("quantise", "quantize")])
def test_a_near_miss_of_a_name_is_an_error(name, meant):
    members = {"RECIPES": ["mxfp4"], "dequantize": fpsim.dequantize, name: "packed" if name.isupper() else print}
    with pytest.raises(BackendError, match=f"defines {name}, .* did you mean {meant}\\?"):
        testing.assert_conforms(SimpleNamespace(**members))


def test_a_near_miss_in_a_file_fails_the_run(tmp_path):
    backend = write(tmp_path / "b.py", "from fpsim import decode\nFORMATS = ['e2m1']\nLAYOUTS = 'packed'")
    status, output = run("fpsim", "check", backend)
    assert (status, "did you mean LAYOUT?" in output) == (1, True), output


def test_an_operation_without_a_test_is_an_error(tmp_path):
    suite = shutil.copytree(ROOT / "conformance", tmp_path / "suite", ignore=shutil.ignore_patterns("test_amax.py"))
    status, output = run("pytest", suite, "--backend=ml_dtypes", "--collect-only")
    assert (status, "no test in the suite is marked with the operation amax" in output) == (4, True), output


LAYOUT = """
from fpsim.records.layouts.base import ScaleLayout

class Rotated(ScaleLayout):
    name, words = "rotated", "rotated by three"

    def shape(self, scales_shape):
        return scales_shape

    def store(self, scales):
        return np.roll(scales, 3)

    def load(self, stored, scales_shape):
        return np.roll(stored.reshape(scales_shape), -3)

LAYOUT = Rotated()
"""
USES_OF_THE_LAYOUT = """
import sys
from types import SimpleNamespace
import fpsim.records.layouts
fpsim.records.layouts.__path__.append(sys.argv[1])
fpsim.records.layouts.scale_layouts().update(fpsim.records.layouts._found())
from fpsim import testing

def quantize(x, recipe):
    return fpsim.pack(fpsim.quantize(x, recipe), layout="rotated")

backend = SimpleNamespace(RECIPES=["mxfp4"], LAYOUT="rotated", quantize=quantize)
print(testing.assert_conforms(backend, examples=1)[0].verdict)
x = np.random.default_rng(0).standard_normal((16, 256), np.float32)
q = quantize(x, "nvfp4")
print(testing.diagnose(x, q.data, q.scales, q.global_scale, recipe="nvfp4").conventions[0])
print(testing.diagnose(x, q.data, q.scales, q.global_scale, recipe="nvfp4", layout="packed").findings[0].sentence)
"""


def test_a_scale_layout_is_one_file(tmp_path):
    """The layouts' package gets a second folder, so that the checkout is not written to."""
    (folder := tmp_path / "layouts").mkdir()
    write(folder / "rotated.py", LAYOUT)
    script = write(tmp_path / "uses.py", USES_OF_THE_LAYOUT).read_text()
    printed = subprocess.check_output([sys.executable, "-c", script, folder], cwd=ROOT, text=True)
    declared, detected, diagnosed = printed.splitlines()
    assert declared == "exact"
    assert detected.endswith("scales rotated by three (detected)")
    assert diagnosed.endswith("the rotated by three order and the row-major one are confused.")


def invoke(*arguments):
    return CliRunner().invoke(cli.build_app(), arguments, catch_exceptions=False)


def test_help_lists_every_command_under_its_job():
    sections = [section.splitlines() for section in invoke("--help").output.split("\n\n")]
    listed = {lines[0]: [line.split()[0] for line in lines[1:] if line[2] != " "] for lines in sections if lines}
    assert listed["Check a kernel:"][:2] == ["check", "diagnose"]
    modules = {path.stem for path in (ROOT / "fpsim" / "cli").glob("[a-z]*.py")}
    assert {name for heading in cli.GROUPS for name in listed[f"{heading}:"]} == modules


@pytest.mark.parametrize("backend", [["ml_dtypes"], ["--backend", "ml_dtypes"], ["--backend=ml_dtypes"]])
def test_sweep_takes_its_backend_either_way(monkeypatch, backend):
    started = []
    monkeypatch.setattr(launch.pytest, "main", lambda words: started.extend(words) or 0)
    monkeypatch.setattr(launch.os, "environ", {})
    assert invoke("sweep", *backend, "--format", "e2m1", "--shard=3f").exit_code == 0
    assert {"--backend=ml_dtypes", "--format=e2m1", "--shard=3f"} <= set(started)
    assert started[0].endswith("sweep")


@pytest.mark.parametrize("backend", [["mine.py"], ["--backend", "mine.py"]])
def test_probe_takes_its_backend_either_way(monkeypatch, backend):
    def refuse(spec):
        raise BackendError(f"{spec} was asked for")

    monkeypatch.setattr(Backend, "open", refuse)
    with pytest.raises(ValueError, match=r"mine\.py was asked for"):
        invoke("probe", *backend)
    with pytest.raises(ValueError, match="name one backend"):
        invoke("probe", "mine.py", "--backend", "other.py")


def test_require_makes_a_missing_library_a_skip():
    from fpsim.harness.backend import require

    assert testing.require is require
    testing.require("numpy", install="pip install numpy")
    with pytest.raises(Unavailable, match="needs absent: pip install it"):
        testing.require("numpy", "absent", install="pip install it")
