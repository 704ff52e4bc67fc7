"""fastpath.functional.scaled_mm, called as torch's is."""

import inspect

import numpy as np
import pytest

import fastpath
import fpsim
from fpsim.records.arguments import to_numpy
from fpsim.records.formats import LIBRARY_NAMES
from tests.matmul.support import assert_same_bits, random_operand

torch = pytest.importorskip("torch", reason="pip install '.[gpu]'")
F = torch.nn.functional
Scaling, SWIZZLED, PLAIN = F.ScalingType, F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE


def typed(codes, fmt):
    return torch.from_numpy(codes).view(getattr(torch, LIBRARY_NAMES[fmt] + "_x2" * (fmt.bits == 4)))


def torch_arguments(q, side, swizzle=True):
    scheme = q.recipe.scheme
    packed = fpsim.pack(q, swizzle=swizzle and scheme.scale_format is not None)
    mat = typed(packed.data, scheme.element)
    scales = typed(packed.scales, scheme.scale_format) if scheme.scale_format else torch.from_numpy(packed.scales)
    if scheme.block[1] is None:
        recipe = Scaling.TensorWise if scheme.per_tensor else Scaling.RowWise
        scales = scales.T if side == "b" and scales.ndim else scales
    else:
        recipe = getattr(Scaling, "BlockWise{}x{}".format(*scheme.block))
    if scheme.block[1] == 128:
        scales = F.pad(scales, (0, -scales.shape[1] % 4), value=np.nan).T if scheme.tiled else scales.T.contiguous().T
    layout = SWIZZLED if packed.swizzled else PLAIN
    if scheme.two_level:
        scales, recipe, layout = [scales, torch.tensor([q.global_scale])], [recipe, Scaling.TensorWise], [layout, PLAIN]
    named = {"mat": mat if side == "a" else mat.T, "scale": scales, "scale_recipe": recipe, "swizzle": layout}
    return {f"{name}_{side}": value for name, value in named.items()}


def call(rng, left, right, swizzle=True):
    a, b = random_operand(rng, left, (128, 384)), random_operand(rng, right, (256, 384))
    return a, b, torch_arguments(a, "a", swizzle) | torch_arguments(b, "b", swizzle)


def on_meta(value):
    if isinstance(value, list):
        return [on_meta(item) for item in value]
    return value.to("meta") if isinstance(value, torch.Tensor) else value


def test_the_signature_is_torchs():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (fastpath.functional.scaled_mm, F.scaled_mm))
    assert [(p.name, p.default) for p in ours if p.kind != p.KEYWORD_ONLY] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        *((name, name) for name in ("nvfp4", "nvfp4-1level", "mxfp4", "mxfp8-e4m3", "fp8-e4m3fnuz-row")),
        ("fp8-e5m2-tensor", "fp8-e4m3fn-tensor"),
        ("fp8-e4m3fn-1x128", "fp8-e4m3fn-1x128"),
        ("fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128"),
        ("fp8-e4m3fn-128x128", "fp8-e4m3fn-1x128"),
    ],
)
@pytest.mark.parametrize("swizzle", [True, False])
def test_every_recipe(rng, left, right, swizzle):
    a, b, arguments = call(rng, left, right, swizzle)
    bias = torch.linspace(-9, 9, 256, dtype=torch.bfloat16)
    got = fastpath.functional.scaled_mm(**arguments, bias=bias)
    assert_same_bits(to_numpy(got), fastpath.scaled_mm(a, b, bias=bias, out_dtype="bfloat16"))
    shapes_only = {name: on_meta(value) for name, value in arguments.items()}
    assert fastpath.functional.scaled_mm(**shapes_only).shape == got.shape
    if swizzle and left != "mxfp4":  # torch's own check counts MXFP4's scales from the packed K
        assert F.scaled_mm(**shapes_only).shape == got.shape


@pytest.mark.parametrize("recipe", ["fp8-e4m3fn-tensor", "fp8-e5m2-row"])
def test_equal_to_torch_where_it_runs_on_cpu(rng, recipe):
    a, b = (fpsim.quantize(rng.choice(np.float32([-7, -3.5, 7, 14]), (n, 32)), recipe) for n in (16, 48))
    arguments = torch_arguments(a, "a") | torch_arguments(b, "b") | {"output_dtype": torch.float32}
    assert_same_bits(fastpath.functional.scaled_mm(**arguments).numpy(), F.scaled_mm(**arguments).numpy())


def test_row_major_scales_that_cannot_be_swizzled_need_no_swizzle_argument(rng):
    a, b = random_operand(rng, "mxfp4", (5, 64)), random_operand(rng, "mxfp4", (7, 64))
    arguments = torch_arguments(a, "a", False) | torch_arguments(b, "b", False) | {"swizzle_a": None, "swizzle_b": None}
    got = fastpath.functional.scaled_mm(**arguments, output_dtype=torch.float32)
    assert_same_bits(got.numpy(), fastpath.scaled_mm(a, b))


def test_an_empty_sum_is_zero_whatever_the_scales_and_the_bias_as_in_torch():
    empty, scale = torch.ones(16, 0).to(torch.float8_e4m3fn), (torch.tensor(-torch.inf), Scaling.TensorWise)
    for function in (F.scaled_mm, fastpath.functional.scaled_mm):
        got = function(empty, empty.T, *scale, *scale, bias=torch.ones(16).bfloat16())
        assert got.view(torch.int16).tolist() == [[0] * 16] * 16


@pytest.mark.parametrize("unit", [None, "blackwell-fp4"])
@pytest.mark.parametrize("scale", [0.0, -2.0, np.inf])
def test_any_global_scale_multiplies_as_in_torch(rng, scale, unit):
    def product(global_scale, **more):
        scales = {"scale_a": [arguments["scale_a"][0], torch.tensor(global_scale)], "output_dtype": torch.float32}
        return fastpath.functional.scaled_mm(**arguments | scales, unit=unit, **more)

    arguments, bias = call(rng, "nvfp4", "nvfp4")[2], torch.linspace(1, 9, 256)
    if scale == 0:
        assert_same_bits(product(scale, bias=bias).numpy(), bias.repeat(128, 1).numpy())
    else:
        assert_same_bits(product(scale).numpy(), (product(1.0) * scale).numpy())


def test_a_unit_and_other_contraction_axes(rng):
    a, b, arguments = call(rng, "fp8-e4m3fn-tensor", "fp8-e4m3fn-tensor")
    arguments |= {"mat_b": arguments["mat_b"].T, "contraction_dim": (1, -1), "output_dtype": torch.float32}
    got = fastpath.functional.scaled_mm(**arguments, use_fast_accum=True, unit="hopper", split_k=2)
    assert_same_bits(got.numpy(), fastpath.scaled_mm(a, b, unit="hopper", fast_accum=True, split_k=2))


@pytest.mark.parametrize(
    ("left", "right", "change", "message"),
    [
        ("nvfp4", "nvfp4-1level", {}, "only scale_a has a global scale"),
        ("nvfp4-1level", "nvfp4", {}, "only scale_b has a global scale"),
        ("nvfp4", "nvfp4", {"scale_recipe_a": Scaling.BlockWise1x16}, "one recipe"),
        ("nvfp4-1level", "mxfp4", {}, "blocks differ"),
        ("mxfp4", "mxfp4", {"scale_recipe_b": Scaling.RowWise}, "no scheme"),
        ("mxfp4", "mxfp4", {"scale_a": torch.zeros(5, dtype=torch.uint8)}, "swizzled scales"),
        ("mxfp4", "mxfp4", {"scale_a": torch.zeros(2048, dtype=torch.uint8), "swizzle_a": None}, "if they are swiz"),
        ("mxfp4", "mxfp4", {"swizzle_a": None}, "swizzle_a is needed"),
        ("nvfp4", "nvfp4", {"swizzle_b": []}, "swizzle_b is needed"),
        ("mxfp4", "mxfp4", {"scale_a": torch.zeros(128, 12, dtype=torch.uint8), "swizzle_a": None}, "is needed"),
        ("mxfp4", "mxfp4", {"swizzle_a": F.SwizzleType(7)}, "must be NO_SWIZZLE or"),
        ("nvfp4", "nvfp4", {"swizzle_a": [SWIZZLED, SWIZZLED]}, "NO_SWIZZLE for a global scale"),
        ("mxfp4", "mxfp4", {"mat_a": torch.zeros(4, 4)}, "float8 dtype"),
        ("fp8-e5m2-row", "fp8-e5m2-row", {"scale_b": torch.ones(256, 1)}, r"shape \(1, 256\)"),
        ("fp8-e5m2-tensor", "fp8-e5m2-tensor", {"contraction_dim": (0, 0)}, "K differ"),
    ],
)
def test_errors(rng, left, right, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastpath.functional.scaled_mm(**call(rng, left, right)[2] | change)
