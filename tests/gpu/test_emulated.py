"""The compiled kernels, on the emulator. These take the branches that Triton's interpreter never does."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fpsim
from fpsim import Packed
from fpsim.emulator import emulating
from tests.gpu.support import (
    DTYPES,
    assert_same_bits,
    check_round_trip,
    extremes,
    gaussian,
    gpu,
    planted_ties,
    tiles,
    torch,
)
from tests.shared_data import ROOT

COMPILED = True
# Each is a file of fastpath/gpu, a piece of code that only a compiled kernel reaches, and a wrong one.
PLANTED = [
    ("numerics.py", "result = x.to(DTYPE)", "result = x.to(DTYPE, 'rtz' if DTYPE.is_bf16() else None)"),
    ("numerics.py", "code = x.to(tl.float8e4nv", "code = x.to(tl.float16).to(tl.float8e4nv"),
    ("numerics.py", "codes.to(tl.float8e4nv if FORMAT.mantissa_bits == 3 else tl.float8e5,", "codes.to(tl.float8e4nv,"),
    ("codec.py", "tl.constexpr if constant and", "(lambda n: tl.constexpr(n & 127)) if constant and"),
]


@pytest.mark.parametrize(
    ("fmt", "dtype", "overflow"),
    [("e4m3fn", "float16", "saturate"), ("e5m2", "bfloat16", "saturate"), ("e4m3fn", "float16", "nonfinite")],
)
def test_casts_of_every_16_bit_value(fmt, dtype, overflow):
    x = np.resize(np.arange(1 << 16, dtype=np.uint16), tiles.SMALL).view(DTYPES[dtype])
    with emulating("sm_90") as emulation:
        assert_same_bits(gpu.encode(x, fmt, overflow=overflow), fpsim.encode(x, fmt, overflow=overflow))
    assert emulation.launched == {"encode_kernel"}


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [("nvfp4:compressed-tensors", "bfloat16"), ("fp8-e5m2-1x128", "float32"), ("fp8-e4m3fn-1x128", "float16")],
)
def test_ties_and_extremes(recipe, dtype):
    with emulating("sm_90") as emulation:
        for x in (planted_ties(recipe, dtype), np.pad(extremes(dtype), ((0, 0), (0, 216)))):
            check_round_trip(x, recipe, dtype=dtype)
    assert {"quantize_kernel", "dequantize_kernel"} <= emulation.launched
    assert not emulation.approximate


def test_offsets_past_two_to_the_31():
    """Only the last programs run, so the rest of each tensor takes no memory."""
    recipe, tail = "mxfp4", gaussian((32, 4096), "bfloat16")
    x = torch.empty((2**19 + 128, 4096), dtype=torch.bfloat16)
    x[-32:] = torch.from_numpy(tail.astype(np.float32))
    with emulating("sm_90") as emulation:
        emulation.blocks = slice(-64, None)
        assert_same_bits(gpu.encode(x, "e5m2")[-32:], fpsim.encode(tail, "e5m2"))
        q, expected = gpu.quantize(x, recipe), fpsim.quantize(tail, recipe)
        del x
        assert_same_bits(Packed(q.data[-32:], q.scales[-32:], None, recipe, tail.shape).unpack().codes, expected.codes)
        assert_same_bits(gpu.dequantize(q, "bfloat16")[-32:], fpsim.dequantize(expected, "bfloat16"))


@pytest.mark.slow
@pytest.mark.parametrize(("file", "right", "wrong"), PLANTED)
def test_a_bug_in_a_compiled_branch_passes_in_the_interpreter_and_fails_here(tmp_path, file, right, wrong):
    if torch.cuda.is_available():
        pytest.skip("there is a GPU, so nothing is interpreted")
    for folder in ("fastpath", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    path = tmp_path / "fastpath" / "gpu" / file
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))

    def outcome(*tests):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
        command = [sys.executable, "-m", "pytest", "-qx", *(f"tests/gpu/{name}.py" for name in tests)]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert outcome("test_casts", "test_quantize").returncode == 0
    assert " differ; at " in outcome("test_emulated").stdout
