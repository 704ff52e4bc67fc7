"""The findings in casts, each confirmed with nothing but the library."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.libraries.confirming import confirms

JUST_ABOVE_A_TIE = 1.0625 + 2.0**-40  # between the e4m3fn values 1 and 1.125


@confirms("torch", "encode/*", "double-rounding")
def test_torch_rounds_float64_twice():
    torch = pytest.importorskip("torch")
    assert torch.tensor(JUST_ABOVE_A_TIE, dtype=torch.float64).to(torch.float8_e4m3fn).item() == 1


@confirms("torch", "encode/e8m0", "subnormal")
def test_torch_rounds_up_in_the_first_binade_of_e8m0():
    torch = pytest.importorskip("torch")
    assert torch.tensor([1.25 * 2.0**-127, 1.25]).to(torch.float8_e8m0fnu).view(torch.uint8).tolist() == [1, 127]


@confirms("jax", "encode/e8m0", "subnormal")
def test_jax_rounds_up_in_the_first_binade_of_e8m0():
    jnp = pytest.importorskip("jax.numpy")
    codes = jnp.asarray(np.float32([1.25 * 2.0**-127, 1.25])).astype(jnp.float8_e8m0fnu)
    assert np.asarray(codes).view(np.uint8).tolist() == [1, 127]


def onnx_round_trip(values, source, narrow):
    onnxruntime, parser = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.parser")
    from onnx import TensorProto

    model = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        trip ({source}[n] x) => (float[n] y) {{
            narrow = Cast <to = {getattr(TensorProto, narrow)}, saturate = 0> (x)
            y = Cast <to = 1> (narrow)
        }}""")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": values})[0]


@confirms("onnxruntime", "encode/*/*.f64", "double-rounding")
def test_onnxruntime_rounds_float64_twice():
    assert onnx_round_trip(np.float64([JUST_ABOVE_A_TIE]), "double", "FLOAT8E4M3FN").tolist() == [1]


@confirms("onnxruntime", "encode/e4m3fn", "overflow")
def test_onnxruntime_saturates_just_past_448():
    got = onnx_round_trip(np.float32([480, 490, 1000]), "float", "FLOAT8E4M3FN")
    np.testing.assert_array_equal(got, [448, 448, np.nan])


@confirms("onnxruntime", "encode/e5m2", "overflow")
def test_onnxruntime_gives_nan_just_past_57344():
    got = onnx_round_trip(np.float32([61440, 65535, 1e6]), "float", "FLOAT8E5M2")
    np.testing.assert_array_equal(got, [np.nan, np.nan, np.inf])


@pytest.fixture(scope="module")
def interpreted():
    """Interpreted kernels need a process of their own."""
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("interpreted_casts.py")]
    return json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}, timeout=300))


@confirms("triton-native", "encode/*", "rounding")
def test_the_interpreter_loses_carries_and_ties(interpreted):
    assert interpreted["1.97, 31.5, 1.0625 to e4m3fn"] == [1, 16, 1.125]


@confirms("triton-native", "encode/*", "special-value")
def test_the_interpreter_encodes_nan_as_a_number(interpreted):
    assert interpreted["NaN to e4m3fn"] == [384]
    assert interpreted["NaN with a low payload to e5m2"] == [np.inf]


@confirms("triton-native", "decode/*", "special-value")
@confirms("triton-native", "dequantize/*", "special-value")
def test_the_interpreter_decodes_specials_as_numbers(interpreted):
    assert interpreted["NaN from e4m3fn"] == [480]
    assert interpreted["inf from e5m2"] == [65536]


@confirms("triton-native", "dequantize/*", "rounding")
def test_the_interpreter_truncates_to_bfloat16(interpreted):
    assert interpreted["1.007 to bfloat16"] == [1]  # 1.0078125 is nearer
