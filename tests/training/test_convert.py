"""What `convert` does with layers that are wrapped or foreign, and the tools around a converted model."""

import copy
import warnings

import pytest

import fastpath
import fpsim
from tests.training.support import assert_same, need_torch

torch = need_torch()
nn, convert, LeftInFloatWarning = torch.nn, fastpath.nn.convert, fastpath.nn.LeftInFloatWarning
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
INSTALL = "pip install -r tests/training/requirements.txt"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(32, 48), nn.Dropout(), nn.ReLU(inplace=True), nn.Linear(48, 16))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stacked = nn.Parameter(torch.randn(4, 32, 32))


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def awkward_model():
    model = nn.ModuleDict({"plain": nn.Linear(8, 8), "table": nn.Embedding(8, 8), "norm": nn.LayerNorm((4, 8))})
    model.update({"experts": Experts(), "scaled": Scaled(8, 8), "conv": nn.Conv2d(4, 4, 1), "rnn": nn.GRU(8, 8)})
    model.update({"attention": nn.MultiheadAttention(8, 2), "patched": nn.Linear(8, 8), "lazy": nn.LazyLinear(8)})
    model["patched"].forward = lambda x: x
    return model


def test_every_weight_that_stays_in_float_is_named():
    model = awkward_model()
    with pytest.warns(LeftInFloatWarning, match="quantized 1 of 9 modules") as said:
        convert(model)
    lines = str(said[0].message).splitlines()[1:-1]
    named = [name for line in lines for name in line.partition(":")[0].strip().split(", ")]
    assert named == ["experts", "scaled", "conv", "rnn", "attention", "attention.out_proj", "patched", "lazy"]
    assert [each.name for each in fastpath.nn.summary(model) if not each.quantized] == named
    assert "Experts is not a linear layer, and holds stacked itself" in lines[0]


def test_select_accepts_what_it_leaves_out():
    convert(awkward_model(), select=lambda name, _: name == "plain")
    with pytest.warns(LeftInFloatWarning, match="no layer to quantize"):
        convert(mlp(), select=lambda name, _: name == "misspelt")
    with pytest.warns(LeftInFloatWarning, match="1: Experts"):
        convert(nn.Sequential(nn.Linear(8, 8), Experts()), select=lambda _, layer: layer.in_features == 8)


def test_a_parametrized_layer_quantizes_the_weight_that_it_computes():
    layer, x = nn.utils.parametrizations.weight_norm(nn.Linear(32, 8)), torch.randn(4, 32)
    due = fastpath.nn.quantized_linear(x, layer.weight, layer.bias)
    assert_same(copy.deepcopy(convert(layer))(x), due)
    layer(x).sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())
    assert type(nn.utils.parametrize.remove_parametrizations(layer, "weight")) is fastpath.nn.QuantizedLinear
    assert_same(layer(x), due)


def test_layers_under_accelerates_hooks():
    accelerate = pytest.importorskip("accelerate", reason=INSTALL)
    model, x = mlp().eval(), torch.randn(4, 32)
    plain = convert(copy.deepcopy(model))
    convert(accelerate.cpu_offload(model, execution_device="cpu"))
    assert_same(model(x), plain(x))
    assert fastpath.nn.calibrate(model, [x / 2]) == fastpath.nn.calibrate(plain, [x / 2])
    assert_same(model(x), plain(x))


def test_gpt2s_conv1d_is_a_linear_layer_with_its_weight_transposed():
    Conv1D = pytest.importorskip("transformers.pytorch_utils", reason=INSTALL).Conv1D
    layer, x = Conv1D(24, 32), torch.randn(2, 3, 32)
    wide, plain = layer(x), fastpath.nn.QuantizedLinear(32, 24)
    plain.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    assert isinstance(convert(layer), Conv1D)
    for each in (layer, plain):
        each(x).square().sum().backward()
    assert_same(layer(x), plain(x))
    assert_same(layer.weight.grad.T, plain.weight.grad)
    assert_same(fastpath.nn.set_enabled(layer, False)(x), wide)


def test_switching_off_gives_the_float_model():
    model, x = mlp().eval(), torch.randn(4, 32)
    wide, quantized = model(x), convert(model)(x)
    assert not wide.equal(quantized)
    with fastpath.nn.disabled(model):
        assert_same(model(x), wide)
        assert "0 of 2 modules are quantized" in str(fastpath.nn.summary(model))
    assert_same(model(x), quantized)
    assert "2 of 2 modules are quantized, with 2,304 of their 2,304 weights" in str(fastpath.nn.summary(model))
    with pytest.raises(ValueError, match="no quantized layer"):
        fastpath.nn.set_enabled(mlp(), False)


@pytest.mark.parametrize("input_recipe", [None, "fp8-e4m3fn-tensor"])
def test_after_calibration_later_rows_change_no_earlier_output(input_recipe):
    model, (x, other) = convert(mlp(), input_recipe=input_recipe).eval(), torch.randn(2, 8, 32)
    quiet, loud = (torch.cat([x, gain * other]) for gain in (0.1, 7.3))
    assert not model(quiet)[:8].equal(model(loud)[:8])
    with fastpath.nn.disabled(model):
        hidden = model[:3](torch.cat([x, other]))
    found = fastpath.nn.calibrate(model.train(), iter([(x,), {"input": other}]))
    assert found == {"0": max(x.abs().max(), other.abs().max()), "3": pytest.approx(hidden.max().item(), rel=2**-18)}
    assert model.training and model[1].training
    assert_same(model.eval()(quiet)[:8], model(loud)[:8])
    fresh = convert(mlp(), input_recipe=input_recipe).eval()
    fresh.load_state_dict(model.state_dict())
    assert_same(fresh(loud), model(loud))
    with pytest.raises(RuntimeError, match="finite, positive"):
        fresh.load_state_dict(model.state_dict() | {"0.input_amax": torch.tensor(0.0)})


def test_calibration_names_what_it_could_not_fix():
    model, x = mlp(), torch.randn(4, 32)
    model[0].unused = nn.Linear(8, 8)
    with pytest.warns(UserWarning, match="no input but zeros.*: 0.unused$"):
        assert list(fastpath.nn.calibrate(convert(model), [x])) == ["0", "3"]
    with pytest.warns(UserWarning, match="in tiles.*: 0, 3"):
        fastpath.nn.calibrate(convert(mlp(), "fp8-e4m3fn-128x128"), [x])
    with pytest.raises(ValueError, match="at least one batch"):
        fastpath.nn.calibrate(model, [])
    with pytest.raises(TypeError, match="in a list"):
        fastpath.nn.calibrate(model, x)
    assert "0.input_amax" not in convert(model, "mxfp4").state_dict()


def test_the_ranking_measures_each_layer_on_the_float_models_activations():
    model, x = mlp(), torch.randn(16, 32)
    hidden, wide = model.eval()[:3](x), model(x)
    model[0].unused = nn.Linear(8, 8)
    convert(convert(model.train(), "mxfp8-e4m3"), "mxfp4", select=lambda name, _: name == "3")
    worst, _, uncalled = ranking = fastpath.nn.rank_layers(model, x)
    assert [each.name for each in ranking] == ["3", "0", "0.unused"]
    assert worst.output_error == pytest.approx(((model[3](hidden) - wide).norm() / wide.norm()).item())
    kept = (fpsim.fake_quantize(hidden, "mxfp4") != 0).sum()
    assert worst.input.values == pytest.approx(1 - kept / hidden.count_nonzero().item())
    assert (worst.collapsed, worst.gradient, uncalled.output_error) == ([], None, None)
    assert "never called" in str(ranking).splitlines()[-1]


@pytest.mark.parametrize("options", [{"grad_recipe": "nvfp4"}, {"pretraining": True}])
def test_the_ranking_shows_a_collapse_of_activations_and_of_gradients(options):
    model, x, gains = convert(mlp(), **options).requires_grad_(False), torch.randn(16, 32), torch.ones(16, 1)
    gains[0], state = 1e8, torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        outlier = fastpath.nn.rank_layers(model, x * gains)
        steep = fastpath.nn.rank_layers(model, x, loss=lambda y: (y * gains).sum())
    assert [(each.collapsed, each.input.rows) for each in outlier] == [(["input"], 15)] * 2
    assert [(each.collapsed, each.gradient.rows) for each in steep] == [(["gradient"], 15)] * 2
    assert all(0 < each.weight_gradient_error < 1 for each in steep)
    assert "zero-collapse: gradient" in str(steep)
    assert torch.get_rng_state().equal(state) and all(parameter.grad is None for parameter in model.parameters())
