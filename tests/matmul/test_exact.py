"""unit="exact" against sums of fractions."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim.matmul import scaled
from tests.matmul.support import (
    assert_same_bits,
    bits,
    finite_codes,
    fractions,
    random_operand,
    round_fractions,
    true_product,
)

MIXED = [
    ("nvfp4:te", "nvfp4"),
    ("nvfp4:compressed-tensors", "nvfp4-2d"),
    ("nvfp4", "nvfp4-1level"),
    ("mxfp4", "mxfp8-e5m2"),
    ("mxfp6-e3m2", "mxfp6-e2m3"),
    ("fp8-e4m3fn-1x128", "mxfp4"),
    ("nvfp4:te", "fp8-e4m3fn-row"),
    ("fp8-e4m3fn-1x128", "fp8-e5m2-128x128"),
    ("fp8-e5m2fnuz-tensor", "fp8-e4m3fnuz-row"),
]
OUTPUTS = ["float32", "float16", "bfloat16", "e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"]


def e5m2(values, scale=1.0):
    return fpsim.Quantized(
        fpsim.encode(values, "e5m2", overflow="nonfinite"), np.float32(scale), None, "fp8-e5m2-tensor"
    )


@pytest.mark.parametrize(("left", "right"), [(name, name) for name in fpsim.SCHEMES] + MIXED)
def test_every_scheme(rng, left, right):
    a, b = random_operand(rng, left, (3, 141)), random_operand(rng, right, (4, 141))
    options = {"bias": rng.normal(0, 100, 4).astype(ml_dtypes.bfloat16), "out_scale": 0.3}
    assert_same_bits(fpsim.scaled_mm(a, b, **options), true_product(a, b, **options))


@pytest.mark.parametrize("out_dtype", OUTPUTS)
def test_outputs_from_underflow_to_overflow(rng, out_dtype):
    a, b = (random_operand(rng, "fp8-e4m3fn-row", (rows, 3), octaves=14) for rows in (20, 21))
    options = {"out_dtype": out_dtype, "out_scale": 0.003}
    assert_same_bits(fpsim.scaled_mm(a, b, **options), true_product(a, b, **options))


@pytest.mark.parametrize("recipe", ["mxfp8-e5m2", "mxfp4", "fp8-e5m2-1x128"])
def test_huge_blocks_that_cancel_leave_the_tiny_ones(rng, recipe):
    width = fpsim.get_recipe(recipe).scheme.block[1]
    a, b = (random_operand(rng, recipe, (4, 3 * width), octaves=60) for _ in "ab")
    for q, sign in ((a, 0), (b, a.recipe.scheme.element.sign_mask)):
        q.codes[:, 2 * width :] = q.codes[:, :width] ^ sign
        q.scales[:, [0, 2]] = 254 if q.scales.dtype == np.uint8 else 3e38
    expected = true_product(a, b)
    assert np.isfinite(expected).all()
    assert_same_bits(fpsim.scaled_mm(a, b), expected)


@pytest.mark.parametrize(("out_dtype", "half_step"), [("float32", -24), ("float16", -11), ("bfloat16", -8)])
def test_a_tie_is_broken_by_a_term_that_float64_loses(out_dtype, half_step):
    a = e5m2([[2.0**15, 2.0 ** (15 + half_step), last] for last in (0, 2.0**-16, -(2.0**-16))], 2.0**-30)
    got = fpsim.scaled_mm(a, e5m2([[2.0**15, 2.0**15, 2.0**-16]]), out_dtype=out_dtype)
    assert got.astype(np.float64).ravel().tolist() == [1, 1 + 2.0 ** (half_step + 1), 1]


def test_a_divisor_is_not_rounded_to_a_reciprocal():
    one = np.uint8([[0x38]])
    a = fpsim.Quantized(fpsim.encode([[3.0]], "e2m1"), one, np.float32(3), "nvfp4:te")
    b = fpsim.Quantized(fpsim.encode([[1.0]], "e2m1"), one, np.float32(1), "nvfp4")
    assert bits(fpsim.scaled_mm(a, b, bias=np.float32([-1]))).item() == 0
    assert fpsim.scaled_mm(a, b, bias=np.float32([2.0**-24])).item() == 1
    assert fpsim.scaled_mm(a, b, bias=np.float32([3 * 2.0**-24])).item() == 1 + 2.0**-22


def test_specials_reach_only_their_own_outputs():
    a = e5m2([[np.inf, 1], [np.inf, -np.inf], [np.nan, 0], [2, 3]])
    got = fpsim.scaled_mm(a, e5m2([[-1, -1], [0, 1]]))
    np.testing.assert_array_equal(got, [[-np.inf, np.nan], [np.nan, np.nan], [np.nan, np.nan], [-5, 3]])
    assert set(bits(got)[np.isnan(got)]) == {0x7FFFFFFF}


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4", "fp8-e4m3fn-row", "fp8-e4m3fn-1x128"])
def test_a_nan_scale_spoils_its_row(recipe):
    x = np.ones((2, 40), np.float32)
    clean = fpsim.quantize(x, recipe)
    x[1, 3] = np.nan
    got = fpsim.scaled_mm(fpsim.quantize(x, recipe), clean)
    assert np.isnan(got).tolist() == [[False, False], [True, True]]


def test_tiles_join_up(rng, monkeypatch):
    a, b = (random_operand(rng, "nvfp4-2d", (rows, 20)) for rows in (19, 23))
    monkeypatch.setattr(scaled, "EXACT_TILE", 5)
    bias = rng.normal(size=23).astype(np.float32)
    assert_same_bits(fpsim.scaled_mm(fpsim.pack(a, swizzle=True), fpsim.pack(b), bias=bias), true_product(a, b, bias))


def test_memory_is_bounded_under_wide_scales(rng):
    a = random_operand(rng, "mxfp8-e5m2", (300, 256), octaves=120)
    tracemalloc.start()
    fpsim.scaled_mm(a, a)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize("accumulator", ["float32", "float16"])
def test_dot_broadcasts(rng, accumulator):
    a, b = finite_codes(rng, "e5m2", (3, 1, 40)), finite_codes(rng, "e3m4", (4, 40))
    a_scales, b_scales = rng.integers(90, 120, (3, 1, 2), np.uint8), rng.integers(110, 130, 2, np.uint8)
    c = rng.normal(size=4).astype(accumulator)
    scales = {"a_scales": a_scales, "b_scales": b_scales, "scale_format": "e8m0"}
    weights = fractions(fpsim.decode(a_scales, "e8m0")) * fractions(fpsim.decode(b_scales, "e8m0"))
    products = (
        fractions(fpsim.decode(a, "e5m2")) * fractions(fpsim.decode(b, "e3m4")) * weights[..., np.arange(40) // 32]
    )
    expected = round_fractions(products.sum(axis=-1) + fractions(c), accumulator)
    assert_same_bits(fpsim.dot(a, b, "e5m2", "e3m4", c=c, accumulator=accumulator, **scales), expected)
