"""Publicly reported cast, scale and layout bugs, each with its right value, on the simulator and the CPU fastpath."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import fastpath
import fpsim

NAN, INF = float("nan"), float("inf")
pytestmark = pytest.mark.parametrize("api", [fpsim, fastpath], ids=["simulator", "fastpath"])


def same(got, due):
    np.testing.assert_array_equal(np.asarray(got, np.float64), np.asarray(due, np.float64))


def f32(values):
    return np.array(values, np.float32)


def quantized(api, x, recipe, **options):
    q = api.quantize(x, recipe, **options)
    return q.unpack() if api is fastpath else q


def made(recipe, elements, scales, g=None):
    scheme = fpsim.get_recipe(recipe).scheme
    scales = np.array(scales, np.uint8 if scheme.scale_format else np.float32)
    return fpsim.Quantized(fpsim.encode(f32(elements), scheme.element), scales, g, recipe)


ENCODES = {
    "triton#5925": (np.float16([9]), "e5m2", {}, [8]),
    "triton#9808": (f32([126.24]), "e4m3fn", {}, [128]),
    "aiter#974": (f32([-1.25]), "e2m1", {}, [-1]),
    "aiter#3992": (f32([0.25, 1.25, 2.5, 5]), "e2m1", {}, [0, 1, 2, 4]),
    "onnxruntime#16938": (f32([1.8131605]), "e4m3fn", {}, [1.875]),
    "triton#11753": (f32([1.0625 + 2**-23]), "e4m3fn", {}, [1.125]),
    "ml_dtypes#401": (np.array([1.0625 + 2**-40]), "e4m3fn", {}, [1.125]),
    "xla#17324": (f32([-(0.060546875 - 2**-24)]), "e4m3fn", {}, [-0.05859375]),
    "FBGEMM#2714": (f32([2**-10]), "e4m3fnuz", {}, [2**-10]),
    "pytorch#178817-saturating": (f32([464, 465]), "e4m3fn", {}, [448, 448]),
    "pytorch#178817-nonfinite": (f32([464, 465]), "e4m3fn", {"overflow": "nonfinite"}, [448, NAN]),
    "onnx#6220-now": (f32([INF]), "e4m3fnuz", {}, [240]),
    "onnx#6220-before": (f32([INF]), "e4m3fnuz", {"overflow": "saturate-finite"}, [NAN]),
    "pytorch#160957": (f32([1000]), "e4m3fn", {}, [448]),
    "onnx#5764": (f32([-1e-7, -1]), "e4m3fnuz", {}, [0, -1]),
    "onnx#7784": (f32([1.125, 1.25, 5]), "e8m0", {"rounding": "up"}, [2, 2, 8]),
    "pytorch#179570": (f32([2**20 * (1 + 2**-23)]), "e8m0", {"rounding": "up"}, [2**21]),
    "ml_dtypes#223": (np.float16([1.5, 3]), "e8m0", {}, [2, 4]),
    "TensorRT-LLM#14464": (f32([1.0625 + 2**-10]), "e4m3fn", {}, [1.125]),
}
DECODES = {
    "tvm#20315": ([0x00, 0x01], "e5m2", [0, 2**-16]),
    "cutlass#3602": ([254], fpsim.Format("ue5m3", 5, 3, 15, "fn", signed=False), [114688]),
    "triton#10745": ([0x80], "e4m3fnuz", [NAN]),
    "mlx#4135": ([0x7F], "e4m3fn", [NAN]),
    "vllm#45720": ([0x40], "e4m3fnuz", [1]),
    "TransformerEngine#3342": ([0x78], "e5m2", [32768]),
    "petit-kernel#3": ([0x40], "e5m2fnuz", [1]),
    "petit-kernel#3-zero": ([0x8, 0x9], "e2m1", [0, -0.5]),
    "sglang#25519": ([134, 255], "e8m0", [128, NAN]),
}
# Input, recipe, global scale, stored scales (None: any finite ones), values.
QUANTIZES = {
    "jax#30467": (f32([0.75] * 16), "nvfp4", 0.75 / 2688, [0x7E], [0.75] * 16),
    "Model-Optimizer#1633": (f32([2880]), "nvfp4", 1, [0x7E], [2688]),
    "ao#4271": (f32([1, NAN]), "mxfp8-e4m3", None, [0xFF], [NAN, NAN]),
    "ao#4713": (f32([[0] * 16, [448] * 16]), "fp8-e4m3fn-row:torchao", None, None, [[0] * 16, [448] * 16]),
    "kernels-community#681": (f32([0] * 128 + [448]), "fp8-e4m3fn-1x128", None, None, [0] * 128 + [448]),
    "Model-Optimizer#1397": (
        f32([0] * 16 + [21 / 2048] * 16),
        "nvfp4:modelopt",
        None,
        None,
        [0] * 16 + [21 / 2048] * 16,
    ),
    "ao#1766": (np.float16([0, 0, 7 / 64, 7 / 64]), "fp8-e5m2-tensor", None, None, [0, 0, 7 / 64, 7 / 64]),
    "vllm#42601": (f32([0, 6 * 2**-130]), "nvfp4", 2**-130, [0x38], [0, 6 * 2**-130]),
    "mlx#3022": (f32([21 * 2**-14] * 16), "nvfp4", None, [0x7E], [21 * 2**-14] * 16),
    "mlx-lm#1836": (f32([21 * 2**-90] * 16), "nvfp4", None, [0x7E], [21 * 2**-90] * 16),
    "vllm#55696": (f32([7 * 2**-14] * 16), "fp8-e4m3fn-tensor", None, 2**-20, [7 * 2**-14] * 16),
    "vllm#43557": (f32([5.5]), "mxfp4", None, [127], [6]),
    "mlx#4353": (f32([512]), "mxfp8-e4m3:round-up", None, [128], [512]),
    "DeepGEMM#337": (f32([[2**-6]] * 4), "mxfp4", None, [[0x77]] * 4, [[2**-6]] * 4),
    "TransformerEngine#2589": (
        f32([[2], [2**-125], [4], [4]]),
        "mxfp4",
        None,
        [[0x7E], [0], [0x7F], [0x7F]],
        [[2], [2**-125], [4], [4]],
    ),
    "FBGEMM#4884,Model-Optimizer#2243": (f32([6.375, 5.125]), "nvfp4", 1, [0x38], [6, 6]),
    "vllm#49435": (f32([672]), "fp8-e4m3fn-row", None, [1.5], [672]),
    "TransformerEngine#2639-divide": (f32([11.25, 2.34375]), "nvfp4:modelopt", 1, [0x3F], [11.25, 1.875]),
    "TransformerEngine#2639,flashinfer#3387": (f32([11.25, 2.34375]), "nvfp4:torchao", 1, [0x3F], [11.25, 2.8125]),
    "flashinfer#3497": (f32([12]), "nvfp4", np.array(2, ml_dtypes.bfloat16), [0x38], [12]),
    "FBGEMM#5673": (f32([448] * 257), "fp8-e4m3fn-1x128", None, [1, 1, 1], [448] * 257),
}
ONES = np.ones((256, 256))
DEQUANTIZES = {
    "vllm#34577": (made("nvfp4", [6], [0x01], 1), [0.01171875]),
    "TransformerEngine#3262": (made("mxfp4", [[1], [1]], [[0x00], [0xFF]]), [[2**-127], [NAN]]),
    "transformers#47030,sglang#39193": (made("fp8-e4m3fn-tensor", [448, 1], 1.5), [672, 1.5]),
    "stable-diffusion.cpp#1898,flashinfer#4979": (made("fp8-e4m3fn-tensor", [448], 2**-10), [0.4375]),
    "modular#6600": (made("nvfp4:compressed-tensors", [6], [0x7E], 2688), [1]),
    "vllm#35733,ROCmFPX#87": (made("nvfp4", [1], [0x38], 0.25), [0.25]),
    "vllm#54974,TensorRT-LLM#14199": (made("nvfp4", [[[1]]] * 2, [[[0x38]]] * 2, f32([1, 2])), [[[1]], [[2]]]),
    "vllm#47515": (made("nvfp4:compressed-tensors", [[[1]]] * 2, [[[0x38]]] * 2, f32([1, 2])), [[[1]], [[0.5]]]),
    "ao#4229,cutlass#3394,flashinfer#2147": (
        made("fp8-e4m3fn-128x128", ONES, [[1, 2], [4, 8]]),
        np.kron([[1, 2], [4, 8]], ONES[:128, :128]),
    ),
    "vllm#34243,llama.cpp#22611": (made("fp8-e4m3fn-row", [[1]] * 4, [[1], [4], [2], [8]]), [[1], [4], [2], [8]]),
    "pytorch#159940": (made("fp8-e4m3fn-tensor", ONES[:16, :16], 3), 3 * ONES[:16, :16]),
}


@pytest.mark.parametrize("report", ENCODES)
def test_encode(api, report):
    x, fmt, policy, due = ENCODES[report]
    same(fpsim.decode(api.encode(x, fmt, **policy), fmt), due)


@pytest.mark.parametrize("report", DECODES)
def test_decode(api, report):
    codes, fmt, due = DECODES[report]
    same(api.decode(np.array(codes, np.uint8), fmt), due)


@pytest.mark.parametrize("report", QUANTIZES)
def test_quantize(api, report):
    x, recipe, g, scales, values = QUANTIZES[report]
    q = quantized(api, x, recipe, global_scale=g)
    same(fpsim.dequantize(q), values)
    if scales is not None:
        same(q.scales, scales)


@pytest.mark.parametrize("report", DEQUANTIZES)
def test_dequantize(api, report):
    q, values = DEQUANTIZES[report]
    same(api.dequantize(q), values)


def packed(api, x, recipe):
    return (
        api.quantize(x, recipe, swizzle=True) if api is fastpath else fpsim.pack(api.quantize(x, recipe), swizzle=True)
    )


def test_fused_parts_share_one_global_scale(api):
    """Model-Optimizer#1411, llm-compressor#1869."""
    same(quantized(api, f32([[1], [2], [4]]), "nvfp4:compressed-tensors").global_scale, 672)


def test_nibble_order(api):
    """ao#3123, sglang#23625."""
    p = packed(api, f32([0.5, 6]), "mxfp4")
    same(p.data, [0x71])
    same(api.dequantize(p), [0.5, 6])


@pytest.mark.parametrize(("shape", "recipe"), [((1, 16), "nvfp4"), ((1, 80), "nvfp4"), ((33, 160), "mxfp8-e4m3")])
def test_padding_is_written_as_zeros_and_never_read(api, shape, recipe):
    """vllm#38148 and #45741, sglang#9346, TransformerEngine#665, #2547 and #3070, rocm-libraries#12232."""
    x = np.broadcast_to(f32(21 * 2.0 ** -(np.arange(shape[0]) % 9))[:, None], shape)
    np.full(1 << 12, 0x7F, np.uint8)  # dirties the allocator
    p = packed(api, x, recipe)
    real = fpsim.swizzle(np.ones_like(p.unpack().scales)) == 1
    assert p.scales[real].all()
    assert not p.scales[~real].any()
    for filler in (0x7F, 0xFF):
        dirty = replace(p, scales=np.where(real, p.scales, np.uint8(filler)))
        same(api.dequantize(dirty), x if recipe == "nvfp4" else x * (20 / 21))


def test_slices_equal_their_copies(api):
    """FBGEMM#3508, executorch#22192."""
    x = np.arange(1, 257, dtype=np.float32).reshape(2, 2, 2, 32)[..., :16]
    same(quantized(api, x, "fp8-e4m3fn-row").codes, fpsim.quantize(x.copy(), "fp8-e4m3fn-row").codes)
    same(api.encode(x, "e4m3fn"), x.copy().astype(ml_dtypes.float8_e4m3fn).view(np.uint8))
