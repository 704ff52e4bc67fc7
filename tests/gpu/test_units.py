"""The models of tensor cores, beside `torch._scaled_mm` on a real one."""

from importlib import import_module

import numpy as np
import pytest

import fpsim
from fpsim.records.arguments import to_numpy
from fpsim.records.formats import LIBRARY_NAMES
from tests.gpu.support import assert_same_bits, gaussian, torch

# Too short for cuBLAS to split, and long enough for several promotions.
DEPTH = 1024


def unit_of_this_gpu():
    if not torch.cuda.is_available():
        return None
    if torch.version.hip:
        return "cdna3" if "gfx94" in torch.cuda.get_device_properties(0).gcnArchName else None
    capability = torch.cuda.get_device_capability()
    return "blackwell" if capability >= (10, 0) else {(8, 9): "ada", (9, 0): "hopper"}.get(capability)


def operands(left, right):
    """Their elements span the format, so that low bits are cut off."""
    rng = np.random.default_rng(3)
    values = gaussian((2, 128, DEPTH)) * 2.0 ** rng.integers(-8, 1, (2, 128, DEPTH))
    return [
        fpsim.quantize(x.astype(np.float32), f"fp8-{fmt}-tensor") for x, fmt in zip(values, (left, right), strict=True)
    ]


def by_torch(a, b, device, fast_accum=False):
    left, right = (
        torch.tensor(q.codes, device=device).view(getattr(torch, LIBRARY_NAMES[q.recipe.scheme.element]))
        for q in (a, b)
    )
    scales = (torch.tensor(q.scales, device=device) for q in (a, b))
    multiply = import_module("torch")._scaled_mm
    return to_numpy(multiply(left, right.T, *scales, out_dtype=torch.float32, use_fast_accum=fast_accum))


@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("right", ["e4m3", "e5m2"])
def test_the_model_has_the_gpus_bits(right, fast_accum):
    if (unit := unit_of_this_gpu()) is None:
        pytest.skip("needs a GPU whose FP8 tensor core has a model")
    names = {"e4m3": "e4m3fnuz", "e5m2": "e5m2fnuz"} if unit == "cdna3" else {"e4m3": "e4m3fn", "e5m2": "e5m2"}
    a, b = operands(names["e4m3"], names[right])
    expected = fpsim.scaled_mm(a, b, unit=unit, fast_accum=fast_accum)
    assert_same_bits(by_torch(a, b, "cuda", fast_accum), expected, f"outputs under {unit}")


def test_torch_gets_the_same_operands_and_they_tell_the_models_apart():
    a, b = operands("e4m3fn", "e4m3fn")
    exact, magnitudes = fpsim.scaled_mm(a, b), np.abs(fpsim.dequantize(a)) @ np.abs(fpsim.dequantize(b)).T
    assert (np.abs(by_torch(a, b, "cpu") - exact) <= magnitudes * (DEPTH + 4) * 2.0**-24).all()
    corners = [fpsim.Quantized(q.codes[:16], q.scales, None, q.recipe) for q in (a, b)]
    assert (
        len({fpsim.scaled_mm(*corners, unit=unit).tobytes() for unit in ("exact", "ada", "hopper", "blackwell")}) == 4
    )
