"""Bugs reported in other projects, each with its right answer from the simulator and from the CPU fastpath."""

import numpy as np
import pytest

import fpsim
from fpsim.backends import fastpath_cpu
from fpsim.records.arguments import to_numpy
from tests.training.support import assert_same, need_torch


@pytest.fixture(params=["fpsim", "fastpath-cpu"])
def backend(request):
    return fpsim if request.param == "fpsim" else need_torch() and fastpath_cpu


def floats(values):
    return np.array(values, np.float32)


def rounded(backend, value, seed):
    """1,020 copies of a value, in blocks whose scale is 1."""
    x = np.tile(floats([6] + [value] * 15), (68, 1))
    return fpsim.dequantize(backend.quantize_stochastic(x, seed=seed))[:, 1:]


def test_a_step_gives_every_parameter_a_gradient(backend):  # pytorch/ao#3478
    ones = np.full((16, 16), 6, np.float32)
    _, dx, dw, db = backend.linear_step(ones, ones, ones / 6, "nvfp4", bias=ones[0])
    assert [np.unique(to_numpy(gradient)).tolist() for gradient in (dx, dw, db)] == [[96], [96], [16]]


def test_an_identity_weight_passes_the_gradient_on(backend):  # modelscope/mcore-bridge#125
    ones = np.ones((4, 128), np.float32)
    assert_same(backend.linear_step(ones, np.eye(128, dtype=np.float32), ones, "fp8-e4m3fn-128x128")[1], ones)


def test_fake_quantize_rounds_the_block_scale(backend):  # pytorch/ao#3050
    assert to_numpy(backend.fake_quantize(floats([6.375, 5.125]), "nvfp4-1level")).tolist() == [6, 6]


@pytest.mark.parametrize("dtype", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_a_blockwise_layer_runs_in_each_type(backend, dtype):  # pytorch/ao#4136
    top = np.full((1, 2), fpsim.get_format(dtype).max, np.float32)
    output, weight = map(to_numpy, backend.blockwise_linear(top, top, dtype))
    assert weight.dtype.name == f"float8_{dtype}" and output.item() == 2 * top[0, 0] ** 2


def test_a_midpoint_goes_up_half_the_time(backend):  # uxlfoundation/oneDNN#2903
    assert abs((rounded(backend, 1.25, seed=0) == 1.5).mean() - 0.5) < 4 * 0.5 / 1020**0.5


def test_the_carry_reaches_the_exponent(backend):  # ROCm/llvm-project#3275
    assert np.unique(rounded(backend, 1.97, seed=0)).tolist() == [1.5, 2]


def test_two_seeds_differ(backend):  # AMD-AGI/Primus-Turbo#365
    assert (rounded(backend, 1.25, seed=0) != rounded(backend, 1.25, seed=1)).mean() > 0.4


def test_values_on_the_grid_stay(backend):  # NVIDIA/TransformerEngine#3281
    assert (rounded(backend, 6, seed=3) == 6).all()


def test_each_shard_has_its_own_scale(backend):  # vllm-project/vllm#54683
    for held in backend.run_collective("all_gather", [floats([1]), floats([4])]):
        assert to_numpy(held).tolist() == [1, 4]


def test_a_shards_owner_rounds_like_the_others(backend):  # local-inference-lab/b12x#44
    for held in backend.run_collective("all_reduce", [floats([448, 1]), floats([0, 0.0625])], "fp8-e4m3fn-row"):
        assert to_numpy(held).tolist() == [448, 1]


def test_a_length_that_is_not_whole_rows_comes_back(backend):  # pytorch/FBGEMM#5673
    assert_same(backend.wire_decode(to_numpy(backend.wire_encode(np.ones(257, np.float32)))), np.ones(257, np.float32))


def test_two_rows_over_three_ranks_equal_the_unsharded_result(backend):  # pytorch/ao#3982
    x = np.arange(512, dtype=np.float32).reshape(2, 256)
    for held in backend.run_collective("all_gather", np.array_split(x, 3)):
        assert_same(held, fpsim.wire_decode(fpsim.wire_encode(x)).reshape(x.shape))
