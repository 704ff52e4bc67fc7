from dataclasses import replace

import numpy as np
import pytest

import fpsim
from fpsim.records.layouts import get_layout, scale_layouts
from fpsim.testing import assert_same_bits
from tests.shared_data import shared


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (130, 9), (300, 5)])
def test_swizzle_follows_the_offset_formula(shape):
    scales = np.random.default_rng(0).integers(1, 256, shape, np.uint8)
    r, c = np.indices(shape)
    due = np.zeros(-(-shape[0] // 128) * -(-shape[1] // 4) * 512, np.uint8)
    due[(r // 128 * -(-shape[1] // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scales
    assert_same_bits(fpsim.swizzle(scales), due)
    assert_same_bits(fpsim.unswizzle(due, shape), scales)


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp6-e3m2"])
@pytest.mark.parametrize("shape", [(33,), (3, 65), (2, 3, 64)])
@pytest.mark.parametrize("swizzle", [False, True])
def test_unpack_inverts_pack(recipe, shape, swizzle):
    q = fpsim.quantize(np.random.default_rng(1).standard_normal(shape, np.float32), recipe)
    back = fpsim.pack(q, swizzle=swizzle).unpack()
    assert_same_bits(back.codes, q.codes)
    assert_same_bits(back.scales, q.scales)


def test_an_odd_row_is_padded_with_a_zero_nibble():
    assert fpsim.pack_nibbles(np.array([[1, 7, 15]], np.uint8)).tolist() == [[0x71, 0x0F]]


@pytest.mark.parametrize("element", ["e4m3fn", "e5m2"])
def test_fnuz_keeps_every_value_and_nan(element):
    q = fpsim.Quantized(np.arange(256, dtype=np.uint8)[None], np.array([[0.3]], np.float32), None, f"fp8-{element}-row")
    before, after = fpsim.dequantize(q), fpsim.dequantize(fpsim.to_fnuz(q))
    assert_same_bits(after, np.where(np.isfinite(before), before + np.float32(0), np.nan))


def test_fnuz_conversion_equals_quantizing_with_224():
    x = np.random.default_rng(2).standard_normal((64, 256), np.float32)
    converted = fpsim.to_fnuz(fpsim.quantize(x, "fp8-e4m3fn-1x128"))
    direct = fpsim.quantize(x, converted.recipe)
    assert str(converted.recipe) == "fp8-e4m3fnuz-1x128:rocm224"
    assert_same_bits(converted.codes, direct.codes)
    assert_same_bits(converted.scales, direct.scales)


def test_what_cannot_be_stored_is_refused():
    q = fpsim.Quantized(np.ones(2, np.uint8), np.array(3e38, np.float32), None, "fp8-e4m3fn-tensor")
    with pytest.raises(ValueError, match="overflows float32 when doubled"):
        fpsim.to_fnuz(q)
    with pytest.raises(ValueError, match="one-byte scales"):
        fpsim.pack(q, swizzle=True)
    with pytest.raises(ValueError, match="swizzle to 512 values, got 4"):
        fpsim.unswizzle(np.zeros(4, np.uint8), (2, 2))


RECORDED = {
    "128x4": "swizzled",
    "experts_128x4": "swizzled",
    "tma_f32": "tma-aligned",
    "ue8m0x4": "ue8m0x4",
    "cdna4_aiter": "cdna4",
    "cdna4_triton": "cdna4-triton",
    "32x4_aiter": "32x4",
    "8x4_offsets": "8x4",
}
ZERO, UNWRITTEN, BYTE_127 = 0, -1, -2


@pytest.mark.parametrize(("function", "name"), RECORDED.items())
def test_a_recorded_layout_is_reproduced(function, name):
    recordings, layout = np.load(shared("serving/layouts.npz")), get_layout(name)
    keys = [key for key in recordings if key.startswith(f"{function}/")]
    assert len(keys) == 3
    for key in keys:
        recorded, shape = recordings[key], tuple(map(int, key.partition("/")[2].split("x")))
        numbered = np.arange(1, np.prod(shape) + 1).reshape(shape)
        stored, padding = layout.store(numbered).ravel(), layout.padding(shape).ravel()
        if function == "8x4_offsets":
            np.testing.assert_array_equal(stored[recorded], numbered)
            continue
        np.testing.assert_array_equal(np.where(padding, 0, stored), recorded.clip(0))
        np.testing.assert_array_equal(layout.load(recorded, shape), numbered)
        assert (stored[recorded == ZERO] == 0).all()
        assert (stored[recorded == BYTE_127] == 127).all()
        assert (recorded[padding] == UNWRITTEN).all() or np.array_equal(layout.padding_read(shape).ravel(), padding)


@pytest.mark.parametrize(("kind", "recipe"), [("MXFP4", "mxfp4"), ("NVFP4", "nvfp4-1level")])
def test_ggml_blocks_hold_the_recorded_values(kind, recipe):
    recordings = np.load(shared("serving/layouts.npz"))
    data, values = recordings[f"gguf_{kind}/bytes"], recordings[f"gguf_{kind}/values"]
    q = fpsim.from_ggml(data, recipe)
    np.testing.assert_array_equal(fpsim.dequantize(q), values, strict=True)
    np.testing.assert_array_equal(fpsim.to_ggml(q), data, strict=True)


@pytest.mark.parametrize("layout", scale_layouts().values(), ids=str)
@pytest.mark.parametrize("shape", [(5, 700), (8, 1024), (1, 300), (6, 9), (2, 3, 260), (2, 0, 64), (33,)])
def test_each_layout_and_its_view_invert(layout, shape):
    x = np.ldexp(np.float32(1), np.random.default_rng(3).integers(-9, 9, shape) * (np.arange(shape[-1]) % 32 == 0))
    recipes = ["mxfp4", "fp8-e4m3fn-1x32:ue8m0", "mxfp8-e4m3-32x1"][: 1 + len(shape)]
    for recipe in filter(lambda recipe: layout.holds(recipe.scheme), map(fpsim.get_recipe, recipes)):
        q = fpsim.quantize(x, recipe)
        packed = fpsim.pack(q, layout=layout)
        assert packed.scales.shape == layout.shape(q.scales.shape)
        for scales in (packed.scales, packed.scales_view):
            np.testing.assert_array_equal(replace(packed, scales=scales).unpack().scales, q.scales, strict=True)


def test_views_have_the_strides_that_deepgemm_demands():
    q = fpsim.quantize(np.ones((5, 700), np.float32), "fp8-e4m3fn-1x128:deepgemm-ue8m0")
    views = [fpsim.pack(q, layout=name).scales_view for name in ("tma-aligned", "ue8m0x4")]
    assert [(v.dtype, v.shape, v.strides) for v in views] == [("f4", (5, 6), (4, 32)), ("i4", (5, 2), (4, 32))]
    assert views[1][0].tolist() == [0x77777777, 0x7777]  # 1/448 rounds up to 2^-8


def test_a_scale_is_never_truncated_to_ue8m0():
    q = fpsim.quantize(np.ones((2, 128), np.float32), "fp8-e4m3fn-1x128")
    with pytest.raises(ValueError, match="holds powers of two"):
        fpsim.pack(q, layout="ue8m0x4")


@pytest.mark.parametrize("recipe", ["nvfp4-2d", "mxfp8-e4m3-32x32", "fp8-e4m3fn-128x128:deepgemm-ue8m0"])
def test_untiled_keeps_the_values(recipe):
    q = fpsim.quantize(np.random.default_rng(4).standard_normal((2, 130, 140), np.float32), recipe)
    rows = fpsim.untiled(q)
    assert rows.recipe.scheme.block == (1, q.recipe.scheme.block[1])
    assert_same_bits(fpsim.dequantize(rows), fpsim.dequantize(q))
