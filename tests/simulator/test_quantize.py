import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim import blocks
from fpsim.golden.tensors import varied
from fpsim.testing import assert_lawful, assert_same_bits

F32, BF16 = np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16)
KINDS = [
    "nvfp4",
    "nvfp4-1level",
    "nvfp4-2d",
    "mxfp4",
    *(f"fp8-e4m3fn-{b}" for b in ("tensor", "row", "1x128", "128x128")),
]


def data(name, shape, dtype=F32):
    return varied("test", fpsim.get_recipe(name).scheme, shape, dtype)


def assert_equal(got, due):
    assert_same_bits(got.codes, due.codes, due.recipe.scheme.element)
    assert_same_bits(got.scales, due.scales)
    assert np.array_equal(got.global_scale, due.global_scale)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("shape", [(2, 140, 300), (3, 40000), (5000, 7)])
def test_the_window_size_changes_nothing(name, shape, monkeypatch):
    x = data(name, shape)
    monkeypatch.setattr(blocks, "WINDOW", 1 << 24)
    whole = fpsim.quantize(x, name)
    values = fpsim.dequantize(whole)
    monkeypatch.setattr(blocks, "WINDOW", 1 << 14)
    assert_equal(fpsim.quantize(x, name), whole)
    assert_same_bits(fpsim.dequantize(whole), values)
    assert_lawful(x, whole)


@pytest.mark.parametrize("name", KINDS)
def test_a_view_equals_its_copy_and_a_short_block_a_padded_one(name):
    x = data(name, (3, 150, 70), BF16).transpose(0, 2, 1)[::-1, ::2]
    q = fpsim.quantize(x, name)
    assert_equal(q, fpsim.quantize(x.copy(), name))
    padded = fpsim.quantize(np.pad(x, [(0, 0), (0, 0), (0, 10)]), name)
    assert_equal(q, replace(padded, codes=padded.codes[..., :150]))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0, 2, 5)])
def test_empty_tensors(name, shape):
    q = fpsim.quantize(np.zeros(shape, np.float32), name)
    assert q.scales.shape == q.recipe.scheme.scales_shape(shape)
    assert fpsim.dequantize(fpsim.pack(q), "bfloat16").shape == shape


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4:te", "nvfp4:compressed-tensors", "nvfp4-2d"])
def test_each_expert_is_quantized_as_if_alone(name):
    x = (data(name, (3, 20, 48)) * np.array([1e-3, 0, 50], F32)[:, None, None]).astype(BF16)
    q = fpsim.quantize(x, name, global_scale=fpsim.expert_scales(x, name))
    assert q.global_scale[1] == 1
    for expert in (0, 2):
        alone = fpsim.quantize(x[expert], name)
        assert_equal(fpsim.Quantized(q.codes[expert], q.scales[expert], q.global_scale[expert], name), alone)
        assert_same_bits(fpsim.dequantize(q)[expert], fpsim.dequantize(alone))


@pytest.mark.parametrize(("name", "nan"), [("nvfp4", 0x7F), ("mxfp4", 0xFF), ("fp8-e5m2-1x128", 0x7FC00000)])
@pytest.mark.parametrize("special", [np.nan, -np.inf])
def test_a_nonfinite_element_takes_only_its_block(name, nan, special):
    x = data(name, (2, 256))
    width = fpsim.get_recipe(name).scheme.block[1]
    x[0, 0], x[0, 1] = 1000, 0
    clean = fpsim.quantize(x, name)
    x[0, 1] = special
    q = fpsim.quantize(x, name)
    assert not q.codes[0, :width].any()
    assert q.scales.view(f"u{q.scales.itemsize}")[0, 0] == nan
    assert_same_bits(q.codes.ravel()[width:], clean.codes.ravel()[width:])
    assert q.global_scale == clean.global_scale


@pytest.mark.parametrize("name", fpsim.RECIPES)
def test_every_recipe_is_finite_at_every_magnitude(name):
    block = np.resize([1, -0.5, 0, 0.3], 32)
    for dtype in (F32, BF16, np.dtype(np.float16)):
        info = ml_dtypes.finfo(dtype)
        for size in (0, float(info.smallest_subnormal), float(info.tiny), 900 * float(info.tiny), float(info.max)):
            x = (block * size).astype(dtype)[None]
            for g in (None, 1e-45, 3e38)[: 1 + 2 * fpsim.get_recipe(name).scheme.two_level]:
                q = fpsim.quantize(x, name, global_scale=g)
                scheme = q.recipe.scheme
                elements = fpsim.decode(q.codes, scheme.element)
                assert np.isfinite(elements).all()
                assert not elements[x == 0].any()
                assert np.isfinite(
                    fpsim.decode(q.scales, scheme.scale_format) if scheme.scale_format else q.scales
                ).all()
                assert q.global_scale is None or 0 < q.global_scale < np.inf


@pytest.mark.parametrize("dialect", fpsim.SCHEMES["nvfp4"].dialects)
def test_a_vanishing_tensor_keeps_its_values(dialect):
    q = fpsim.quantize(np.array([1e-36, 5e-37, 0], F32), f"nvfp4:{dialect}")
    assert q.codes.tolist() == [7, 5, 0]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("shape", [(2048, 1024), (1, 1 << 21)])
def test_working_memory_is_within_twice_the_input(name, shape):
    x = np.ones(shape[::-1], BF16).T
    fpsim.quantize(x[:1, :16], name)
    tracemalloc.start()
    fpsim.quantize(x, name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= 2 * x.nbytes


X = np.ones((2, 32), np.float32)
Q = fpsim.quantize(X, "nvfp4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fpsim.quantize(X, "nvpf4"), "did you mean nvfp4"),
        (lambda: fpsim.quantize(X, "nvfp4:torch"), "did you mean torchao"),
        (lambda: fpsim.quantize(X.astype(np.float64), "nvfp4"), "got float64"),
        (lambda: fpsim.quantize(X[0], "nvfp4-2d"), "at least two axes"),
        (lambda: fpsim.quantize(X, "mxfp4", global_scale=1.0), "has no global scale"),
        (lambda: fpsim.quantize(X, "nvfp4", global_scale=[1.0, 2.0]), "one value per expert"),
        *(
            (lambda g=g: fpsim.quantize(X, "nvfp4", global_scale=g), "finite and positive")
            for g in (0, -1, np.nan, 1e39)
        ),
        (lambda: fpsim.dequantize(replace(Q, scales=Q.scales[:1])), r"need scales of shape \(2, 2\)"),
        (lambda: fpsim.dequantize(replace(Q, codes=Q.codes + 16)), "out of range"),
        (lambda: fpsim.dequantize(replace(Q, global_scale=None)), "needs a global scale"),
        (lambda: fpsim.dequantize(Q, "int8"), "unknown output dtype"),
        (lambda: fpsim.dequantize(X), "takes a Quantized or a Packed"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
