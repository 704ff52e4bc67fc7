"""Three gloo ranks of unequal amax. They are started once, and each test reads its part of what they did."""

import numpy as np
import pytest

import fastpath
import fpsim
from fpsim.records.wire import COLLECTIVES
from tests.comm.ranks import run_ranks
from tests.training.support import assert_same, gaussian, need_torch, tensor

torch = need_torch()

RANKS, GAINS = 3, (1.0, 37.0, 0.02)
CODECS = [("fbgemm-forward", 256, "float32"), ("fbgemm-backward", 5, "bfloat16"), ("nvfp4", 32, "float16")]
# The rows and columns of a tensor; ranks differ in their rows where the collective allows it.
SHAPES = {"whole rows": (6, 256), "ragged": (7, 257), "fewer rows than ranks": (2, 3), "empty": (0, 4)}


def inputs_of(name, case):
    def held(rank, rows, seed):
        return gaussian((rows, SHAPES[case][1]), seed=seed) * np.float32(GAINS[rank])

    rows = SHAPES[case][0]
    if name == "all_to_all":
        return [[held(r, rows * ((r + 2 * to) % 4), 3 * r + to) for to in range(RANKS)] for r in range(RANKS)]
    return [held(r, rows * (2, 0, 1)[r] if name == "all_gather" else rows, r) for r in range(RANKS)]


def codec_of(name, row_dim, dtype):
    if name == "nvfp4":
        return fastpath.comm.BlockCodec(name, row_dim, dtype)
    return fastpath.comm.Fp8Codec(row_dim, dtype, backward=name == "fbgemm-backward")


def gradient_of(rank, hooked):
    torch.manual_seed(0)
    layer = torch.nn.Linear(70, 9, bias=False)
    model = torch.nn.parallel.DistributedDataParallel(layer) if hooked else layer
    if hooked:
        model.register_comm_hook(fastpath.comm.HookState(fastpath.comm.Fp8Codec(64)), fastpath.comm.all_reduce_hook)
    model(tensor(gaussian((1, 70), seed=rank)) * GAINS[rank]).backward(tensor(gaussian((1, 9), seed=9 + rank)))
    return layer.weight.grad


def overlapping_step(rank):
    """Each bucket's gradients before and after, and at each call of the hook which earlier buckets were finished."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(5)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=4096 / 2**20, find_unused_parameters=True)
    before, futures, finished = [], [], []

    def hook(state, bucket):
        before.append(bucket.buffer().clone())
        futures.append(fastpath.comm.all_reduce_hook(state, bucket))
        finished.append("".join("x" if future.done() else "." for future in futures))
        return futures[-1]

    model.register_comm_hook(fastpath.comm.HookState(fastpath.comm.Fp8Codec(64)), hook)
    model(tensor(gaussian((2, 32), seed=rank)) * GAINS[rank]).sum().backward()
    got, finished_first = [future.value().clone() for future in futures], finished[:]
    due = [fastpath.comm.all_reduce(x, fastpath.comm.Fp8Codec(64), average=True) for x in before]
    with model.join():  # a rank that has run out of data must still make the same exchanges in the same order
        for _ in range(1 + rank):
            model(torch.ones(1, 32)).sum().backward()
    return got, due, finished_first


def compiled_collectives(rank):
    def run(x):
        comm, codec = fastpath.comm, codec_of(*CODECS[2])
        comm.all_reduce(x)  # unused, and the other ranks wait for it all the same
        parts = comm.all_to_all([x[: to + 1] for to in range(RANKS)], codec)
        return [comm.all_reduce(x, average=True), comm.reduce_scatter(x, codec), comm.all_gather(x[: rank + 1]), *parts]

    x = tensor(inputs_of("all_reduce", "ragged")[rank])
    return (torch.compile(run, fullgraph=True, backend="aot_eager") if rank == 0 else run)(x), run(x)


def work(rank):
    done = {}
    for name in COLLECTIVES:
        for case in SHAPES:
            x = inputs_of(name, case)[rank]
            x = [tensor(part) for part in x] if name == "all_to_all" else tensor(x)
            for codec in CODECS:
                done[name, case, codec] = getattr(fastpath.comm, name)(x, codec_of(*codec))
    try:
        fastpath.comm.all_gather(torch.ones(2, 3 + (rank == 1)))
    except ValueError as error:
        done["mismatch"] = str(error)
    pair = torch.distributed.new_group([0, 2])
    if rank != 1:
        done["pair"] = fastpath.comm.all_gather(torch.tensor([1.875 * 2**rank]), group=pair)
    done["overflow"] = fastpath.comm.all_reduce(torch.tensor([1.0, torch.inf if rank == 2 else 1]))
    done["overlap"] = overlapping_step(rank)
    return done | {"hook": gradient_of(rank, hooked=True)}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(work, RANKS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", SHAPES)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_every_rank_has_the_simulators_bits(ranks, name, case):
    for codec in CODECS:
        due = fpsim.run_collective(name, inputs_of(name, case), codec[0], row_dim=codec[1], output_dtype=codec[2])
        for done, expected in zip(ranks, due, strict=True):
            got = done[name, case, codec]
            for pair in zip(got, expected, strict=True) if name == "all_to_all" else [(got, expected)]:
                assert_same(*pair)


def test_the_hook_gives_every_rank_the_same_average(ranks):
    def sent(x):
        return fpsim.wire_decode(fpsim.wire_encode(x, row_dim=64), row_dim=64)

    total = sum(sent(gradient_of(rank, hooked=False)) for rank in range(RANKS))
    for done in ranks:
        assert_same(done["hook"], sent(total / np.float32(RANKS)).reshape(9, 70))


def test_the_hook_leaves_buckets_in_flight_while_the_backward_pass_goes_on(ranks):
    for done in ranks:
        got, due, finished = done["overlap"]
        assert list(finished) == [".", "..", "x..", "xx..", "xxxxx"]
        assert_same(np.stack(got), np.stack(due))


@pytest.mark.slow
def test_a_compiled_rank_works_with_eager_ones(tmp_path):
    for done in run_ranks(compiled_collectives, RANKS, tmp_path):
        for got, due in zip(*done, strict=True):
            assert_same(got, due)


def test_an_overflow_on_one_rank_reaches_them_all(ranks):
    assert all(np.isnan(done["overflow"]).all() for done in ranks)


def test_a_subgroup(ranks):
    assert ranks[0]["pair"].tolist() == ranks[2]["pair"].tolist() == [1.875, 7.5]


def test_shapes_that_do_not_join_are_refused_on_every_rank(ranks):
    assert all("the ranks hold [[2, 3], [2, 4], [2, 3]]" in done["mismatch"] for done in ranks)
