"""FSDP2 and tensor parallelism on two gloo ranks, which are started once."""

import copy
import warnings

import numpy as np
import pytest

import fastpath
from tests.comm.ranks import run_ranks
from tests.training.support import assert_same, gaussian, need_torch, tensor

torch = need_torch()
nn = torch.nn

M, K, N = 64, 64, 128
SETTINGS = [
    {"recipe": "nvfp4"},
    {"recipe": "nvfp4:compressed-tensors", "input_recipe": "float"},
    {"recipe": "nvfp4-2d", "input_recipe": "fp8-e4m3fn-tensor", "input_amax": 3.0},
    {"recipe": "mxfp8-e4m3", "grad_recipe": "mxfp8-e5m2"},
    {"recipe": "fp8-e4m3fn-row", "grad_recipe": "fp8-e5m2-row"},
    {"recipe": "fp8-e4m3fn-tensor:torchao-training", "grad_recipe": "fp8-e5m2-tensor"},
    {"recipe": "fp8-e4m3fn-128x128"},  # which any sharding of these sizes cuts
]
# The sharded axes of the input, the weight and the bias.
STYLES = {"colwise": (None, 0, 0), "rowwise": (2, 1, None), "batch": (0, None, None), "sequence": (1, None, None)}


def operands():
    """The largest values of each lie on one rank, and are no power of two times the other's."""
    shapes = (2, M // 2, K), (N, K), (N,), (2, M // 2, N)
    return [
        tensor(gaussian(s, seed=i) * np.linspace(1, 3, np.prod(s), dtype="f").reshape(s)) for i, s in enumerate(shapes)
    ]


def step(x, weight, bias, dy, function=fastpath.nn.quantized_linear, **settings):
    leaves = [each.detach().requires_grad_() for each in (x, weight, bias)]
    output = function(*leaves, **settings)
    return [output, *torch.autograd.grad(output, leaves, dy)]


def sharded_step(mesh, style, **settings):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    placements = [Replicate() if axis is None else Shard(axis) for axis in (*STYLES[style], None)]
    spread = [distribute_tensor(each, mesh, [where]) for each, where in zip(operands(), placements, strict=True)]
    with warnings.catch_warnings(record=True, action="always") as said:
        results = [result.full_tensor() for result in step(*spread, **settings)]
    return results, any("would cut blocks" in str(each.message) for each in said)


def model_and_batch():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64, bias=False), nn.ReLU(), nn.Linear(64, 16)), torch.randn(8, 32)


def gradients(model, x):
    model(x).sum().backward()
    return [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters()]


def work(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def fsdp(model):
        return [fully_shard(part, mesh=mesh) for part in (model[0], model[2], model)][-1]

    def parallel(model):
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    mesh, (model, x), done = init_device_mesh("cpu", (2,)), model_and_batch(), {}
    for name, shard in {"fsdp": fsdp, "parallel": parallel}.items():
        done[name, "before"] = gradients(shard(fastpath.nn.convert(copy.deepcopy(model))), x)
        sharded = fastpath.nn.convert(shard(copy.deepcopy(model)))
        done[name, "after"] = gradients(sharded, x)
        done[name, "ranking"] = [each.output_error for each in fastpath.nn.rank_layers(sharded, x)]
    done["calibrated"] = fastpath.nn.calibrate(fastpath.nn.convert(model), [x * (1 + rank)], group=mesh.get_group())[
        "0"
    ]
    for style in STYLES:
        for index, settings in enumerate(SETTINGS):
            done[style, index] = sharded_step(mesh, style, **settings)
        done[style, "pretraining"] = sharded_step(mesh, style, seed=rank)
    spread = distribute_tensor(operands()[0], mesh, [Shard(0)])
    done["fake"] = fastpath.fake_quantize(spread, "nvfp4").full_tensor()
    with pytest.raises(TypeError, match="full_tensor"):
        fastpath.quantize(spread, "nvfp4")
    return done


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(work, 2, tmp_path_factory.mktemp("ranks"))


def assert_same_sums(got, due, sizes):
    """Two orders of a float32 sum of n terms differ by at most 2n roundings of the sum of the terms' magnitudes."""
    for ours, expected, size in zip(got, due, sizes, strict=True):
        assert expected.any()
        assert ((tensor(ours) - expected).abs() <= 2 * (max(M, K, N) + 4) * 2.0**-24 * size).all()


@pytest.mark.parametrize("index", range(len(SETTINGS)), ids=[settings["recipe"] for settings in SETTINGS])
@pytest.mark.parametrize("style", STYLES)
def test_a_sharded_step_is_the_whole_one_up_to_the_order_of_its_sums(ranks, style, index):
    settings = SETTINGS[index]
    due, sizes = step(*operands(), **settings), step(*map(abs, operands()), **settings)
    cuts_blocks = "128x128" in settings["recipe"] or (style, settings["recipe"]) == ("sequence", "mxfp8-e4m3")
    for done in ranks:
        got, warned = done[style, index]
        assert_same_sums(got, due, sizes)
        assert warned == cuts_blocks


@pytest.mark.parametrize("style", STYLES)
def test_sharded_pretraining_differs_only_by_its_noise(ranks, style):
    due, other_noise = step(*operands(), seed=7), step(*operands(), seed=8)
    got = ranks[0][style, "pretraining"][0]
    assert_same_sums(got[:1], due[:1], step(*map(abs, operands()), seed=7)[:1])
    for index in (1, 2):
        assert (tensor(got[index]) - due[index]).norm() < 1.1 * (other_noise[index] - due[index]).norm()
        assert_same(ranks[1][style, "pretraining"][0][index], got[index])


@pytest.mark.parametrize("converted", ["before", "after"])
def test_a_sharded_model_has_the_whole_ones_gradients(ranks, converted):
    """FSDP2 makes the same products. Tensor parallelism makes narrower ones, which BLAS may sum in another order."""
    model, x = model_and_batch()
    magnitudes = copy.deepcopy(model)
    magnitudes.load_state_dict({name: values.abs() for name, values in model.state_dict().items()})
    due, sizes = gradients(fastpath.nn.convert(model), x), gradients(fastpath.nn.convert(magnitudes), x.abs())
    for done in ranks:
        for got, expected in zip(done["fsdp", converted], due, strict=True):
            assert_same(got, expected)
        assert_same_sums(done["parallel", converted], due, sizes)


def test_the_tools_see_whole_tensors(ranks):
    model, x = model_and_batch()
    errors = [each.output_error for each in fastpath.nn.rank_layers(fastpath.nn.convert(model), x)]
    for done in ranks:
        assert done["calibrated"] == 2 * x.abs().max()
        assert list(done["fsdp", "ranking"]) == errors == pytest.approx(list(done["parallel", "ranking"]), rel=1e-4)
        assert_same(done["fake"], fastpath.fake_quantize(operands()[0], "nvfp4"))
