"""scripts/gpu_check.py, as far as that goes with no GPU."""

import subprocess
import sys

import pytest

from scripts import gpu_check
from scripts.gpu_check import STEPS, Step


def test_a_step_that_fails_or_only_skips_does_not_pass_or_stop_the_rest(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    bodies = {"bad": "assert 0", "absent": "pytest.skip()", "good": "assert 'TRITON_INTERPRET' not in os.environ"}
    for name, body in bodies.items():
        (tmp_path / f"test_{name}.py").write_text(f"import os, pytest\ndef test(): {body}\n")
    steps = {name: Step((str(tmp_path / f"test_{name}.py"),)) for name in bodies}
    assert not gpu_check.run_steps(steps, tmp_path, 1, "a device")
    device, *lines = (tmp_path / "summary.txt").read_text().splitlines()
    assert device == "a device"
    assert [" ".join(line.partition(":")[0].split()) for line in lines] == [
        "bad failed",
        "absent nothing ran",
        "good passed",
    ]
    assert "assert 0" in (tmp_path / "bad" / "log.txt").read_text()


def test_each_step_names_tests_that_exist():
    for step in STEPS.values():
        path, _, test = step.arguments[0].partition("::")
        assert (gpu_check.ROOT / path).exists()
        assert not test or f"def {test}(" in (gpu_check.ROOT / path).read_text()


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([sys.executable, gpu_check.__file__, "out"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "needs a GPU" in done.stderr
