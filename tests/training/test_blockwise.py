import copy
from types import SimpleNamespace

import pytest

import fastpath
import fpsim
from fpsim.golden.cases.summable import linear_inputs
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.training import blockwise_recipes
from tests.training.support import assert_same, gaussian, need_torch, tensor

torch = need_torch()
nn, Blockwise = torch.nn, fastpath.nn.BlockwiseQuantLinear
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
SIBLINGS = [(FN, FNUZ), (torch.float8_e5m2, torch.float8_e5m2fnuz)]


def weight_values(layer):
    q = fpsim.Quantized(layer.weight.view(torch.uint8), layer.scale, None, layer.recipe)
    return fpsim.dequantize(q)


@pytest.mark.parametrize("dtype", [dtype for pair in SIBLINGS for dtype in pair], ids=str)
def test_each_type_is_kept_and_used_on_ragged_sizes(dtype):
    recipes = blockwise_recipes(dtype)
    inputs = linear_inputs(*recipes, (2, 3, 200), 130, WIDE_DTYPES["bfloat16"])
    linear = nn.Linear(200, 130, dtype=torch.bfloat16)
    linear.load_state_dict({name: tensor(inputs[name]) for name in ("weight", "bias")})
    layer, x = Blockwise.from_float(linear, dtype), tensor(inputs["x"]).requires_grad_()
    assert layer.fp8_dtype == Blockwise(4, 4, dtype=dtype).weight.dtype == dtype
    output, stored = fpsim.blockwise_linear(inputs["x"], inputs["weight"], dtype, bias=inputs["bias"])
    assert_same(layer.weight, stored)
    assert_same(layer(x), output)
    layer(x).backward(tensor(inputs["grad_output"]))
    due = fpsim.linear_step(**inputs, recipe=recipes[1], input_recipe=recipes[0])
    assert_same(x.grad, due.grad_input)
    assert_same(layer.bias.grad, due.grad_bias)
    assert linear.bias.grad is None


def test_other_types_and_block_sizes_are_refused():
    for dtype in (torch.bfloat16, torch.int8, torch.float8_e8m0fnu, "e2m1"):
        with pytest.raises(ValueError, match=r"unsupported dtype.*float8_e4m3fnuz"):
            Blockwise(4, 4, dtype=dtype)
    with pytest.raises(ValueError, match="block_size must be 128"):
        Blockwise(4, 4, block_size=64)


@pytest.mark.parametrize(("arch", "dtype"), [("gfx942:sramecc+:xnack-", FNUZ), ("gfx950", FN), (None, FN)])
def test_the_default_is_the_devices_own_type(monkeypatch, arch, dtype):
    monkeypatch.setattr(torch.version, "hip", arch and "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=arch))
    assert Blockwise(4, 4).fp8_dtype == Blockwise.from_float(nn.Linear(4, 4)).fp8_dtype == dtype


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("fn", "fnuz"), SIBLINGS, ids=str)
def test_every_fn_code_loads_into_fnuz_exactly(fn, fnuz, assign):
    source, layer = Blockwise(256, 1, dtype=fn), Blockwise(256, 1, dtype=fnuz)
    source.weight.view(torch.uint8)[0] = torch.arange(256)
    state, due = source.state_dict(), torch.from_numpy(weight_values(source))
    layer.load_state_dict(state, assign=assign)
    assert layer.weight.dtype == fnuz
    assert_same(weight_values(layer), due.where(due.isfinite(), torch.nan) + 0)
    assert_same(weight_values(source), due)
    assert state["weight"].dtype == fn


def test_deepseeks_name_for_the_scales_loads():
    source, model = Blockwise(130, 3), nn.Sequential(Blockwise(130, 3))
    model.load_state_dict({"0.weight": source.weight, "0.weight_scale_inv": source.scale})
    assert_same(weight_values(model[0]), weight_values(source))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(4, 8)}, "does not hold exactly"),
        ({"weight": torch.ones(4, 8).to(torch.float8_e5m2)}, "does not hold exactly"),
        ({"scale": torch.tensor([[3e38]])}, "not finite"),
        ({"scale": torch.ones(2, 2)}, "size mismatch"),
        ({"scale": None}, "loaded together"),
    ],
)
def test_a_checkpoint_that_cannot_load_exactly_changes_nothing(change, message):
    layer, state = Blockwise(8, 4, dtype=FNUZ), Blockwise(8, 4, dtype=FN).state_dict() | change
    before = weight_values(layer)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({name: value for name, value in state.items() if value is not None}, strict=False)
    assert_same(weight_values(layer), before)


def test_copies_and_dtype_casts_keep_the_weight():
    layer, x = Blockwise(140, 6, dtype=FNUZ), tensor(gaussian((3, 140), "bfloat16"))
    other = copy.deepcopy(layer).to(torch.bfloat16)
    assert (other.weight.dtype, other.scale.dtype) == (FNUZ, torch.float32)
    assert_same(other(x), layer(x))
    assert Blockwise(140, 6, bias=True).half().bias.dtype == torch.float16
    empty = Blockwise(140, 6, dtype=FNUZ, device="meta").to_empty(device="cpu")
    empty.load_state_dict(layer.state_dict())
    assert_same(empty(x), layer(x))
