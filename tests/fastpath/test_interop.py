"""`Packed` to and from torchao's tensors. torchao's own dequantizer is the judge."""

import pytest

import fastpath
import fpsim
from tests.training.support import assert_same, gaussian, need_torch, tensor

torch = need_torch()
pytest.importorskip("torchao", reason="needs torchao: pip install --no-deps torchao==0.18.0")
interop = fastpath.interop
NVFP4Tensor, MXTensor, Float8Tensor = interop.NVFP4Tensor, interop.MXTensor, interop.Float8Tensor

CASES = [
    (name, shape, swizzle)
    for name, scheme in fpsim.SCHEMES.items()
    for shape in ((256, 384), (2, 128, 256), (48, 96))
    for swizzle in (False, True)
    if (scheme.scale_format or not swizzle) and (shape[-1] % 128 == 0 or scheme.block[1] != 128)
    if len(shape) == 2 or not (scheme.tiled and scheme.family == "fp8")
]


@pytest.mark.parametrize(("recipe", "shape", "swizzle"), CASES)
def test_torchao_reads_the_same_values_and_gives_them_back(recipe, shape, swizzle):
    x = tensor(gaussian(shape)) * torch.logspace(-2, 2, shape[-2])[:, None]
    # A divisor's reciprocal is exact only if it is a power of two.
    q = fastpath.quantize(x, recipe, global_scale=4.0 if recipe == "nvfp4-2d" else None, swizzle=swizzle)
    theirs = interop.to_torchao(q, torch.float32)
    assert theirs.shape == shape
    assert_same(theirs.dequantize(), fpsim.dequantize(q))
    assert_same(fastpath.dequantize(interop.from_torchao(theirs)), fpsim.dequantize(q))


def test_tensors_that_torchao_made():
    from torchao.quantization import PerRow, PerTensor

    x = tensor(gaussian((2, 128, 64)))
    made = {
        "nvfp4": NVFP4Tensor.to_nvfp4(x, per_tensor_scale=torch.tensor([0.01, 0.003]).view(2, 1, 1)),
        "nvfp4-1level": NVFP4Tensor.to_nvfp4(x[0, :40], is_swizzled_scales=True),
        "mxfp4": MXTensor.to_mx(x[0], torch.float4_e2m1fn_x2, is_swizzled_scales=True),
        "fp8-e4m3fn-row": Float8Tensor.from_hp(x[0], granularity=PerRow()),
        "fp8-e4m3fn-tensor": Float8Tensor.from_hp(x[0], granularity=PerTensor()),
    }
    for scheme, theirs in made.items():
        q = interop.from_torchao(theirs)
        assert q.recipe.scheme.name == scheme
        assert_same(fastpath.dequantize(q), theirs.dequantize())
        assert_same(interop.to_torchao(q, "float32").dequantize(), theirs.dequantize())


def test_what_the_other_side_cannot_hold_is_refused():
    x = tensor(gaussian((2, 32, 64)))
    with pytest.raises(ValueError, match="no short blocks"):
        interop.to_torchao(fastpath.quantize(x[0, :, :40], "nvfp4"))
    with pytest.raises(ValueError, match="swizzles a stack"):
        interop.to_torchao(fastpath.quantize(x, "mxfp4", swizzle=True))
    with pytest.raises(ValueError, match="transposed"):
        interop.from_torchao(NVFP4Tensor.to_nvfp4(x[0]).t())
    with pytest.raises(ValueError, match="no FP8 scheme"):
        interop.from_torchao(Float8Tensor.from_hp(x[0]).t())
    with pytest.raises(ValueError, match="blocks of 32"):
        interop.from_torchao(MXTensor.to_mx(x[0], torch.float8_e4m3fn, block_size=16))
    with pytest.raises(TypeError, match="got Tensor"):
        interop.from_torchao(x)
