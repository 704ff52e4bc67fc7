"""The codec under TorchRec's own collectives on two gloo ranks, and beside FBGEMM's own cast."""

from importlib.util import find_spec

import numpy as np
import pytest

import fastpath
import fpsim
from fpsim.records.wire import BACKWARD, FORWARD, HFP8
from tests.comm.ranks import run_ranks
from tests.training.kernel_cases import boundaries
from tests.training.support import DTYPES, assert_same, gaussian, need_torch, tensor

torch = need_torch()
if not (find_spec("torchrec") and find_spec("fbgemm_gpu")):
    pytest.skip("needs TorchRec: pip install --no-deps -r tests/comm/requirements.txt", allow_module_level=True)

ROW_DIM, BATCHES, DIMS, NARROW_DIMS = 32, [3, 5], [64, 32], [20, 7]


def embeddings(rank, dims=DIMS):
    return gaussian((sum(BATCHES), dims[rank]), seed=rank) * np.float32(30**rank)


def gradient(rank, dtype):
    return gaussian((BATCHES[rank], sum(DIMS)), dtype, seed=7 + rank)


def work(rank):
    from torchrec.distributed import comm_ops
    from torchrec.distributed.types import QuantizedCommCodecs

    done = {}
    for dtype in DTYPES:
        codecs = QuantizedCommCodecs(*(fastpath.comm.Fp8Codec(ROW_DIM, dtype, backward) for backward in (False, True)))
        x = tensor(embeddings(rank)).requires_grad_()
        output = comm_ops.alltoall_pooled(x, BATCHES, DIMS, codecs=codecs).wait()
        output.backward(tensor(gradient(rank, dtype)))
        done[dtype] = output, x.grad
    codecs = QuantizedCommCodecs(*[fastpath.comm.Fp8Codec(ROW_DIM)] * 2)
    narrow = tensor(embeddings(rank, NARROW_DIMS))
    done["padded"] = comm_ops.alltoall_pooled(narrow, BATCHES, NARROW_DIMS, codecs=codecs).wait()
    sizes = [[batch] for batch in BATCHES], [BATCHES[rank]] * 2, [[dim] for dim in DIMS]
    flat = tensor(embeddings(rank)).flatten()
    done["variable"] = comm_ops.variable_batch_alltoall_pooled(flat, *sizes, codecs=codecs).wait()
    lengths = torch.tensor([[1, 2, 0, 1]], dtype=torch.int32)  # of one feature, for two samples of each rank
    order, sent_rows, received_rows = torch.tensor([0, 1], dtype=torch.int32), [3, 1], [[3, 3], [1, 1]][rank]
    tokens = tensor(gaussian((4, ROW_DIM), seed=rank))
    done["sequence"] = comm_ops.alltoall_sequence(
        tokens, order, order, lengths, received_rows, sent_rows, codecs=codecs
    ).wait()
    rows = torch.ones(4, ROW_DIM)
    misuses = {
        "reduce_scatter_pooled": lambda: comm_ops.reduce_scatter_pooled([rows, rows], codecs=codecs),
        "reduce_scatter_base_pooled": lambda: comm_ops.reduce_scatter_base_pooled(rows, codecs=codecs),
        "reduce_scatter_v_pooled": lambda: comm_ops.reduce_scatter_v_pooled(rows, [1, 3], codecs=codecs),
        "all_gather_base_pooled": lambda: comm_ops.all_gather_base_pooled(rows, codecs=codecs),
    }
    done["refused"] = [refusal(call) for call in misuses.values()]
    with comm_ops.torchrec_use_sync_collectives():
        done["refused"] += [refusal(call) for call in misuses.values()]
        x = tensor(embeddings(rank))
        done["synchronous"] = comm_ops.alltoall_pooled(x, BATCHES, DIMS, codecs=codecs).wait()
        x.requires_grad_()
        done["no gradient"] = refusal(lambda: comm_ops.alltoall_pooled(x, BATCHES, DIMS, codecs=codecs))
        info = comm_ops.ReduceScatterBaseInfo(rows.shape, codecs)
        traced = torch.compile(comm_ops.reduce_scatter_base_sync, backend="eager")
        done["refused"].append(refusal(lambda: traced(torch.distributed.group.WORLD, info, rows)))
    return done


def refusal(call):
    try:
        call()
    except NotImplementedError as error:
        return str(error)
    return "it ran"


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(work, 2, tmp_path_factory.mktemp("ranks"))


def sent(x, codec=FORWARD, dtype="float32"):
    wire = fpsim.wire_encode(x, codec, row_dim=ROW_DIM)
    return fpsim.wire_decode(wire, codec, row_dim=ROW_DIM, output_dtype=dtype).reshape(x.shape)


def batch_of(rank, x):
    return np.split(x, BATCHES[:1])[rank]


@pytest.mark.parametrize("dtype", DTYPES)
def test_alltoall_pooled_forward_and_backward(ranks, dtype):
    outputs = np.hstack([sent(embeddings(rank), FORWARD, dtype) for rank in range(2)])
    gradients = np.vstack([sent(gradient(rank, dtype), BACKWARD, dtype) for rank in range(2)])
    for rank, done in enumerate(ranks):
        assert_same(done[dtype][0], batch_of(rank, outputs))
        halved = np.hsplit(gradients, DIMS[:1])[rank] / 2  # TorchRec divides by the number of ranks
        assert_same(done[dtype][1], halved.astype(gradients.dtype).astype(np.float32))


def test_a_forward_pass_pads_dimensions_that_do_not_fill_rows(ranks):
    rows = np.hstack([[sent(row) for row in embeddings(rank, NARROW_DIMS)] for rank in range(2)])
    for rank, done in enumerate(ranks):
        assert_same(done["padded"], batch_of(rank, rows))


def test_variable_batches(ranks):
    for rank, done in enumerate(ranks):
        assert_same(done["variable"], np.hstack([batch_of(rank, sent(embeddings(r))).ravel() for r in range(2)]))


def test_sequences(ranks):
    parts = [np.split(sent(gaussian((4, ROW_DIM), seed=rank)), [3]) for rank in range(2)]
    for rank, done in enumerate(ranks):
        assert_same(done["sequence"], np.vstack([part[rank] for part in parts]))


def test_collectives_that_would_misuse_a_message_are_refused(ranks):
    for done in ranks:
        assert ["add encoded buffers" in said for said in done["refused"]] == [True] * 9


def test_synchronous_collectives_serve_inference_and_refuse_to_lose_a_gradient(ranks):
    for done in ranks:
        assert_same(done["synchronous"], done["float32"][0])
        assert "would get no gradient" in done["no gradient"]


@pytest.mark.parametrize("name", HFP8)
def test_the_element_codes_are_fbgemms(name):
    import fbgemm_gpu  # noqa: F401 - registers the operators

    fmt, top = HFP8[name].element, HFP8[name].top
    spread_out = gaussian((64, 256)) * np.exp2(np.arange(256, dtype=np.float32) % 40 - 20)
    for x in (tensor(boundaries(name))[None], tensor(spread_out)):
        width = x.shape[1]
        codec = fastpath.comm.Fp8Codec(width, backward=name == BACKWARD)
        wire = codec.encode(x).view(len(x), -1)
        multiplier = torch.tensor(top) / (1e-20 + x.abs().amax(1, keepdim=True))
        codes = torch.ops.fbgemm.FloatToHFP8Quantized(x * multiplier, fmt.exponent_bits, fmt.bias, top)
        assert_same(wire[:, :width], codes)
        assert_same(wire[:, -8:-4].contiguous().view(torch.float32), multiplier)
        values = torch.ops.fbgemm.HFP8QuantizedToFloat(codes, fmt.exponent_bits, fmt.bias) / multiplier
        assert_same(codec.decode(wire), values.flatten())
        assert wire.shape == torch.ops.fbgemm.FloatToFP8RowwiseQuantized(x.to("meta"), name == FORWARD).shape
