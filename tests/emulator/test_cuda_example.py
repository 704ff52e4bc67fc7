"""examples/cuda, as it is and with a line spoiled."""

import os
import shutil

import numpy as np
import pytest

from fpsim.emulator import CudaSource, emulating, toolkit
from tests.emulator.checking import check, place_of
from tests.shared_data import ROOT

EXAMPLE = ROOT / "examples" / "cuda"
SHUFFLE = "amax = larger(amax, __shfl_xor_sync(0xffffffff, amax, 1));"


@pytest.fixture(autouse=True)
def compiler():
    if not (shutil.which("nvcc") or (toolkit.has_bindings() and toolkit.find())):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs nvcc, or: pip install {toolkit.WHEELS}")


def findings_with(folder, right, wrong):
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    source = (EXAMPLE / "nvfp4.cu").read_text()
    assert source.count(right) == 1
    (folder / "nvfp4.cu").write_text(source.replace(right, wrong))
    return check(f"{folder / 'nvfp4.py'}:quantize", "nvfp4", "--emulate=sm_90")[0].findings


@pytest.mark.parametrize(
    "target", ["sm_90", *(pytest.param(each, marks=pytest.mark.slow) for each in ("sm_80", "sm_100"))]
)
def test_the_example_passes(target):
    result, _ = check(f"{EXAMPLE / 'nvfp4.py'}:quantize", "nvfp4", f"--emulate={target}")
    assert (result.findings, result.errors, result.dialect) == ([], [], "nvfp4:torchao")


def test_the_kernels_of_a_file_share_its_variables(tmp_path):
    (tmp_path / "two.cu").write_text("""__device__ float amax = 1;
        __global__ void find(const float* x) { amax += *x; }
        __global__ void use(float* y) { *y = amax; }""")
    kernels, result = CudaSource(tmp_path / "two.cu"), np.zeros(1, np.float32)
    with emulating("sm_90", triton=False):
        kernels["find"][1, 1](np.full(1, 5, np.float32))
        kernels["use"][1, 1](result)
    assert result[0] == 6


def test_a_missing_shuffle_is_named(tmp_path):
    findings = findings_with(tmp_path, SHUFFLE, "")
    assert [finding.fault for finding in findings if finding.severity != "edge"] == ["amax-window"]


@pytest.mark.parametrize(
    ("right", "wrong", "fault", "line"),
    [
        ("__syncthreads();", "", "race", "g = *global_scale"),
        pytest.param("thread < count", "thread <= count", "out-of-bounds", "x[8 * thread + i]", marks=pytest.mark.slow),
    ],
)
def test_a_fault_is_found_with_its_line(tmp_path, right, wrong, fault, line):
    (finding,) = findings_with(tmp_path, right, wrong)
    assert finding.fault == fault
    assert place_of(line, tmp_path / "nvfp4.cu") in finding.sentence
