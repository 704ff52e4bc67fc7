import copy
import io
import runpy
from pathlib import Path

import numpy as np
import pytest

import fastpath
import fpsim
from fpsim.backends import fastpath_cpu
from fpsim.golden.cases.summable import linear_inputs
from fpsim.records.arguments import WIDE_DTYPES
from tests.training.support import DTYPES, assert_same, gaussian, need_torch, tensor

torch = need_torch()
nn, QuantizedLinear, convert = torch.nn, fastpath.nn.QuantizedLinear, fastpath.nn.convert


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # these tensors are tiny, and waiting threads spin
    yield
    torch.set_num_threads(threads)


def step(layer, x, run=None):
    """The output and every gradient."""
    x = x.detach().requires_grad_()
    output = (run or layer)(x)
    dy = tensor(gaussian(output.shape, seed=5)).to(output.dtype)
    return output, *torch.autograd.grad(output, [x, *layer.parameters()], dy)


def assert_all_same(got, expected):
    for ours, due in zip(got, expected, strict=True):
        assert_same(ours, due)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_recipes_step_equals_the_simulators_on_summable_data(dtype):
    for name in fastpath.RECIPES:
        recipe = fpsim.get_recipe(name)
        inputs = linear_inputs(recipe, recipe, (2, 9, 150), 19, WIDE_DTYPES[dtype])
        assert_all_same(fastpath_cpu.linear_step(**inputs, recipe=name), fpsim.linear_step(**inputs, recipe=name))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("for_input", "recipe"), [(None, "nvfp4"), (None, "mxfp4"), ("fp8-e5m2-1x128", "fp8-e4m3fn-128x128")]
)
def test_forward_is_the_product_of_inference(for_input, recipe, dtype):
    layer, x = (
        QuantizedLinear(70, 9, recipe=recipe, input_recipe=for_input).to(getattr(torch, dtype)),
        tensor(gaussian((6, 70), dtype)),
    )
    qx, qw = fastpath.quantize(x, for_input or recipe), fastpath.quantize(layer.weight, recipe)
    assert_same(layer(x), fastpath.scaled_mm(qx, qw, bias=layer.bias, out_dtype=dtype))


@pytest.mark.parametrize("pretraining", [False, True])
@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 1, 3)])
def test_any_leading_axes(leading, pretraining):
    layer, x = QuantizedLinear(20, 5, pretraining=pretraining), torch.randn(*leading, 20)
    output, dx, dw, db = step(layer, x)
    assert (output.shape, dx.shape, dw.shape, db.shape) == ((*leading, 5), x.shape, (5, 20), (5,))
    assert dw.any() == bool(x.numel())
    assert_same(output.reshape(-1, 5), layer(x.reshape(-1, 20)))


def test_autocast_narrows_the_output_and_not_the_operands():
    layer, x = QuantizedLinear(32, 8), torch.randn(4, 32)
    with torch.autocast("cpu", torch.bfloat16):
        output, *gradients = step(layer, x)
    assert_same(output, layer(x).bfloat16())
    dy = tensor(gaussian((4, 8), seed=5)).bfloat16()
    assert_same(gradients[0], (dy @ fastpath.fake_quantize(layer.weight, "nvfp4").bfloat16()).float())
    assert [gradient.dtype for gradient in gradients] == [torch.float32] * 3


@pytest.mark.parametrize("pretraining", [False, True])
def test_only_packed_tensors_are_saved(pretraining):
    layer, x, saved = QuantizedLinear(256, 64, pretraining=pretraining), torch.randn(128, 256, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.untyped_storage().nbytes()), lambda t: t):
        layer(x)
        both = sum(saved)
        layer.weight.requires_grad = False
        layer(x)
    assert 1 / 8 < both / (x.nbytes + layer.weight.nbytes) < 1 / 7
    assert 0 < sum(saved) - both < layer.weight.nbytes / 7


def test_it_stands_in_for_a_linear_layer():
    plain, layer, x = nn.Linear(24, 8), QuantizedLinear(24, 8, recipe="mxfp8-e4m3"), torch.randn(3, 24)
    layer.load_state_dict(plain.state_dict())
    plain.load_state_dict(layer.state_dict())
    torch.save(layer, file := io.BytesIO())
    for other in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_all_same(step(other, x), step(layer, x))
    assert_all_same(step(layer, x, lambda x: layer(x).relu_()), step(layer, x, lambda x: layer(x).relu()))
    assert QuantizedLinear(24, 8, device="meta")(x.to("meta")).shape == (3, 8)
    with torch.inference_mode():
        assert_same(layer(x), convert(plain, "mxfp8-e4m3")(x))


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="in_features = 8"):
        QuantizedLinear(8, 4)(torch.ones(2, 16))
    with pytest.raises(ValueError, match="pretraining is an NVFP4 recipe"):
        QuantizedLinear(8, 4, recipe="mxfp4", pretraining=True)
    for named in ("nvfp4:modelopt", "nvfp4:torchao", fpsim.get_recipe("nvfp4:jax")):
        with pytest.raises(ValueError, match="only TransformerEngine's arithmetic"):
            QuantizedLinear(8, 4, recipe=named, pretraining=True)
    assert QuantizedLinear(8, 4, recipe="nvfp4:te", pretraining=True).input_recipe == "nvfp4:te"
    with pytest.raises(ValueError, match="takes no grad_recipe"):
        QuantizedLinear(8, 4, grad_recipe="nvfp4", pretraining=True)
    with pytest.raises(ValueError, match="cannot stay in float"):
        QuantizedLinear(8, 4, input_recipe="float", grad_recipe="nvfp4")
    with pytest.raises(ValueError, match="have neither"):
        fastpath.nn.quantized_linear(torch.ones(8), torch.ones(4, 8), recipe="mxfp4", input_amax=1.0)
    with pytest.raises(ValueError, match="finite and positive"):
        fastpath.nn.quantized_linear(torch.ones(8), torch.ones(4, 8), input_amax=0.0)
    with pytest.raises(ValueError, match="blocks differ"):
        QuantizedLinear(8, 4, input_recipe="mxfp4")
    with pytest.raises(TypeError, match="float64"):
        QuantizedLinear(8, 4).double()(torch.ones(8).double())
    with pytest.raises(ValueError, match="unknown recipe"):
        convert(plain := nn.Linear(8, 4), "nvfp5")
    assert type(plain) is nn.Linear


def test_fake_quantize_is_the_real_round_trip_with_an_identity_gradient():
    values = gaussian((5, 40), "bfloat16")
    x, dy = tensor(values).requires_grad_(), tensor(gaussian((5, 40), "bfloat16", seed=1))
    output = fastpath.fake_quantize(x, "nvfp4")
    assert_same(output, fpsim.fake_quantize(values, "nvfp4"))
    assert_same(fastpath.fake_quantize(values, "nvfp4"), output)
    assert_same(torch.autograd.grad(output, x, dy)[0], dy)


def test_pretraining_noise_follows_torchs_generator():
    layer, x = QuantizedLinear(32, 32, pretraining=True), torch.randn(32, 32)
    torch.manual_seed(1)
    first, second = step(layer, x), step(layer, x)
    assert first[0].equal(second[0]) and not first[1].equal(second[1]) and not first[2].equal(second[2])
    torch.manual_seed(1)
    assert_all_same(step(layer, x), first)
    with torch.no_grad():
        assert_same(layer.eval()(x), first[0])


@pytest.mark.filterwarnings("ignore::fastpath.nn.LeftInFloatWarning")
def test_convert_keeps_parameters_ties_and_hooks():
    shared, calls = nn.Linear(16, 16), []
    model = nn.Sequential(shared, shared, nn.Linear(16, 16), nn.MultiheadAttention(16, 2), nn.Linear(16, 2))
    model[2].weight = shared.weight
    shared.register_forward_hook(lambda *_: calls.append(1))
    before = [(name, id(parameter)) for name, parameter in model.named_parameters()]
    assert convert(model, "mxfp4", select=lambda name, _: name != "4") is model
    assert [isinstance(layer, QuantizedLinear) for layer in (*model, model[3].out_proj)] == [True] * 3 + [False] * 3
    assert [(name, id(parameter)) for name, parameter in model.named_parameters()] == before
    model[0](torch.ones(16))
    assert calls == [1]
    assert convert(model, "nvfp4")[0].recipe == "nvfp4:torchao"


@pytest.mark.filterwarnings("ignore::fastpath.nn.LeftInFloatWarning")
def test_torchs_own_encoder_stays_quantized_at_inference():
    model = convert(nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1)).eval()
    x, padding = torch.randn(2, 4, 32), torch.tensor([[False] * 4, [False] * 3 + [True]])
    model.layers[0].linear2.forward = lambda x: torch.full((*x.shape[:-1], 32), torch.nan)
    with torch.no_grad():
        assert model(x).isnan().all() and model(x, src_key_padding_mask=padding).isnan().all()


def test_a_converted_transformer_trains_as_the_float_one_does():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_nvfp4.py"))
    falls = {}
    for name, model in example["contenders"]().items():
        losses = example["train"](model, 50)
        falls[name] = losses[0] - np.mean(losses[-10:])
        assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())
    assert falls["float32"] > 2.3
    assert min(falls.values()) > 0.9 * falls["float32"], falls


def compiled_model():
    first, last = QuantizedLinear(40, 24), QuantizedLinear(24, 8, bias=False, recipe="fp8-e5m2-row")
    return nn.Sequential(
        first, fastpath.nn.BlockwiseQuantLinear(24, 24), QuantizedLinear(24, 24, pretraining=True), last
    )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_compiles_to_one_graph_with_the_same_bits(backend):
    model = compiled_model() if backend == "aot_eager" else compiled_model()[:2]

    def run(x):
        return fastpath.fake_quantize(model(x), "mxfp8-e4m3")

    compiled = torch.compile(run, fullgraph=True, backend=backend, dynamic=True)
    for rows in (3, 17):
        x = torch.randn(2, rows, 40)
        with torch.random.fork_rng():
            got = step(model, x, compiled)
        assert_all_same(got[:3], step(model, x, run)[:3])


def test_an_exported_model_keeps_its_gradients():
    model, x = compiled_model()[:3], torch.randn(5, 40)
    with torch.no_grad():  # as models are often exported
        torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    exported = torch.export.load(file).module()
    with torch.random.fork_rng():
        got = step(exported, x)
    assert_all_same(got, step(model, x))


@pytest.mark.parametrize("options", [{}, {"input_recipe": "float"}, {"recipe": "mxfp4", "grad_recipe": "mxfp8-e5m2"}])
def test_torch_func_gives_autograds_gradients_sample_by_sample(options):
    layer, x, dy = QuantizedLinear(40, 8, **options), torch.randn(3, 5, 40), tensor(gaussian((5, 8), seed=5))

    def loss(sample, parameters):
        return (torch.func.functional_call(layer, parameters, sample) * dy).sum()

    dx, others = torch.vmap(torch.func.grad(loss, (0, 1)), (0, None))(x, dict(layer.named_parameters()))
    for index, sample in enumerate(x):
        assert_all_same([dx[index], others["weight"][index]], step(layer, sample)[1:3])


def test_forward_mode_goes_straight_through_and_second_derivatives_are_refused():
    layer, x = QuantizedLinear(20, 6), torch.randn(20)
    assert_same(torch.func.jacfwd(layer)(x) + 0, fastpath.fake_quantize(layer.weight, "nvfp4") + 0)
    by_weight = torch.func.jacfwd(lambda weight: fastpath.nn.quantized_linear(x, weight))(layer.weight)
    assert_same(by_weight[2, 2] + 0, fastpath.fake_quantize(x, "nvfp4") + 0)
    assert_same(torch.func.jvp(lambda x: fastpath.fake_quantize(x, "mxfp4"), (x,), (3 * x,))[1], 3 * x)
    tangents = torch.func.jvp(torch.vmap(layer), (x.repeat(20, 1),), (torch.eye(20),))[1]
    assert_same(tangents + 0, fastpath.fake_quantize(layer.weight, "nvfp4").T + 0)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.hessian(lambda x: layer(x).square().sum())(x)


def test_torch_func_compiles():
    layer, x = QuantizedLinear(32, 8), torch.randn(4, 32)
    gradient = torch.func.grad(lambda x: layer(fastpath.fake_quantize(x, "mxfp4")).square().sum())
    assert_same(torch.compile(gradient, fullgraph=True, backend="aot_eager")(x), gradient(x))


def test_the_operators_pass_opcheck():
    ops, x = torch.ops.fastpath, torch.randn(5, 35)
    q = ops.quantize(x, "nvfp4")
    for operator, arguments in [
        (ops.quantize, (x.T, "nvfp4")),
        (ops.quantize, (x.bfloat16(), "fp8-e5m2-tensor")),
        (ops.quantize_stochastic, (x, torch.tensor(3), 1)),
        (ops.hadamard, (x.T,)),
        (ops.matmul, (x.T, x)),
        (ops.dequantize, (q, "nvfp4", 35, torch.float16)),
        (ops.scaled_mm, (q, "nvfp4", ops.quantize(x[:3], "nvfp4"), "nvfp4", 35, torch.ones(3), torch.bfloat16)),
        (ops.quantize, (x, "nvfp4", torch.tensor(0.5), True)),
        (ops.hfp8_encode, (x, "fbgemm-forward")),
        (ops.fake_quantize, (x.clone().requires_grad_(), "mxfp4")),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
