"""A pass through every dependency. `make test-floors` runs it on the oldest versions that the package allows."""

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import fastpath.cpu
import fpsim
from tests.suite.running import results, run, write


def test_a_check_of_bfloat16_weights_and_its_report(tmp_path):
    save_file({"weight": np.full((2, 32), 0.3, ml_dtypes.bfloat16)}, tmp_path / "model.safetensors")
    kernel = write(tmp_path / "kernel.py", "from fpsim import quantize\nRECIPES = ['mxfp4']\n")
    options = ["--examples=2", "--max-elements=1", "--tensors", tmp_path / "model.safetensors", "--report", tmp_path]
    status, _ = run("fpsim", "check", kernel, *options)
    assert (status, results(tmp_path)["verdicts"][0]["tested"]["bulk"]) == (0, 1)
    status, _ = run("fpsim", "report", tmp_path, "-o", tmp_path / "merged")
    assert (status, "exact" in (tmp_path / "merged" / "matrix.md").read_text()) == (0, True)


def test_a_kernel_compiles():
    x = np.linspace(-7, 7, 64, dtype=np.float32)
    assert fastpath.cpu.encode(x, "e2m1").tolist() == fpsim.encode(x, "e2m1").tolist()
