"""The recordings of serving and training stacks, and the exporters' checkpoints, bit for bit."""

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize

import fpsim
from tests.shared_data import shared

# A recording's key, and the recipe that gives it.
QUANTIZERS = {
    "dg_1x128": "fp8-e4m3fn-1x128:deepgemm",
    "dg_1x128_ue8m0": "fp8-e4m3fn-1x128:deepgemm-ue8m0",
    "dg_1x32_ue8m0": "fp8-e4m3fn-1x32:deepgemm-ue8m0",
    "dg_128x128": "fp8-e4m3fn-128x128:deepgemm",
    "dg_128x128_ue8m0": "fp8-e4m3fn-128x128:deepgemm-ue8m0",
    "dg_fp4_1x32": "fp4-e2m1-1x32:deepgemm-ue8m0",
    "vllm_1x64": "fp8-e4m3fn-1x64:vllm",
    "vllm_1x128_ue8m0": "fp8-e4m3fn-1x128:vllm-ue8m0",
    "vllm_row_ub": "fp8-e4m3fn-row:vllm-token+bound=9",
    "vllm_static_tensor": "fp8-e4m3fn-tensor:vllm-token",
    "vllm_static_channel": "fp8-e4m3fn-column:vllm-token",
    "vllm_nvfp4": "nvfp4:vllm",
    "te_1x128": "fp8-e4m3fn-1x128:te",
    "te_1x128_pow2": "fp8-e4m3fn-1x128:te-ue8m0",
    "te_128x128_pow2": "fp8-e4m3fn-128x128:te-ue8m0",
    "te_mxfp8_32x32": "mxfp8-e4m3-32x32:round-up",
    "ao_mxfp8_columns": "mxfp8-e4m3-32x1:torchao-rceil",
    "tk_mxfp4": "mxfp4:triton-kernels",
    "fi_nvfp4_row": "nvfp4-row:flashinfer-token",
    "fi_4over6_mae256": "nvfp4:te-4over6",
    "fi_4over6_mse448": "nvfp4:flashinfer-4over6-mse",
}
LAYOUTS = {"te_1x128": "te-1d", "te_128x128": "te-2d", "ao_mxfp8_columns": "column-major"}


@pytest.fixture(scope="module", params=["bf16", "f32"])
def recording(request):
    arrays = dict(np.load(shared(f"serving/quant_{request.param}.npz")))
    return {key: array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array for key, array in arrays.items()}


def test_every_recorded_quantizer_has_a_recipe(recording):
    assert {key.partition("/")[0] for key in recording} == {*QUANTIZERS, "x", "t"}


def as_recorded(key, q):
    layout = next((name for start, name in LAYOUTS.items() if key.startswith(start)), "row-major")
    return np.atleast_1d(fpsim.pack(fpsim.untiled(q) if key == "te_mxfp8_32x32" else q, layout=layout).scales)


@pytest.mark.parametrize(("key", "recipe"), QUANTIZERS.items())
def test_a_recorded_quantizer_is_reproduced(recording, key, recipe):
    x, scales = recording["t" if "128x128" in key else "x"], recording[f"{key}/scales"]
    q = fpsim.quantize(x, recipe, global_scale=recording.get(f"{key}/G"), scales=scales if "static" in key else None)
    np.testing.assert_array_equal(as_recorded(key, q), scales, strict=True)
    np.testing.assert_array_equal(q.codes, recording[f"{key}/codes"], strict=True)
    if f"{key}/g" in recording:
        np.testing.assert_array_equal(1 / q.global_scale, recording[f"{key}/g"], strict=True)
    if f"{key}/column_scales" in recording:
        np.testing.assert_array_equal(q.scales.repeat(32, axis=1), recording[f"{key}/column_scales"])


def test_delayed_scaling_follows_transformer_engine():
    recorded = np.load(shared("serving/delayed.npz"))
    runs = [key.removesuffix("/multiplier") for key in recorded if key.endswith("/multiplier")]
    assert runs
    for run in runs:
        algorithm, history, margin = run.rsplit("_", 2)
        scaling = fpsim.DelayedScaling(history=int(history), margin=int(margin), algorithm=algorithm)
        for amax, multiplier in zip(recorded["amax"], recorded[f"{run}/multiplier"], strict=True):
            x, used = np.array([amax, -0.3 * amax], np.float32), scaling.multiplier
            q = scaling.quantize(x)
            with np.errstate(all="ignore"):
                assert (q.scales, q.codes.tolist()) == (1 / used, fpsim.encode(x * used, "e4m3fn").tolist())
            assert scaling.multiplier == multiplier, run


def tensors(checkpoint):
    dtypes = {"BF16": ml_dtypes.bfloat16, "F32": np.float32, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
    stored = deserialize(shared(f"checkpoints/{checkpoint}/model.safetensors").read_bytes())
    return {
        name: np.frombuffer(part["data"], dtypes.get(part["dtype"], np.uint8)).reshape(*part["shape"][:-1], -1)
        for name, part in stored
    }


@pytest.mark.parametrize(
    ("checkpoint", "recipe", "scales_name"),
    [
        ("ct-fp8-block", "fp8-e4m3fn-128x128:compressed-tensors", "weight_scale"),
        ("ct-fp8-channel", "fp8-e4m3fn-row:compressed-tensors", "weight_scale"),
        ("ct-fp8-tensor-kv", "fp8-e4m3fn-tensor:compressed-tensors", "weight_scale"),
        ("hf-fp8-block", "fp8-e4m3fn-128x128:transformers", "weight_scale_inv"),
        ("hf-fp8-block-ue8m0-moe", "fp8-e4m3fn-128x128:transformers-ue8m0", "weight_scale_inv"),
        ("modelopt-fp8", "fp8-e4m3fn-tensor:plain", "weight_scale"),
        ("modelopt-fp8-block", "fp8-e4m3fn-128x128:plain", "weight_scale"),
        ("modelopt-mxfp8", "mxfp8-e4m3:round-up", "weight_scale"),
        ("modelopt-nvfp4", "nvfp4:modelopt", "weight_scale"),
        ("quark-fp8", "fp8-e4m3fn-tensor:quark", "weight_scale"),
        ("quark-mxfp4", "mxfp4:quark", "weight_scale"),
        ("quark-nvfp4", "nvfp4:quark", "weight_scale"),
        ("mlx-mxfp4", "mxfp4:mlx", "scales"),
        ("mlx-mxfp8", "mxfp8-e4m3:mlx", "scales"),
        ("mlx-nvfp4", "nvfp4-1level:mlx", "scales"),
    ],
)
def test_an_exporter_is_reproduced(checkpoint, recipe, scales_name):
    stored, original = tensors(checkpoint), tensors("original-moe" if "moe" in checkpoint else "original-llama")
    layers = [name.removesuffix(scales_name) for name in stored if name.endswith(f".{scales_name}")]
    assert len(layers) >= 14
    for layer in layers:
        x, scales = original[f"{layer}weight"], stored[layer + scales_name]
        q = fpsim.pack(fpsim.quantize(x, recipe, global_scale=stored.get(f"{layer}weight_scale_2")))
        np.testing.assert_array_equal(q.scales.ravel(), scales.astype(q.scales.dtype).ravel())
        np.testing.assert_array_equal(q.data, stored[f"{layer}weight"])


def test_mlxs_experts_are_reproduced():
    """What it stores as an expert's global scale is the amax itself."""
    stored, original = tensors("mlx-nvfp4-moe"), tensors("original-moe")
    layers = [name.removesuffix("global_scale") for name in stored if name.endswith("global_scale")]
    assert len(layers) == 3
    for layer in layers:
        for expert, amax in enumerate(stored[f"{layer}global_scale"]):
            x = original[layer.replace("switch_mlp", f"experts.{expert}") + "weight"]
            q = fpsim.pack(fpsim.quantize(x, "nvfp4:mlx-experts"))
            assert q.global_scale == np.float32(2688) / amax
            np.testing.assert_array_equal(q.scales, stored[f"{layer}scales"][expert])
            np.testing.assert_array_equal(q.data, stored[f"{layer}weight"][expert])


def test_gpt_oss_is_reproduced():
    stored, original = tensors("gptoss-mxfp4"), tensors("original-gptoss")
    layers = [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]
    assert layers
    for layer in layers:
        q = fpsim.pack(fpsim.quantize(original[layer].swapaxes(1, 2), "mxfp4:triton-kernels"))
        np.testing.assert_array_equal(q.scales, stored[f"{layer}_scales"])
        np.testing.assert_array_equal(q.data.ravel(), stored[f"{layer}_blocks"].ravel())
