import copy
import pickle

import numpy as np
import pytest

import fastpath
import fpsim
from fpsim.records.wire import BACKWARD, FORWARD, HFP8
from tests.training import kernel_cases
from tests.training.support import DTYPES, assert_same, gaussian, need_torch, tensor

torch = need_torch()
Fp8Codec, BlockCodec = fastpath.comm.Fp8Codec, fastpath.comm.BlockCodec


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("codec", HFP8)
def test_fp8_messages_have_the_simulators_bytes(codec, dtype):
    kernel_cases.check_messages("fastpath.cpu", "cpu", codec, dtype)


@pytest.mark.parametrize("scheme", fpsim.SCHEMES)
def test_block_messages_have_the_simulators_bytes(scheme):
    kernel_cases.check_messages("fastpath.cpu", "cpu", scheme, "float32")


def test_a_row_is_codes_then_padding_then_multiplier_then_zeros():
    wire = Fp8Codec(row_dim=5).encode(torch.tensor([1.875, -1.875, 1, 0, -0.0]))
    assert bytes(wire.tolist()).hex(" ") == "77 f7 70 00 80 00 00 00 00 00 00 3f 00 00 00 00"


@pytest.mark.parametrize("name", [FORWARD, BACKWARD])
def test_decoding_covers_every_code_and_ignores_padding(name):
    row = np.concatenate([np.arange(257), [0xFF] * 3, np.float32([0.3]).view(np.uint8), [0xFF] * 4]).astype(np.uint8)
    got = Fp8Codec(257, backward=name == BACKWARD).decode(tensor(row))
    assert_same(got, fpsim.decode(row[:257], HFP8[name].element) / np.float32(0.3))


@pytest.mark.parametrize("codec", [Fp8Codec(8), BlockCodec("nvfp4", 8), BlockCodec("fp8-e5m2-tensor", 8)], ids=repr)
def test_messages_of_any_length_decode_alone_and_end_to_end(codec):
    parts = [tensor(gaussian(length, seed=length)) * length for length in (9, 0, 16, 1, 7)]
    wires = [codec.encode(part) for part in parts]
    assert [len(wire) for wire in wires] == [codec.calc_quantized_size(len(part)) for part in parts]
    alone = [codec.decode(wire) for wire in wires]
    assert [len(part) for part in alone] == [len(part) for part in parts]
    misaligned = torch.cat([wires[0][:1], *wires])[1:]
    assert_same(codec.decode(misaligned), torch.cat(alone))
    context = codec.create_context()
    assert_same(codec.decode(codec.encode(parts[0], context), context), alone[0])


def test_strides_and_gradients_do_not_matter():
    x = tensor(gaussian((16, 12))).requires_grad_()
    assert_same(Fp8Codec(8).encode(x.T), Fp8Codec(8).encode(x.detach().T.contiguous()))
    assert_same(Fp8Codec(8).encode(x.flatten()[::2]), Fp8Codec(8).encode(x.flatten()[::2].clone()))


def test_a_nonfinite_element_spoils_its_row_and_no_other():
    x = torch.ones(3, 4)
    x[0, 1], x[2, 3] = torch.inf, torch.nan
    back = Fp8Codec(4).decode(Fp8Codec(4).encode(x)).view(3, 4)
    assert back[::2].isnan().all() and back[1].eq(1).all()


@pytest.mark.parametrize("codec", [Fp8Codec(), BlockCodec("mxfp4")], ids=repr)
def test_a_truncated_buffer_is_refused(codec):
    wire = codec.encode(torch.ones(512))
    with pytest.raises(ValueError, match=f"truncated.*{len(wire) - 1} bytes"):
        codec.decode(wire[:-1])
    with pytest.raises(ValueError, match=r"truncated.*512 elements"):
        codec.decode(wire[: len(wire) // 2], length=512)
    with pytest.raises(TypeError, match="must be uint8"):
        codec.decode(wire.float())


def test_a_split_inside_a_row_is_refused():
    codec = Fp8Codec()
    codec.encode(torch.ones(400), context := codec.create_context())
    with pytest.raises(ValueError, match="not a multiple of row_dim=256"):
        codec.calc_quantized_size(200, context)


def test_bad_arguments_are_refused():
    for row_dim in (0, -1, 2.0, None, 2**40):
        with pytest.raises(ValueError, match="row_dim must be"):
            Fp8Codec(row_dim)
    with pytest.raises(ValueError, match="output dtype"):
        Fp8Codec(output_dtype=torch.int8)
    with pytest.raises(TypeError, match="input dtype"):
        Fp8Codec().encode(torch.ones(4, dtype=torch.float64))


def test_no_output_dtype_means_float32():
    for codec in (Fp8Codec(output_dtype=None), BlockCodec("mxfp4", output_dtype=None)):
        assert codec.decode(codec.encode(torch.ones(4).half())).dtype == torch.float32


def test_a_codec_can_be_copied_and_pickled():
    codec, x = Fp8Codec(32, torch.bfloat16, backward=True), tensor(gaussian(64))
    for other in (copy.deepcopy(codec), pickle.loads(pickle.dumps(codec))):
        assert_same(other.decode(codec.encode(x)), codec.decode(codec.encode(x)))
