import numpy as np
import pytest

import fpsim
from fpsim.testing import assert_same_bits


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
