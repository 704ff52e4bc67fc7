"""The Triton kernels as compiled for sm_90, on the emulator. It has no peer: Triton's interpreter runs other code."""

import numpy as np
import pytest

import fpsim
from benchmarks.cases import BFLOAT16
from benchmarks.results import OURS, Target
from fpsim.emulator import emulating

pytest.importorskip("torch", reason="pip install '.[gpu]'")
gpu = pytest.importorskip("fastpath.gpu")
if gpu.runtime.INTERPRETED:
    pytest.skip("TRITON_INTERPRET is set", allow_module_level=True)

ELEMENTS_A_SECOND = 10e6


def emulated(measure, operation, run):
    count = BFLOAT16.array().size
    row = {"operation": f"emulated sm_90: {operation}", "case": str(BFLOAT16), "work": count}
    with emulating("sm_90"):
        return measure({OURS: run}, target=Target(seconds=count / ELEMENTS_A_SECOND), **row)[OURS]


def test_cast(measure):
    x = BFLOAT16.array()
    codes = emulated(measure, "cast to e4m3fn", lambda: gpu.encode(x, "e4m3fn"))
    np.testing.assert_array_equal(codes[-16:], fpsim.encode(x[-16:], "e4m3fn"))


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4", "fp8-e4m3fn-1x128"])
def test_quantize(measure, recipe):
    x = BFLOAT16.array()
    q = emulated(measure, f"quantize {recipe}", lambda: gpu.quantize(x, recipe))
    expected = fpsim.pack(fpsim.quantize(x[-16:], recipe, global_scale=q.global_scale))
    np.testing.assert_array_equal(q.data[-16:], expected.data)


def test_dequantize(measure):
    q = fpsim.pack(fpsim.quantize(BFLOAT16.array(), "nvfp4"))
    values = emulated(measure, "dequantize nvfp4", lambda: gpu.dequantize(q, "bfloat16"))
    assert values.tobytes() == fpsim.dequantize(q, "bfloat16").tobytes()
