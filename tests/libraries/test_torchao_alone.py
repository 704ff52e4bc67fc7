"""The findings in torchao, each confirmed with nothing but the library."""

import pytest

from tests.libraries.confirming import confirms


@pytest.fixture
def torch():
    pytest.importorskip("torchao")
    return pytest.importorskip("torch")


def block(torch, values, width):
    return torch.tensor([[*values, *[0.0] * (width - len(values))]])


def nvfp4(x):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max())).dequantize()


def mx(x, element, mode):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    return MXTensor.to_mx(x, element, 32, ScaleCalculationMode[mode])


def float8(x):
    from torchao.quantization import Float8Tensor, PerRow

    return Float8Tensor.from_hp(x, granularity=PerRow()).dequantize()


@confirms("torchao", "quantize/nvfp4/zero-tensor.*", "zero-amax")
def test_nvfp4_of_zeros_is_nan(torch):
    assert nvfp4(torch.zeros(1, 16)).isnan().all()


@confirms("torchao", "quantize/nvfp4/vanishing.*", "zero-amax")
def test_nvfp4_of_a_tiny_tensor_turns_zeros_into_numbers(torch):
    y = nvfp4(block(torch, [1e-36, 5e-37], 16))[0]
    assert y[1] == y[0] > 0
    assert (y[2:].abs() / y[0]).tolist() == pytest.approx([1.5 / 6] * 14, rel=1e-3)


@confirms("torchao", "quantize/mx*/least-scale.*", "e8m0-decode")
@pytest.mark.parametrize("mode", ["FLOOR", "CEIL", "EVEN"])
def test_mx_halves_values_under_scale_byte_0(torch, mode):
    assert mx(block(torch, [2.0**-119], 32), torch.float8_e4m3fn, mode).dequantize(torch.float32)[0, 0] == 2.0**-120


@confirms("torchao", "quantize/mx*:torchao-rceil/least-scale.*", "zero-collapse")
def test_rceil_zeroes_values_under_scale_byte_0(torch):
    assert not mx(block(torch, [2.0**-119], 32), torch.float8_e4m3fn, "RCEIL").qdata.float().any()


@confirms("torchao", "quantize/fp8-*/zero-tensor.*", "zero-amax")
def test_float8_of_a_zero_row_is_nan(torch):
    assert float8(torch.tensor([[0.0, 0.0], [1.0, 2.0]])).isnan().tolist() == [[True, True], [False, False]]


@confirms("torchao", "quantize/fp8-*/vanishing.*", "zero-amax")
def test_float8_of_a_small_float16_row_is_nan(torch):
    assert float8(block(torch, [1e-5], 16).half())[0, 1:].isnan().all()


@confirms("torchao", "quantize/fp8-e5m2-row/range.f16", "zero-collapse")
def test_e5m2_of_a_small_float16_row_is_zero(torch):
    from torchao.quantization import Float8Tensor, PerRow

    x = torch.full((1, 16), 0.001, dtype=torch.float16)
    assert not Float8Tensor.from_hp(x, torch.float8_e5m2, granularity=PerRow()).dequantize().any()
    assert Float8Tensor.from_hp(x.float(), torch.float8_e5m2, granularity=PerRow()).dequantize().all()


@confirms("torchao", "quantize/fp8-*-row/ragged-one.*", None)
def test_float8_raises_on_one_column(torch):
    with pytest.raises(RuntimeError, match="invalid for input of size 1"):
        float8(torch.ones(2, 1))


@pytest.mark.slow
def test_dialect_note_rceil_misses_a_few_ulp(torch):
    amaxes = [6 * 2.0**20, 6 * 2.0**20 + 1, 6.01 * 2.0**20]
    scales = [mx(block(torch, [a], 32), torch.float4_e2m1fn_x2, "RCEIL").scale.view(torch.uint8).item() for a in amaxes]
    assert scales == [147, 147, 148]


@confirms("torchao", "grouped_mm/*/ends.*", "unwritten")
def test_rows_past_the_last_offset_are_not_written(torch):
    from torchao.prototype.moe_training.mxfp8_grouped_mm import _emulated_mxfp8_scaled_grouped_mm_2d_3d as grouped_mm

    a, b = torch.ones(3, 32).to(torch.float8_e4m3fn), torch.ones(1, 32, 8).to(torch.float8_e4m3fn)
    a_scales, b_scales = torch.ones(3, 1).to(torch.float8_e8m0fnu), torch.ones(1, 1, 8).to(torch.float8_e8m0fnu)
    torch.use_deterministic_algorithms(True)  # new memory is then filled with NaN
    try:
        out = grouped_mm(a, a_scales, b, b_scales, offs=torch.tensor([2], dtype=torch.int32))
    finally:
        torch.use_deterministic_algorithms(False)
    assert (out[:2] == 32).all() and out[2].isnan().all()
