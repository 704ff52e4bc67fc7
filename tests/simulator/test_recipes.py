"""Recipes that are spelled and not listed: any block, floors and bounds, and the caller's scales."""

import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim import blocks
from fpsim.records.dialects import DIALECTS

X = np.random.default_rng(1).standard_normal((2, 70, 200)).astype(np.float32)
EVERY_DIALECT = [
    f"{scheme}:{dialect}"
    for scheme in ("nvfp4-row", "nvfp4-1level", "mxfp4", "fp8-e4m3fnuz-row", "fp4-e2m1-1x32")
    for dialect in fpsim.get_recipe(scheme).scheme.all_dialects
]


@pytest.mark.parametrize("block", [(1, 64), (128, 1), (3, 48), (32, 32), (1, 1), (1000, 1000)])
@pytest.mark.parametrize("stem", ["fp8-e4m3fn", "mxfp4"])
def test_each_block_is_quantized_as_if_alone(monkeypatch, stem, block):
    monkeypatch.setattr(blocks, "WINDOW", 1000)
    (height, width), name = block, f"{stem}-{block[0]}x{block[1]}"
    q = fpsim.quantize(X, name)
    for row, column in {(0, 0), (35 // height, 100 // width), (69 // height, 199 // width)}:
        place = 1, slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width)
        alone = fpsim.quantize(X[place].ravel(), f"{stem}-1x65536")
        assert (q.scales[1, row, column], q.codes[place].ravel().tolist()) == (alone.scales[0], alone.codes.tolist())
        assert fpsim.dequantize(q)[place].ravel().tolist() == fpsim.dequantize(alone).tolist()


def test_columns_are_the_rows_of_the_transpose():
    q, rows = fpsim.quantize(X, "fp8-e5m2-column"), fpsim.quantize(X.swapaxes(1, 2), "fp8-e5m2-row")
    np.testing.assert_array_equal(q.scales, rows.scales.swapaxes(1, 2), strict=True)
    np.testing.assert_array_equal(fpsim.dequantize(q), fpsim.dequantize(rows).swapaxes(1, 2))


def test_each_row_has_the_global_scale_that_it_would_get_alone():
    x = X[:, :3].copy()
    x[1, 2, 7] = np.inf
    q = fpsim.quantize(x, "nvfp4-row:modelopt")
    for row in np.ndindex(2, 3):
        alone = fpsim.quantize(x[row], "nvfp4:modelopt")
        assert (q.global_scale[row], q.codes[row].tolist()) == (alone.global_scale, alone.codes.tolist())
        np.testing.assert_array_equal(fpsim.dequantize(fpsim.pack(q))[row], fpsim.dequantize(alone))


def test_every_dialect_has_its_arithmetic():
    families = fpsim.dialects.nvfp4, fpsim.dialects.mx, fpsim.dialects.fp8
    assert [set(family.DIALECTS) for family in families] == [set(names) for names in DIALECTS.values()]


@pytest.mark.parametrize("name", EVERY_DIALECT)
def test_every_dialect_is_total(name):
    for dtype in (np.float32, ml_dtypes.bfloat16, np.float16):
        info = ml_dtypes.finfo(dtype)
        sizes = [0, float(info.smallest_subnormal), float(info.tiny), 900 * float(info.tiny), float(info.max)]
        x = np.outer(sizes, np.resize([1, -0.5, 0, 0.3], 32)).astype(dtype)
        q = fpsim.quantize(x, name)
        for answer in (q, fpsim.quantize(x, name, scales=q.scales, global_scale=q.global_scale)):
            elements = fpsim.decode(answer.codes, q.recipe.scheme.element)
            assert np.isfinite(elements).all()
            assert elements[-1].any()
            assert not elements[x == 0].any()


@pytest.mark.parametrize("name", ["nvfp4:te", "mxfp4:gguf", "fp8-e4m3fn-3x48:deepgemm", "fp8-e5m2-tensor"])
def test_its_own_scales_give_a_tensor_its_own_codes(name):
    q = fpsim.quantize(X, name)
    again = fpsim.quantize(X, name, scales=q.scales)
    np.testing.assert_array_equal(again.codes, q.codes)
    assert not np.shares_memory(again.scales, q.scales)


def test_static_scales_saturate_and_keep_each_nan():
    x = np.array([3, 1000, -np.inf, np.nan], np.float32)
    q = fpsim.quantize(x, "fp8-e4m3fn-tensor", scales=0.5)
    np.testing.assert_array_equal(fpsim.dequantize(q), [3, 224, -224, np.nan])
    assert fpsim.quantize(x, "mxfp4", scales=[127]).scales.tolist() == [0xFF]  # FP4 has no NaN of its own


def test_a_floor_and_a_bound_limit_the_amax():
    x = np.array([[0, 0], [1, -2], [56, 896]], np.float32)
    q = fpsim.quantize(x, "FP8-e4m3fn-row + bound=4.48e+2 + floor=7")
    assert (q.recipe.name, q.scales.ravel().tolist()) == ("fp8-e4m3fn-row:plain+floor=7+bound=448", [2**-6, 2**-6, 1])
    assert fpsim.dequantize(q).tolist() == [[0, 0], [1, -2], [56, 448]]
    assert fpsim.to_fnuz(q).recipe.name == "fp8-e4m3fnuz-row:rocm224+floor=7+bound=448"


def test_a_spelled_recipe_is_saved_by_name():
    q = fpsim.pack(fpsim.quantize(X, "fp8-e4m3fn-128x1:te+floor=1e-06"))
    assert b"Scheme" not in (saved := pickle.dumps(q))
    assert pickle.loads(saved).recipe == q.recipe
    by_hand = replace(q, recipe=replace(q.recipe, scheme=replace(q.recipe.scheme, block=(2, 2))))
    assert pickle.loads(pickle.dumps(by_hand)).recipe == by_hand.recipe


def test_the_usual_block_is_the_usual_scheme():
    assert fpsim.get_recipe("mxfp4-1x32:gguf") == fpsim.RECIPES["mxfp4:gguf"]


@pytest.mark.parametrize(
    ("recipe", "given", "message"),
    [
        ("fp8-e4m3fn-0x64", {}, "unknown recipe"),
        ("nvfp4-1x32", {}, "unknown recipe"),
        ("fp8-e4m3fn-1x99999", {}, "at most 65536"),
        ("mxfp8-e5m2:gguf", {}, "unknown mxfp8-e5m2 dialect"),
        ("mxfp4+bound=3", {}, "float32 scales"),
        ("fp8-e4m3fn-row+bund=3", {}, "did you mean bound"),
        ("fp8-e4m3fn-row+bound=", {}, "is a number"),
        ("fp8-e4m3fn-row+bound=nan", {}, "positive, normal"),
        ("fp8-e4m3fn-row+bound=1+floor=2", {}, "above the bound"),
        ("fp8-e4m3fn-row", {"scales": np.ones(70)}, r"shape \(2, 70, 1\)"),
        ("fp8-e4m3fn-tensor", {"scales": 0.0}, "finite and positive"),
        ("fp8-e4m3fn-tensor", {"scales": np.uint8(127)}, "are floats"),
        ("mxfp4", {"scales": np.ones((2, 70, 7))}, "e8m0 codes"),
        ("mxfp4", {"scales": np.full((2, 70, 7), 255)}, "must be finite"),
        ("nvfp4-row", {"global_scale": 1.0}, "for each row"),
    ],
)
def test_bad_input_is_named(recipe, given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fpsim.quantize(X, recipe, **given)
