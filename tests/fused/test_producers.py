"""The float64 producers, against torch's own layers."""

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim.records.producers import get_producer

RANDOM = np.random.default_rng(0)
X, RESIDUAL = (RANDOM.normal(0, 6, (2, 5, 64)).astype(ml_dtypes.bfloat16) for _ in range(2))
WEIGHT = RANDOM.normal(0, 1, 64).astype(ml_dtypes.bfloat16)
NORM = {"weight": WEIGHT, "eps": 0.5}


def test_the_producers_are_torchs():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    x, residual, weight = (torch.from_numpy(array.astype(np.float64)) for array in (X, RESIDUAL, WEIGHT))
    gate, up = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    expected = {
        "rmsnorm": (NORM, functional.rms_norm(x, [64], weight, 0.5)),
        "gemma-rmsnorm": (NORM, functional.rms_norm(x, [64], 1 + weight, 0.5)),
        "add-rmsnorm": (NORM | {"residual": RESIDUAL}, functional.rms_norm(x + residual, [64], weight, 0.5)),
        "silu-mul": ({}, functional.silu(x[..., :32]) * x[..., 32:]),
        "silu-mul+limit=10": ({}, functional.silu(x[..., :32].clamp(max=10)) * x[..., 32:].clamp(-10, 10)),
        "gpt-oss": ({}, gate * torch.sigmoid(1.702 * gate) * (up + 1)),
    }
    for name, (operands, y) in expected.items():
        np.testing.assert_allclose(fpsim.produce(X, name, **operands), y.numpy(), rtol=1e-14, err_msg=name)


def test_a_chain_gives_the_bits_of_unfused_layers():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X.astype(np.float32)).bfloat16()
    unfused = torch.nn.functional.silu(x[..., :32]) * x[..., 32:]
    assert np.array_equal(fpsim.produce(X, "silu-mul", chain="activation,output"), unfused.double().numpy())
    assert not np.array_equal(fpsim.produce(X, "silu-mul", chain="output"), unfused.double().numpy())


def test_the_sum_comes_back_in_the_inputs_dtype():
    q, summed = fpsim.fused_quantize(X, "mxfp4", "add-rmsnorm", residual=RESIDUAL, **NORM)
    assert q.shape == X.shape and q.codes.any()
    assert summed.dtype == X.dtype and np.array_equal(summed, X + RESIDUAL)


def test_a_name_reads_the_same_however_it_is_typed():
    assert get_producer(" SiLU_and_Mul + Limit=1e+1").name == "silu-mul+limit=10"
    assert get_producer("clamped-swiglu+interleaved=false+limit=7").name == "clamped-swiglu+interleaved=0"


@pytest.mark.parametrize(
    ("producer", "x", "options", "message"),
    [
        ("rmsnrom", X, NORM, "did you mean rmsnorm"),
        ("rmsnorm", X, {"eps": 1e-6}, "takes x, weight, eps; got x, eps"),
        ("rmsnorm", X, NORM | {"weight": WEIGHT[:9]}, r"weight needs shape \(64,\)"),
        ("rmsnorm", X, NORM | {"eps": -1.0}, "eps must be finite and not negative"),
        ("rmsnorm", X, NORM | {"chain": "normed,weighted"}, "whichever product comes first"),
        ("rmsnorm+limit=7", X, NORM, "unknown rmsnorm option"),
        ("silu-mul", X[..., :9], {}, "even last axis"),
        ("silu-mul+limit=-1", X, {}, "finite and positive"),
    ],
)
def test_bad_arguments_are_named(producer, x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fpsim.produce(x, producer, **options)
