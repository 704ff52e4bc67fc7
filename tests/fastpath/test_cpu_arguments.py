"""What the CPU fastpath takes and refuses: strides, torch tensors and bad arguments."""

import re
from dataclasses import replace

import numpy as np
import pytest

import fastpath
import fpsim
from fpsim import Packed, Quantized, Recipe
from fpsim.records.arguments import to_numpy
from tests.fastpath.cpu_cases import DTYPES, assert_quantizes_alike, assert_same_bits, gaussian

X = gaussian((4, 32))
NVFP4, MXFP6 = (fpsim.pack(fpsim.quantize(X, recipe)) for recipe in ("nvfp4", "mxfp6-e2m3"))
VIEWS = {
    "transposed": lambda x: x.mT,
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "sliced": lambda x: x[:, 1::3, 5:70],
    "permuted": lambda x: x.transpose(2, 0, 1),
    "broadcast": lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="pip install '.[gpu]'")


@pytest.mark.parametrize("shape", [(2, 9, 77), (2, 531, 517)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("view", VIEWS)
def test_strides(view, dtype, shape):
    x = VIEWS[view](gaussian(shape, dtype))
    writeable = x.flags.writeable
    assert_same_bits(fastpath.encode(x, "e3m2"), fpsim.encode(x, "e3m2"))
    assert_quantizes_alike(x, "mxfp4")
    assert x.flags.writeable == writeable


def test_strided_codes_scales_and_random_bits():
    q = fpsim.quantize(gaussian((6, 64)), "nvfp4")
    strided = Quantized(np.asfortranarray(q.codes), np.asfortranarray(q.scales), q.global_scale, q.recipe)
    assert_same_bits(fastpath.dequantize(strided), fpsim.dequantize(q))
    assert_same_bits(fastpath.decode(q.codes.T, "e2m1"), fpsim.decode(q.codes.T, "e2m1"))
    random_bits = np.random.default_rng(0).integers(1 << 16, size=(32, 4), dtype=np.uint16).T
    policy = {"rounding": "stochastic", "random_bits": random_bits}
    assert_same_bits(fastpath.encode(X, "e2m1", **policy), fpsim.encode(X, "e2m1", **policy))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("recipe", ["nvfp4", "fp8-e4m3fnuz-tensor"])
def test_torch_in_torch_out(torch, recipe, dtype):
    x = torch.from_numpy(gaussian((48, 20))).to(getattr(torch, dtype)).requires_grad_().T
    q, expected, codes = fastpath.quantize(x, recipe), fpsim.pack(fpsim.quantize(x, recipe)), fastpath.encode(x, "e5m2")
    pairs = [
        (q.data, expected.data),
        (q.scales, expected.scales),
        (fastpath.dequantize(q, x.dtype), fpsim.dequantize(expected, dtype)),
        (fastpath.amax(x), fpsim.amax(x)),
        (codes, fpsim.encode(x, "e5m2")),
        (fastpath.decode(codes.view(torch.float8_e5m2), torch.float8_e5m2), fpsim.decode(codes, "e5m2")),
        *([(q.global_scale, expected.global_scale)] if recipe == "nvfp4" else []),
    ]
    for tensor, array in pairs:
        assert isinstance(tensor, torch.Tensor)
        assert_same_bits(to_numpy(tensor), array)


def test_a_device_without_kernels_is_named(torch):
    with pytest.raises(NotImplementedError, match="meta"):
        fastpath.quantize(torch.empty(4, 16, device="meta"), "nvfp4")


def test_operands_on_two_devices_are_refused(torch):
    elsewhere = replace(NVFP4, data=torch.empty(4, 16, dtype=torch.uint8, device="meta"))
    with pytest.raises(ValueError, match="one device, got cpu and meta"):
        fastpath.scaled_mm(NVFP4, elsewhere)


def test_a_global_scale_is_copied():
    scale = np.array(0.5, np.float32)
    q = fastpath.quantize(X, "nvfp4", global_scale=scale)
    scale[...] = 2
    assert q.global_scale == 0.5


@pytest.mark.parametrize(
    "call",
    [
        lambda f: f.encode(X, "e4m3"),
        lambda f: f.encode(X.astype(int), "e2m1"),
        lambda f: f.encode(X.astype(">f4"), "e2m1"),
        lambda f: f.encode(X, "e2m1", rounding="nearest"),
        lambda f: f.encode(X, "e2m1", rounding="stochastic", random_bits=np.zeros(3, np.uint8)),
        lambda f: f.decode(np.uint8([16]), "e2m1"),
        lambda f: f.amax(X.astype(np.float64)),
        lambda f: f.quantize(X.astype(np.float64), "nvfp4"),
        lambda f: f.quantize(X, "nvfp4:tee"),
        lambda f: f.quantize(X[0], "nvfp4-2d"),
        lambda f: f.quantize(X, "mxfp4", global_scale=1.0),
        *(lambda f, g=g: f.quantize(X, "nvfp4", global_scale=g) for g in (0.0, -1.0, np.nan, 1e39, 1e-46, [1, 2], "1")),
        lambda f: f.dequantize(X),
        lambda f: f.dequantize(NVFP4, "float64"),
        lambda f: f.dequantize(replace(NVFP4, shape=(8, 32))),
        lambda f: f.dequantize(replace(NVFP4, data=NVFP4.data.astype(np.int16))),
        lambda f: f.dequantize(replace(NVFP4, scales=NVFP4.scales[:2])),
        lambda f: f.dequantize(replace(NVFP4, swizzled=True)),
        lambda f: f.dequantize(replace(NVFP4, global_scale=None)),
        lambda f: f.dequantize(replace(NVFP4, global_scale=np.ones(4))),
        lambda f: f.dequantize(replace(MXFP6, global_scale=1.0)),
        lambda f: f.dequantize(replace(MXFP6, data=MXFP6.data | 64)),
    ],
)
def test_errors_are_the_simulators(call):
    with pytest.raises((TypeError, ValueError)) as expected:
        call(fpsim)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        call(fastpath)


def test_float32_scales_are_not_swizzled():
    with pytest.raises(ValueError, match="one-byte scales"):
        fastpath.quantize(X, "fp8-e4m3fn-row", swizzle=True)


def test_a_scheme_of_ones_own_is_declined():
    recipe = Recipe(replace(fpsim.SCHEMES["mxfp4"], block=(1, 8)), "ocp")
    with pytest.raises(NotImplementedError, match="built-in"):
        fastpath.quantize(X, recipe)
    with pytest.raises(NotImplementedError, match="built-in"):
        fastpath.dequantize(Packed(NVFP4.data, np.zeros((4, 4), np.uint8), None, recipe, X.shape))
