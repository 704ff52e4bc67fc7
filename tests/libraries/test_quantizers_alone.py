"""The findings in the other quantizers, each confirmed with nothing but the library."""

import numpy as np
import pytest

from tests.libraries.confirming import confirms

ONES_AND_NAN = np.float32([[np.nan] + [1] * 31])
SIXES = 0x77  # two E2M1 codes


def jax_quantize(x, mode, global_scale=None):
    jax = pytest.importorskip("jax")
    from jax._src.cudnn.scaled_matmul_stablehlo import quantize

    g = None if global_scale is None else jax.numpy.asarray(np.float32(global_scale))
    codes, scales = quantize(jax.numpy.asarray(x), jax.nn.get_scaled_dot_general_config(mode, g))
    return np.asarray(codes).astype(np.float32), np.asarray(scales).astype(np.float32)


@confirms("jax", "quantize/nvfp4/given-subnormal.*", "zero-amax")
def test_jax_nvfp4_of_a_tiny_tensor_has_nan_scales():
    _, scales = jax_quantize(np.float32([[1e-36] + [0] * 15]), "nvfp4", 1e-36 / 2688)
    assert np.isnan(scales).all()


@confirms("jax", "quantize/nvfp4*/law-nan-kept-large", "special-value")
@pytest.mark.parametrize(("shape", "kept"), [((1, 32), True), ((16, 256), False)])
def test_jax_nvfp4_drops_nan_in_a_larger_tensor(shape, kept):
    x = np.ones(shape, np.float32)
    x[0, 1] = np.nan
    assert any(np.isnan(part).any() for part in jax_quantize(x, "nvfp4", 0.01)) == kept


@confirms("jax", "quantize/mxfp8-e4m3/zero-block.*", "zero-amax")
def test_jax_mxfp8_of_zeros_is_nan():
    assert np.isnan(jax_quantize(np.zeros((1, 32), np.float32), "mxfp8")[0]).all()


@confirms("jax", "quantize/mxfp8-e4m3/vanishing.*", "zero-amax")
def test_jax_mxfp8_of_a_tiny_block_is_nan():
    codes, _ = jax_quantize(np.float32([[1e-36, 2e-37] + [0] * 30]), "mxfp8")
    np.testing.assert_array_equal(codes[0, :3], [448, 448, np.nan])


@pytest.fixture
def gguf():
    return pytest.importorskip("gguf")


@confirms("gguf", "quantize/mxfp4/vanishing.*", "zero-amax")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gguf_wraps_the_scale_byte(gguf):
    blocks = gguf.quantize(np.float32([[1e-38] * 32, [1.2e-38] * 32]), gguf.GGMLQuantizationType.MXFP4)
    assert blocks[:, 0].tolist() == [254, 255]


@confirms("gguf", "quantize/mxfp4", "special-value")
def test_gguf_turns_nan_into_zeros(gguf):
    kind = gguf.GGMLQuantizationType.MXFP4
    assert gguf.dequantize(gguf.quantize(ONES_AND_NAN, kind), kind).tolist() == [[0] * 32]


@confirms("gguf", "dequantize/mxfp4", "e8m0-decode")
@confirms("gguf", "dequantize/nvfp4-1level", "special-value")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gguf_reads_nan_scales_as_numbers(gguf):
    kinds = gguf.GGMLQuantizationType
    assert np.isposinf(gguf.dequantize(np.uint8([0xFF] + [SIXES] * 16), kinds.MXFP4)).all()
    assert (
        gguf.dequantize(np.uint8([0x7F, 0x38, 0x38, 0x38] + [SIXES] * 32), kinds.NVFP4).tolist() == [0] * 16 + [6] * 48
    )


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def mx4():
    return pytest.importorskip("fbgemm_gpu.quantize_utils")


@confirms("fbgemm", "quantize/mxfp4/top-of-range.*", "zero-collapse")
def test_fbgemm_zeroes_the_largest_blocks(torch, mx4):
    x = torch.tensor([[1.76 * 2.0**127] * 32, [1.5 * 2.0**127] * 32])
    y = mx4.mx4_to_fp32(mx4.fp32_to_mx4(x))
    assert y[:, 0].tolist() == [0, 1.5 * 2.0**127]


@confirms("fbgemm", "quantize/mxfp4", "special-value")
def test_fbgemm_turns_nan_into_zeros(torch, mx4):
    assert mx4.mx4_to_fp32(mx4.fp32_to_mx4(torch.tensor(ONES_AND_NAN))).tolist() == [[0] * 32]


@confirms("fbgemm", "dequantize/mxfp4", "e8m0-decode")
def test_fbgemm_reads_the_nan_scale_as_tiny(torch, mx4):
    assert mx4.mx4_to_fp32(torch.tensor([SIXES] * 16 + [0xFF], dtype=torch.uint8)).tolist() == [6 * 2.0**-128] * 32


@pytest.fixture
def qtensor():
    return pytest.importorskip("modelopt.torch.quantization.qtensor")


def modelopt_mxfp4(qtensor, x):
    q, scale = qtensor.MXFP4QTensor.quantize(x, 32)
    return q.dequantize(scale=scale, block_sizes={-1: 32})


@confirms("modelopt", "quantize/nvfp4/zero-tensor.*", "zero-amax")
def test_modelopt_nvfp4_of_zeros_is_nan(torch, qtensor):
    q, scale, g = qtensor.NVFP4QTensor.quantize(torch.zeros(1, 16), 16)
    assert q.dequantize(scale=scale, double_scale=g, block_sizes={-1: 16}).isnan().all()


@confirms("modelopt", "quantize/mxfp4", "special-value")
def test_modelopt_turns_nan_into_zeros(torch, qtensor):
    assert modelopt_mxfp4(qtensor, torch.tensor(ONES_AND_NAN)).tolist() == [[0] * 32]


@confirms("modelopt", "dequantize/mx*", "e8m0-decode")
def test_modelopt_reads_the_nan_scale_as_infinite(torch, qtensor):
    ones, nan_scale = torch.ones(1, 32), torch.tensor([[0xFF]], dtype=torch.uint8)
    for q, _ in (qtensor.MXFP4QTensor.quantize(ones, 32), qtensor.MXFP8QTensor.quantize(ones)):
        assert q.dequantize(scale=nan_scale, block_sizes={-1: 32}).isposinf().all()


@pytest.mark.slow
def test_dialect_note_modelopt_mxfp4_sends_ties_toward_zero(torch, qtensor):
    y = modelopt_mxfp4(qtensor, torch.tensor([[0.75, 1.75, 6] + [0] * 29]))[0]
    assert y[:3].tolist() == [0.5, 1.5, 6]
    assert y[3:].signbit().all()


def compressed(weight, preset, compressor):
    """The stored scales, and the weight after a round trip."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp, generate_gparam

    scheme, codec = (
        library.quantization.preset_name_to_scheme(preset, ["Linear"]),
        getattr(library.compressors, compressor),
    )
    g = generate_gparam(*weight.aminmax()) if preset.startswith("NV") else None
    scales, _ = compute_dynamic_scales_and_zp(weight, scheme.weights, None, g)
    stored = codec.compress({"weight": weight, "weight_scale": scales, "weight_global_scale": g}, scheme)
    return stored["weight_scale"], codec.decompress(stored, scheme)["weight"]


MXFP4, MXFP8 = ("MXFP4A16", "MXFP4PackedCompressor"), ("MXFP8A16", "MXFP8QuantizationCompressor")


@confirms("compressed-tensors", "quantize/nvfp4/narrow-global.*", "zero-collapse")
def test_compressed_tensors_zeroes_a_small_float16_tensor(torch):
    x = torch.full((1, 16), 0.005)
    assert compressed(x, "NVFP4A16", "NVFP4PackedCompressor")[1].all()
    assert not compressed(x.half(), "NVFP4A16", "NVFP4PackedCompressor")[1].any()


@confirms("compressed-tensors", "quantize/mx*/top-of-range.*", "zero-collapse")
@pytest.mark.parametrize("preset", [MXFP4, MXFP8])
@pytest.mark.parametrize("top", [np.float32(1.75 * 2.0**127), np.float16(57344)])
def test_compressed_tensors_zeroes_the_largest_blocks(torch, preset, top):
    scales, y = compressed(torch.tensor(np.full((1, 32), top)), *preset)
    assert (scales.item(), y.tolist()) == (127, [[0] * 32])


@confirms("compressed-tensors", "quantize/mxfp4", "special-value")
def test_compressed_tensors_turns_nan_into_zeros(torch):
    assert compressed(torch.tensor(ONES_AND_NAN), *MXFP4)[1].tolist() == [[0] * 32]


@confirms("compressed-tensors", "dequantize/mx*", "e8m0-decode")
def test_compressed_tensors_reads_the_nan_scale_as_infinite(torch):
    mx_utils = pytest.importorskip("compressed_tensors.compressors.mx_utils")
    assert mx_utils.decompress_mx_scale(torch.tensor([0xFF], dtype=torch.uint8)).isposinf().all()


@pytest.mark.slow
def test_dialect_note_compressed_tensors_mxfp8_has_the_threshold_of_fp4(torch):
    scales, _ = compressed(torch.tensor([[1.74] * 32, [1.75] * 32]), *MXFP8)
    assert scales.flatten().tolist() == [119, 120]
