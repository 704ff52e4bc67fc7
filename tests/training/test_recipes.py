"""Weight-only and mixed recipes, quantized backward passes, and static input scales."""

import numpy as np
import pytest

import fastpath
import fpsim
from fpsim.golden.cases.summable import small_integers, summable
from fpsim.records.arguments import WIDE_DTYPES
from tests.training.support import DTYPES, assert_same, gaussian, need_torch, tensor

torch = need_torch()

STATIC = ["nvfp4", "nvfp4:compressed-tensors", "fp8-e4m3fn-tensor", "fp8-e5m2-tensor:torchao"]
SETTINGS = [
    {"recipe": "nvfp4", "input_recipe": "float"},
    {"recipe": "nvfp4", "input_recipe": "fp8-e4m3fn-tensor"},
    {"recipe": "mxfp4", "input_recipe": "fp8-e4m3fn-row"},
    {"recipe": "mxfp8-e4m3", "grad_recipe": "mxfp8-e5m2"},
    {"recipe": "mxfp4", "input_recipe": "mxfp8-e4m3", "grad_recipe": "mxfp4"},
    {"recipe": "nvfp4", "grad_recipe": "mxfp8-e4m3"},
    {"recipe": "fp8-e4m3fn-tensor", "grad_recipe": "fp8-e5m2-tensor", "input_amax": 3.5},
    {"recipe": "fp8-e4m3fn-128x128", "input_recipe": "fp8-e4m3fn-1x128", "grad_recipe": "fp8-e5m2-1x128"},
    {"recipe": "nvfp4", "input_amax": 2.625},
]


def fastpath_step(x, weight, dy, bias=None, **settings):
    leaves = [tensor(array).requires_grad_() for array in (x, weight, *([] if bias is None else [bias]))]
    output = fastpath.nn.quantized_linear(*leaves, **settings)
    return output, *torch.autograd.grad(output, leaves, tensor(dy))


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: " ".join(map(str, settings.values())))
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_is_the_simulators_up_to_the_order_of_its_sums(settings, dtype):
    """Each side is within K roundings of float32, and one of `dtype`, of the same sum of K products."""
    x, weight, dy = (gaussian(shape, dtype, seed) for seed, shape in enumerate([(3, 15, 70), (37, 70), (3, 15, 37)]))
    bias = gaussian(37, dtype, 3)
    due = fpsim.linear_step(x, weight, dy, bias=bias, **settings)
    sizes = fpsim.linear_step(abs(x), abs(weight), abs(dy), bias=abs(bias), **settings)
    for got, expected, size in zip(fastpath_step(x, weight, dy, bias, **settings), due, sizes, strict=True):
        expected, size = expected.astype(np.float64), size.astype(np.float64)
        bound = 74 * 2.0**-24 * size + torch.finfo(got.dtype).eps * abs(expected)
        assert got.dtype == getattr(torch, dtype) and expected.any()
        assert (abs(got.detach().double().numpy() - expected) <= bound).all()


@pytest.mark.parametrize("input_recipe", ["float", "fp8-e4m3fn-row"])
def test_a_mixed_step_has_the_simulators_bits_on_summable_data(input_recipe):
    dtype, nvfp4 = WIDE_DTYPES["float32"], fpsim.get_recipe("nvfp4")
    x = summable("x", fpsim.get_recipe("fp8-e4m3fn-row"), (9, 150), dtype)
    arrays = x, summable("w", nvfp4, (19, 150), dtype), small_integers("dy", (9, 19), dtype)
    due = fpsim.linear_step(*arrays, "nvfp4", input_recipe=input_recipe)
    for got, expected in zip(fastpath_step(*arrays, input_recipe=input_recipe), due[:3], strict=True):
        assert_same(got, expected)


def test_a_weight_only_layer_is_torchs_on_the_quantized_weight():
    layer = fastpath.nn.QuantizedLinear(40, 9, input_recipe="float", dtype=torch.bfloat16)
    x, weight = tensor(gaussian((6, 40), "bfloat16")), tensor(fpsim.fake_quantize(layer.weight, "nvfp4"))
    assert_same(layer(x), torch.nn.functional.linear(x, weight, layer.bias))


def test_backward_operands_are_quantized_along_the_axis_that_is_summed():
    """With an identity for one operand, a product shows the other."""
    values, identity = gaussian((64, 64)) * np.logspace(-4, 4, 64, dtype=np.float32), np.eye(64, dtype=np.float32)
    settings = {"recipe": "mxfp4", "grad_recipe": "mxfp8-e5m2"}
    for step in (fpsim.linear_step, fastpath_step):
        _, dx, dw, *_ = step(identity, identity, values, **settings)
        assert_same(dx + 0, fpsim.fake_quantize(values, "mxfp8-e5m2") + 0)
        assert_same(dw + 0, fpsim.fake_quantize(values.T, "mxfp8-e5m2") + 0)
        _, dx, dw, *_ = step(values, 2 * values, identity, **settings)
        assert_same(dx + 0, fpsim.fake_quantize(2 * values.T, "mxfp4").T + 0)
        assert_same(dw + 0, fpsim.fake_quantize(values.T, "mxfp4").T + 0)


@pytest.mark.parametrize("recipe", STATIC)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_static_scale_is_the_dynamic_one_of_its_amax_and_larger_inputs_saturate(recipe, dtype):
    x, identity = gaussian((8, 32), dtype), np.eye(32, dtype=WIDE_DTYPES[dtype])
    amax, appended = float(abs(x).max()), np.vstack([x, np.full((1, 32), -1000, x.dtype)])
    settings = {"recipe": "mxfp8-e4m3", "input_recipe": recipe} if "fp8" in recipe else {"recipe": recipe}
    for step in (fpsim.linear_step, fastpath_step):
        seen = step(appended, identity, np.eye(9, 32, dtype=x.dtype), input_amax=amax, **settings)[2][:9]
        assert_same(seen[:8] + 0, fpsim.fake_quantize(x, recipe) + 0)
        assert_same(seen[8], np.full(32, -abs(fpsim.fake_quantize(x, recipe)).max()))


@pytest.mark.parametrize("recipe", STATIC)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_static_scale_hides_no_overflow(recipe, bad):
    x = gaussian((2, 16))
    x[1, 3] = bad
    for step in (fpsim.linear_step, fastpath_step):
        output = step(x, x[:1], x[:, :1], recipe=recipe, input_amax=2.0)[0]
        assert output[1, 0] != output[1, 0]
