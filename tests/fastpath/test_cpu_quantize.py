import numpy as np
import pytest

import fastpath
import fpsim
from fpsim import RECIPES, SCHEMES, Packed, Quantized
from tests.fastpath.cpu_cases import (
    DTYPES,
    assert_quantizes_alike,
    assert_same_bits,
    gaussian,
    near_ties,
    with_specials,
)
from tests.fastpath.serving_cases import (
    IN_LAYOUTS,
    LAYOUT_SHAPES,
    LIMITED,
    OTHER_BLOCKS,
    REFUSED,
    beside_powers_of_two,
    given_scales,
)

TWO_LEVEL = [name for name, recipe in RECIPES.items() if recipe.scheme.two_level]
MX = [name for name, recipe in RECIPES.items() if recipe.scheme.family == "mx"]
# One of each block shape and packing.
GEOMETRIES = ["nvfp4", "nvfp4-2d", "mxfp4:modelopt", "mxfp6-e3m2", *(name for name in SCHEMES if "fp8-e4m3fn-" in name)]
GEOMETRIES += ["nvfp4:te-4over6"]


def assert_round_trips_alike(x, recipe, **options):
    q = assert_quantizes_alike(x, recipe, **options)
    assert_same_bits(fastpath.dequantize(q, x.dtype), fpsim.dequantize(q, x.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("recipe", [*RECIPES, *OTHER_BLOCKS, *LIMITED])
def test_every_recipe(recipe, dtype):
    least, most = (-26, 16) if dtype == np.float16 else (-151, 128)
    assert_round_trips_alike(with_specials(near_ties((40, 301), dtype, (-9, 3))), recipe)
    assert_round_trips_alike(np.zeros((2, 128), dtype), recipe)
    for exponents in ((-9, 3), (least, most), (least, least + 8), (least + 20, least + 40), (most - 4, most)):
        assert_round_trips_alike(near_ties((40, 256), dtype, exponents), recipe)


@pytest.mark.parametrize("element", ["e4m3fn", "e5m2"])
def test_fp8_quotients_beside_every_tie_under_scales_of_every_size(element):
    """A moderate scale divides by a corrected reciprocal, and an extreme one cannot."""
    fmt, rng = fpsim.get_format(element), np.random.default_rng(0)
    values = fpsim.decode(np.arange(fmt.max_code + 1, dtype=np.uint8), fmt)
    ties = np.resize((values[1:] + values[:-1]) / 2, 128)
    scales = np.ldexp(rng.uniform(1, 2, (250, 15, 1)), np.arange(-140, 110)[:, None, None]).astype(np.float32)
    x = ((scales * ties).view(np.int32) + np.arange(15, dtype=np.int32)[:, None] % 3).view(np.float32)
    x = np.nextafter(x, np.float32(0))
    x[..., -1:] = scales * np.float32(fmt.max)
    assert_quantizes_alike(x, f"fp8-{element}-row")


@pytest.mark.parametrize("recipe", MX)
def test_mx_scales_beside_every_threshold(recipe):
    """Logarithms round to a whole number within about a hundred ulps of a power of two, and subnormals are coarser."""
    anchors = np.ldexp([[1], [1.5], [1.75], [1.875], [1.9375]], [*range(-135, -108), *range(-108, 128, 9), 127])
    steps = np.arange(-100, 101) if "mxfp4" in recipe or "rceil" in recipe else np.arange(-2, 3)
    x = np.zeros((anchors.size * steps.size, 32), np.float32)
    x[:, 7] = (
        (anchors.astype(np.float32).view(np.int32).reshape(-1, 1) + steps).astype(np.int32).view(np.float32).ravel()
    )
    assert_same_bits(fastpath.quantize(x, recipe).scales, fpsim.quantize(x, recipe).scales)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("recipe", TWO_LEVEL)
def test_given_global_scales(recipe, dtype):
    edges = np.ldexp(1.0, [-149, -127, -121, -120, -111, -110, 0, 110, 111, 120, 121, 127])
    scales = np.float32([*edges, *(edges * 1.3), 0.003, 700])
    x = near_ties((64, 144), dtype, (-26, 16) if dtype == np.float16 else (-151, 128))
    assert_round_trips_alike(np.broadcast_to(x, (scales.size, *x.shape)), recipe, global_scale=scales)
    for scale in (0.003, 3, np.float32([1e-40])):
        assert_round_trips_alike(x, recipe, global_scale=scale)


@pytest.mark.parametrize("recipe", [*GEOMETRIES, *OTHER_BLOCKS])
@pytest.mark.parametrize(
    "shape",
    [(1, 1), (3, 15), (17, 33), (129, 130), (2, 2049), (3, 4352), (2, 3, 17, 128), (0, 5), (4, 0), (0, 0), (2, 0, 3)],
    ids=str,
)
def test_shapes(recipe, shape):
    x = gaussian(shape) * np.exp2(3 * gaussian(shape, seed=1))
    assert_round_trips_alike(x, recipe)
    if fpsim.get_recipe(recipe).scheme.scale_format:
        assert_round_trips_alike(x, recipe, swizzle=True)


@pytest.mark.parametrize("recipe", [*RECIPES, *OTHER_BLOCKS])
def test_given_scales(recipe):
    for dtype in DTYPES:
        for exponents in (-9, 3), (-26, 16) if dtype == np.float16 else (-151, 128):
            x = with_specials(near_ties((20, 301), dtype, exponents))
            for scales in given_scales(x, recipe):
                assert not np.shares_memory(assert_quantizes_alike(x, recipe, scales=scales).scales, scales)


@pytest.mark.parametrize("recipe", [name for name in RECIPES if "1x128" in name and "ue8m0" in name])
def test_power_of_two_scales_beside_every_threshold(recipe):
    assert_quantizes_alike(beside_powers_of_two(recipe), recipe)


@pytest.mark.parametrize(("recipe", "layout"), [*IN_LAYOUTS, ("mxfp4", "cdna4"), ("nvfp4", "8x4")])
def test_layouts(recipe, layout):
    for shape in LAYOUT_SHAPES:
        assert_round_trips_alike(gaussian(shape) * np.exp2(3 * gaussian(shape, seed=1)), recipe, layout=layout)


@pytest.mark.parametrize(("recipe", "options", "error", "cause"), REFUSED)
def test_what_the_kernels_lack_is_refused(recipe, options, error, cause):
    with pytest.raises(error, match=cause):
        fastpath.quantize(gaussian((4, 96)), recipe, **options)


def test_fewest_axes():
    assert_round_trips_alike(gaussian(()), "fp8-e5m2-tensor")
    assert_round_trips_alike(gaussian(77), "nvfp4", swizzle=True)
    assert_round_trips_alike(gaussian((1, 5, 40)), "nvfp4", global_scale=[0.5])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("recipe", [*SCHEMES, "nvfp4:te"])
def test_dequantize_any_codes_under_any_scales(recipe, dtype):
    rng, scheme, shape = np.random.default_rng(2), fpsim.get_recipe(recipe).scheme, (256, 256)
    codes = rng.integers(1 << scheme.element.bits, size=shape, dtype=np.uint8)
    codes[::2] = np.where(np.isfinite(fpsim.decode(codes[::2], scheme.element)), codes[::2], 1)
    if scheme.scale_format:
        scales = np.sort(rng.integers(256, size=scheme.scales_shape(shape), dtype=np.uint8), axis=0)
    else:
        scales = rng.integers(1 << 32, size=scheme.scales_shape(shape), dtype=np.uint32).view(np.float32)
        scales.reshape(-1)[1:8] = np.float32([0, np.inf, np.nan, -np.inf, 1e-45, -0.0, 1])[: scales.size - 1]
    for global_scale in (0.37, 1e-42, 1e36) if scheme.two_level else (None,):
        q = Quantized(codes, scales, global_scale, recipe)
        got, expected = fastpath.dequantize(fpsim.pack(q), dtype), fpsim.dequantize(q, dtype)
        assert_same_bits(fastpath.dequantize(q, dtype), got)
        # IEEE 754 does not say which of two NaN operands a product keeps.
        both_nan = np.isnan(fpsim.decode(codes, scheme.element)) & np.isnan(got) & np.isnan(expected)
        assert_same_bits(np.where(both_nan, expected, got), expected)


@pytest.mark.parametrize("recipe", ["nvfp4", "fp8-e4m3fn-tensor", "fp8-e5m2-tensor"])
def test_dequantize_breaks_bfloat16_ties_to_even(recipe):
    """Each of these factors makes a tie with some significands only. One call each, as a tie affects its whole span."""
    element = fpsim.get_recipe(recipe).scheme.element
    codes = (np.arange(256) % (element.max_code + 1)).astype(np.uint8)
    for factor in np.float32([*range(17, 400, 2), *np.ldexp([1, 3, 5], -133)]):
        scales, global_scale = (np.full(16, 0x38, np.uint8), factor) if recipe == "nvfp4" else (factor, None)
        q = fpsim.pack(Quantized(codes, scales, global_scale, recipe))
        assert_same_bits(fastpath.dequantize(q, "bfloat16"), fpsim.dequantize(q, "bfloat16"))


def test_dequantize_takes_scales_in_their_own_dtype_and_any_view_of_swizzled_ones():
    q = fastpath.quantize(gaussian((130, 64)), "nvfp4", swizzle=True)
    unusual = Packed(
        q.data, q.scales.reshape(64, 16).view("float8_e4m3fn"), float(q.global_scale), "nvfp4", q.shape, True
    )
    assert_same_bits(fastpath.dequantize(unusual), fpsim.dequantize(q))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp8-e4m3", "fp8-e4m3fn-128x128", "fp8-e4m3fn-tensor"])
def test_offsets_past_2_to_the_31(recipe):
    """Needs about 7 GB. Untouched zeros take no memory, so only the rows at the far end hold values."""
    x = np.zeros(((1 << 19) + 128, 4096), DTYPES[1])
    x[-128:] = tail = gaussian((128, 4096), x.dtype)
    assert fastpath.amax(x) == fpsim.amax(tail)
    assert_same_bits(fastpath.encode(x, "e4m3fn")[-128:], fpsim.encode(tail, "e4m3fn"))
    q = fastpath.quantize(x, recipe, swizzle=recipe == "nvfp4")
    expected = fpsim.pack(fpsim.quantize(tail, recipe))
    assert_same_bits(q.data[-128:], expected.data)
    assert_same_bits(fastpath.dequantize(q, x.dtype)[-128:], fpsim.dequantize(expected, x.dtype))
