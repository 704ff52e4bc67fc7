from itertools import cycle

import numpy as np
import pytest

import fpsim
from fpsim import Packed, Quantized
from tests.fastpath.serving_cases import (
    IN_LAYOUTS,
    LAYOUT_SHAPES,
    LIMITED,
    OTHER_BLOCKS,
    REFUSED,
    beside_powers_of_two,
    given_scales,
)
from tests.gpu.support import (
    DTYPES,
    RECIPES,
    assert_same_bits,
    check_round_trip,
    extremes,
    gaussian,
    gpu,
    gpu_tiles,
    nudged,
    on_device,
    planted_ties,
    runtime,
    torch,
)

TWO_LEVEL = [name for name in RECIPES if fpsim.get_recipe(name).scheme.two_level]
LAYOUTS = [
    "nvfp4",
    "nvfp4-2d",
    "mxfp6-e3m2",
    *(f"fp8-e4m3fn-{block}" for block in ("tensor", "row", "1x128", "128x128")),
]


def test_the_declared_recipes_and_formats():
    assert gpu.RECIPES == RECIPES
    assert list(fpsim.FORMATS) == gpu.FORMATS


@pytest.mark.long
@pytest.mark.parametrize("recipe", [*RECIPES, *LIMITED])
def test_ties_and_extremes(recipe):
    for dtype in DTYPES:
        check_round_trip(planted_ties(recipe, dtype), recipe, dtype=dtype)
        check_round_trip(extremes(dtype), recipe, dtype=dtype)


@pytest.mark.parametrize("recipe", TWO_LEVEL)
def test_ties_under_a_given_global_scale(recipe):
    for global_scale, dtype in zip(
        (0.0137, 0.31, 7.3, 3.1e-35, 2.9e34), ("bfloat16", "float16", *["float32"] * 3), strict=True
    ):
        check_round_trip(planted_ties(recipe, dtype, global_scale=global_scale), recipe, global_scale=global_scale)


@pytest.mark.parametrize("recipe", ["nvfp4:modelopt", "nvfp4:compressed-tensors"])
def test_a_negative_element_loses_its_sign_just_where_its_quotient_underflows(recipe):
    x = np.full((1, 16), 6 * 2.0**30, DTYPES["bfloat16"])
    x[0, 1:] = -(2.0**-120) * np.linspace(0.95, 1.06, 15)
    for global_scale in nudged(np.ones(3, np.float32), [-1, 0, 1]) * 2.0 ** (-30 if "tensors" in recipe else 30):
        assert set(fpsim.quantize(x, recipe, global_scale=global_scale).codes[0, 1:]) == {0, 8}
        check_round_trip(x, recipe, global_scale=global_scale)


@pytest.mark.parametrize("recipe", TWO_LEVEL)
def test_extreme_global_scales(recipe):
    scales = (1e-45, 2.0**-121, 2.0**-120, 2.0**-111, 2.0**-110, 2.0**110, 2.0**111, 2.0**120, 3e38)
    for global_scale, dtype in zip(scales, cycle(DTYPES)):
        check_round_trip(extremes(dtype), recipe, global_scale=global_scale)


@pytest.mark.parametrize("recipe", [*TWO_LEVEL, "fp8-e5m2-tensor", "fp8-e4m3fnuz-128x128:rocm224"])
def test_tensors_that_are_all_extreme(recipe):
    for dtype, rows in {"float32": (1, 2, 3, 20, 40), "bfloat16": (3, 12), "float16": (3, 12)}.items():
        for row in rows:
            check_round_trip(extremes(dtype)[row : row + 1], recipe)


@pytest.mark.parametrize("recipe", LAYOUTS)
def test_any_shape(recipe):
    scheme = fpsim.get_recipe(recipe).scheme
    shapes = [(1, 1), (130, 33), (2, 2, 17, 3), (0, 16), (3, 0), (0, 2, 5)]
    for shape in shapes + [(131,), (0,)] * (not scheme.tiled) + [()] * scheme.per_tensor:
        check_round_trip(gaussian(shape), recipe)
        if scheme.scale_format:
            check_round_trip(gaussian(shape), recipe, swizzle=True)


@pytest.mark.parametrize("recipe", LAYOUTS)
def test_many_programs_with_ragged_edges(recipe):
    scheme = fpsim.get_recipe(recipe).scheme
    with gpu_tiles():
        x = gaussian((2, 131 if scheme.block[0] == 128 else 35, 301), "bfloat16")
        check_round_trip(x, recipe, swizzle=scheme.family == "nvfp4", dtype="bfloat16")
        check_round_trip(gaussian((131, 70)), recipe, swizzle=scheme.family == "mx")
    with gpu_tiles(large=False):
        check_round_trip(gaussian((17, 257), "float16"), recipe)


@pytest.mark.parametrize("recipe", OTHER_BLOCKS)
def test_other_blocks(recipe):
    check_round_trip(planted_ties(recipe, "float32"), recipe)
    for shape in (0, 16), (3, 0):
        check_round_trip(gaussian(shape), recipe)
    with gpu_tiles():
        check_round_trip(gaussian((2, 35, 301) if "1x" in recipe else (2, 131, 70), "bfloat16"), recipe)


@pytest.mark.parametrize(
    "recipe",
    [
        *(name for name in TWO_LEVEL if "2d" not in name),
        *("mxfp4", "mxfp8-e5m2", "fp8-e4m3fn-tensor", "fp8-e4m3fn-column:vllm-token", "fp8-e4m3fnuz-row:vllm"),
        *("fp8-e4m3fn-128x128:te-ue8m0", "fp8-e4m3fn-1x128:vllm-ue8m0", "fp4-e2m1-1x32:deepgemm"),
    ],
)
def test_given_scales(recipe):
    for x in planted_ties(recipe, "float32"), extremes("bfloat16"):
        for scales in given_scales(x, recipe):
            check_round_trip(x, recipe, scales=scales)


def test_given_scales_on_the_device_under_many_programs():
    x = gaussian((2, 35, 301), "float16")
    for recipe in "fp8-e4m3fn-tensor:vllm-token", "fp8-e4m3fn-column", "fp8-e5m2-row":
        with gpu_tiles():
            check_round_trip(on_device(x), recipe, scales=on_device(given_scales(x, recipe)[0]))


@pytest.mark.parametrize("recipe", [name for name in RECIPES if "1x128" in name and "ue8m0" in name])
def test_power_of_two_scales_beside_every_threshold(recipe):
    check_round_trip(beside_powers_of_two(recipe), recipe)


@pytest.mark.parametrize(("recipe", "layout"), IN_LAYOUTS)
def test_layouts(recipe, layout):
    for shape in LAYOUT_SHAPES:
        check_round_trip(on_device(gaussian(shape)), recipe, layout=layout)
    with gpu_tiles():
        check_round_trip(gaussian((35, 600)), recipe, layout=layout)


@pytest.mark.parametrize(
    ("recipe", "options", "error", "cause"), [*REFUSED, ("mxfp4", {"layout": "cdna4"}, NotImplementedError, "CDNA4")]
)
def test_what_the_kernels_lack_is_refused(recipe, options, error, cause):
    with pytest.raises(error, match=cause):
        gpu.quantize(gaussian((4, 96)), recipe, **options)


def test_rows_longer_than_a_program():
    x = gaussian((3, 70_000))
    x[1, -1], x[2, 40_000] = 1e4, np.nan
    check_round_trip(x, "fp8-e5m2-row")
    check_round_trip(x[:2], "fp8-e5m2-tensor")


@pytest.mark.parametrize("recipe", LAYOUTS)
def test_strided_tensors(recipe):
    x = on_device(gaussian((2, 20, 70), "bfloat16"))
    for view in (x[0].T, x[:, 1::2, 3:-2:2], x.permute(2, 0, 1)[:2], x[1, :1].expand(4, 70)):
        check_round_trip(view, recipe)
        assert_same_bits(gpu.amax(view), fpsim.amax(view))


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4:compressed-tensors", "nvfp4-2d"])
def test_a_global_scale_per_expert(recipe):
    x = gaussian((3, 18, 40)) * np.float32([1e-36, 3, 700])[:, None, None]
    scales = fpsim.expert_scales(x, recipe)
    check_round_trip(x, recipe, global_scale=scales)
    check_round_trip(on_device(x), recipe, global_scale=on_device(scales), swizzle=True)


def test_the_result_does_not_alias_the_callers_global_scale():
    scale = on_device(np.float32(0.5))
    q = gpu.quantize(on_device(gaussian((2, 16))), "nvfp4", global_scale=scale)
    scale.mul_(2)
    assert q.global_scale.item() == 0.5


def test_amax_ignores_what_is_not_finite():
    for x in (extremes("bfloat16")[4:150], np.float16([np.nan, -np.inf]), np.zeros((0, 3), np.float32), np.float32(-2)):
        assert_same_bits(gpu.amax(x), fpsim.amax(x))


@pytest.mark.parametrize("recipe", ["nvfp4:te", "mxfp4:gguf", "mxfp6-e2m3", "mxfp8-e5m2", "fp8-e4m3fnuz-row:torchao"])
def test_dequantize_every_code_under_every_scale(recipe):
    scheme = fpsim.get_recipe(recipe).scheme
    codes = np.tile(np.arange(257) % (1 << scheme.element.bits), (256, 1)).astype(np.uint8)
    each = np.arange(256, dtype=np.uint8)
    each = each if scheme.scale_format else fpsim.decode(each, "e8m0") * np.float32(0.77)
    scales = np.broadcast_to(each[:, None], scheme.scales_shape(codes.shape))
    q = Quantized(codes, scales, np.float32(0.3) if scheme.two_level else None, recipe)
    for dtype in DTYPES:
        assert_same_bits(gpu.dequantize(q, dtype), fpsim.dequantize(q, dtype), any_nan=True)


def test_dequantize_takes_torchs_narrow_dtypes():
    q = gpu.quantize(on_device(gaussian((5, 64))), "nvfp4", swizzle=True)
    data, scales = q.data.view(torch.float4_e2m1fn_x2), q.scales.view(torch.float8_e4m3fn).reshape(32, 16)
    assert_same_bits(gpu.dequantize(Packed(data, scales, q.global_scale, "nvfp4", q.shape, True)), fpsim.dequantize(q))


def test_bad_arguments_are_named():
    x = gaussian((4, 32))
    q = gpu.quantize(x, "nvfp4")
    with pytest.raises(NotImplementedError, match="mxfp4:gguf"):
        gpu.quantize(x, "mxfp4:gguf")
    with pytest.raises(ValueError, match="finite and positive"):
        gpu.quantize(x, "nvfp4", global_scale=0.0)
    with pytest.raises(ValueError, match="no global scale"):
        gpu.quantize(x, "mxfp4", global_scale=on_device(np.float32(1)))
    with pytest.raises(ValueError, match="float32 scales"):
        gpu.quantize(x, "fp8-e5m2-row", swizzle=True)
    with pytest.raises(ValueError, match="packs to"):
        gpu.dequantize(Packed(q.data[:2], q.scales, q.global_scale, "nvfp4", q.shape))
    with pytest.raises(ValueError, match="need scales of shape"):
        gpu.dequantize(Packed(q.data, q.scales, q.global_scale, "nvfp4", q.shape, swizzled=True))
    with pytest.raises(ValueError, match="needs a global scale"):
        gpu.dequantize(Packed(q.data, q.scales, None, "nvfp4", q.shape))


@pytest.mark.slow
def test_offsets_past_two_to_the_31():
    if runtime.INTERPRETED:
        pytest.skip("needs a GPU with 12 GB")
    tail = gaussian((16, 4096), "bfloat16")
    x = torch.zeros((2**19 + 16, 4096), dtype=torch.bfloat16, device="cuda")
    x[-16:] = on_device(tail)
    got = gpu.dequantize(gpu.quantize(x, "nvfp4", swizzle=True), "bfloat16")[-16:]
    assert_same_bits(got, fpsim.dequantize(fpsim.quantize(tail, "nvfp4"), "bfloat16"))
