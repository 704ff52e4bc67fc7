from contextlib import contextmanager, nullcontext
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim import Packed, Quantized
from tests.gpu.support import assert_same_bits, gaussian, gpu, on_device, runtime, torch
from tests.gpu.worker import Lazy

aot, gemm_plan = Lazy("fastpath.gpu.aot"), Lazy("fastpath.gpu.gemm_plan")

PAIRS = [
    ("fp8-e4m3fn-tensor", "fp8-e5m2-tensor"),
    ("fp8-e5m2-row", "fp8-e4m3fn-row"),
    ("fp8-e4m3fnuz-tensor", "fp8-e5m2fnuz-row"),
    ("fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128"),
    ("fp8-e5m2fnuz-128x128", "fp8-e4m3fn-1x128"),
    ("nvfp4", "nvfp4"),
    ("nvfp4:te", "nvfp4-2d"),
    ("nvfp4-1level", "nvfp4:compressed-tensors"),
    ("mxfp4", "mxfp4"),
    ("mxfp8-e4m3", "mxfp8-e5m2"),
    ("mxfp6-e2m3", "mxfp6-e3m2"),
    ("mxfp8-e4m3", "mxfp4"),
    ("fp8-e4m3fn-1x128", "mxfp4"),
    ("fp8-e5m2-row", "nvfp4-2d"),
]
EVERY_PAIR = pytest.mark.parametrize(("left", "right"), PAIRS)


def summable(recipe, shape, seed):
    """An operand whose products add up exactly in float32, and in 14 bits wherever an FP8 accumulator adds them."""
    rng, recipe = np.random.default_rng(seed), fpsim.get_recipe(recipe)
    scheme = recipe.scheme
    codes = fpsim.encode(rng.choice([-3, -1, -0.5, 0, 0.5, 1, 1.5, 2], shape), scheme.element)
    choices = [0.5, 1, 2] if scheme.family == "mx" else [0.5, 1.5, 2.5] if seed % 2 else [0.75, 1.75]
    scales = np.asarray(rng.choice(choices, scheme.scales_shape(shape)), np.float32)
    scales = fpsim.encode(scales, scheme.scale_format) if scheme.scale_format else scales
    global_scale = (4, 32)[seed % 2] if recipe.global_divides else (3, 0.625)[seed % 2]
    return Quantized(codes, scales, np.float32(global_scale) if scheme.two_level else None, recipe)


def operands(left, right, m, n, k):
    return summable(left, (m, k), 1), summable(right, (n, k), 2)


def with_junk_padding(q, swizzle):
    """Packed, with NaN in the swizzle's padding and a large code in an odd row's spare nibble."""
    swizzle = swizzle and q.recipe.scheme.scale_format is not None
    packed = fpsim.pack(q, swizzle=swizzle)
    data, scales = packed.data.copy(), packed.scales
    if q.recipe.scheme.element.bits == 4 and q.shape[1] % 2:
        data[:, -1] |= 0x70
    if swizzle:
        scales = np.where(fpsim.swizzle(np.ones_like(q.scales)), scales, np.uint8(0xFF))
    return Packed(on_device(data), on_device(scales), q.global_scale, q.recipe, q.shape, swizzle)


def check_product(got, a, b, **options):
    expected = fpsim.scaled_mm(a, b, **options)
    assert np.count_nonzero(expected.astype(np.float32)) > expected.size // 2
    assert_same_bits(got, expected, any_nan=True)


@contextmanager
def planned_for(target):
    """Has the interpreter follow a GPU's plan: its method, its tiles and its FP8 operands."""
    if not runtime.INTERPRETED:
        pytest.skip("a GPU follows its own plan")
    with mock.patch("fastpath.gpu.gemm.plan_for", lambda *args: gemm_plan.plan_for(*args[:-1], aot.TARGETS[target])):
        yield


@EVERY_PAIR
def test_ragged_sizes_and_junk_in_the_padding(left, right):
    for shape, swizzle in (((131, 135, 277), True), ((3, 17, 33), False), ((20, 1, 256), True)):
        a, b = operands(left, right, *shape)
        check_product(gpu.scaled_mm(with_junk_padding(a, swizzle), with_junk_padding(b, not swizzle)), a, b)
    check_product(gpu.scaled_mm(a, b), a, b)


@EVERY_PAIR
def test_hoppers_plans(left, right):
    with planned_for("sm_90"):
        for shape, fast_accum in (((130, 70, 150), False), ((5, 70, 150), True)):
            a, b = operands(left, right, *shape)
            check_product(gpu.scaled_mm(with_junk_padding(a, True), b, fast_accum=fast_accum), a, b)


@pytest.mark.parametrize(("left", "right"), [("mxfp4", "mxfp4"), ("mxfp8-e4m3", "mxfp8-e5m2")])
def test_blackwells_plan_for_mx(left, right):
    if not hasattr(Lazy("triton.runtime.interpreter").InterpreterBuilder, "create_dot_scaled"):
        pytest.skip("this Triton cannot interpret dot_scaled")
    a, b = operands(left, right, 130, 70, 301)
    with planned_for("sm_100"):
        check_product(gpu.scaled_mm(with_junk_padding(a, True), with_junk_padding(b, False)), a, b)


def test_every_tile_of_a_tall_product_is_written():
    a, b = operands("fp8-e4m3fn-row", "fp8-e4m3fn-row", 9 * 128 + 1, 130, 16)
    with planned_for("sm_90") if runtime.INTERPRETED else nullcontext():
        check_product(gpu.scaled_mm(a, b), a, b)


@pytest.mark.parametrize("out_dtype", ["float32", "float16", "bfloat16", "e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
@pytest.mark.parametrize("recipe", ["nvfp4", "fp8-e4m3fn-row"])
def test_bias_then_out_scale_then_one_rounding(recipe, out_dtype):
    a, b = operands(recipe, recipe, 9, 21, 64)
    bias = (np.arange(42) / 4 - 3).astype(ml_dtypes.bfloat16)
    got = gpu.scaled_mm(a, b, bias=on_device(bias)[::2], out_scale=on_device(np.float32(5)), out_dtype=out_dtype)
    check_product(got, a, b, bias=bias[::2], out_scale=5, out_dtype=out_dtype)


@pytest.mark.parametrize("recipe", ["nvfp4", "fp8-e4m3fn-row", "fp8-e5m2-1x128"])
@pytest.mark.parametrize("split_k", [2, 1000])
def test_split_k_adds_the_bias_once(recipe, split_k):
    a, b = operands(recipe, recipe, 5, 19, 1100)
    options = {"bias": np.arange(19, dtype=np.float32), "out_scale": 0.5}
    check_product(gpu.scaled_mm(a, b, split_k=split_k, **options), a, b, **options)


@EVERY_PAIR
def test_gaussians_are_within_the_bound_of_a_14_bit_accumulator(left, right):
    a, b = fpsim.quantize(gaussian((33, 200), seed=1), left), fpsim.quantize(gaussian((18, 200), seed=2), right)
    magnitudes = np.abs(fpsim.dequantize(a)) @ np.abs(fpsim.dequantize(b)).T
    # A step adds 128 products and carries 4 partial sums, and each may lose its last kept place.
    bound = magnitudes * (200 + 8) * 2.0**-24 + (0 if runtime.INTERPRETED else magnitudes * 136 * 2.0**-13)
    assert (np.abs(gpu.scaled_mm(a, b) - fpsim.scaled_mm(a, b)) <= bound).all()


@EVERY_PAIR
def test_nan_reaches_its_own_row_and_column_only(left, right):
    a, b = operands(left, right, 140, 20, 160)
    scheme = a.recipe.scheme
    if not scheme.per_tensor:
        a.scales[-1, -1] = scheme.scale_format.nan_code if scheme.scale_format else np.nan
    if (nan_code := b.recipe.scheme.element.nan_code) is not None:
        b.codes[7, 159] = nan_code
    got = gpu.scaled_mm(a, b)
    assert 0 < np.isnan(got).mean() < 0.5
    check_product(got, a, b)


@pytest.mark.parametrize("recipe", ["nvfp4-1level", "mxfp4", "mxfp6-e3m2", "mxfp8-e5m2"])
def test_every_code_under_every_scale(recipe):
    scheme = fpsim.get_recipe(recipe).scheme
    count, top = 1 << scheme.element.bits, scheme.scale_format.max_code
    finite = np.flatnonzero(np.isfinite(fpsim.decode(np.arange(count), scheme.element)))
    # One product an output, under scales that are extreme in opposite directions.
    for scale in (0, 1, 8, top // 2, top - 1, top):
        a = Quantized(
            finite[:, None], np.full((len(finite), 1), scale or scheme.family == "nvfp4", np.uint8), None, recipe
        )
        b = Quantized(finite[:, None], np.full((len(finite), 1), max(top - scale, 1), np.uint8), None, recipe)
        expected = fpsim.scaled_mm(a, b)
        assert expected.any()
        assert_same_bits(gpu.scaled_mm(a, b) + np.float32(0), expected + np.float32(0))


@pytest.mark.parametrize(("first", "second"), [(2.0**-75, 2.0**-76), (2.0**120, 2.0**-120), (2.0**-120, 2.0**120)])
def test_tensor_scales_whose_product_or_partial_product_leaves_float32(first, second):
    codes = fpsim.encode(np.full((2, 32), 4096.0), "e5m2")
    a, b = (Quantized(codes, np.float32(scale), None, "fp8-e5m2-tensor") for scale in (first, second))
    check_product(gpu.scaled_mm(a, b), a, b)


def test_empty_products():
    assert gpu.scaled_mm(*operands("nvfp4", "nvfp4", 0, 3, 16)).shape == (0, 3)
    bias = np.float32([1, 2, 3])
    for recipe in ("nvfp4", "fp8-e4m3fn-row"):
        assert_same_bits(gpu.scaled_mm(*operands(recipe, recipe, 2, 3, 0), bias=bias), np.stack([bias, bias]))


def test_quantize_feeds_the_product_without_leaving_the_device():
    x = on_device(np.float32([[6, -3, 1.5, 0.5] * 8, [448 * 6] * 32]))
    q = gpu.quantize(x, "nvfp4", swizzle=True)
    got = gpu.scaled_mm(q, q, out_dtype=torch.bfloat16)
    assert got.device == x.device
    check_product(got, q.unpack(), q.unpack(), out_dtype="bfloat16")


def test_bad_arguments_are_named():
    a, b = operands("nvfp4", "nvfp4", 2, 3, 32)
    for unit in ("exact", "blackwell-fp4"):
        with pytest.raises(NotImplementedError, match=unit):
            gpu.scaled_mm(a, b, unit=unit)
    with pytest.raises(ValueError, match="K differ"):
        gpu.scaled_mm(a, summable("nvfp4", (3, 16), 0))
