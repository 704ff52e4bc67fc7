"""The CPU fastpath's fused quantizers, beside the same steps under torch.compile."""

from functools import partial

import numpy as np
import pytest

import fastpath
from benchmarks.cases import BFLOAT16, FLOAT32, Case, compiled, torchao_peers
from benchmarks.memory import plain_pass
from benchmarks.results import LIMIT, OURS, Target
from fpsim.records.arguments import to_numpy, to_torch

COMPILED, EPS = "torch.compile", 1e-6
BATCH = Case(256, 4096, "bfloat16")


def steps(producer, recipe):
    """In float32, as ours are; the quantizer is torchao's."""
    torchao = torchao_peers() or pytest.skip("needs torch and torchao")
    torch, quantize = torchao.torch, torchao.quantizer(recipe)

    def norm(x, weight, residual=None):
        h = x.float() if residual is None else x.float() + residual.float()
        y = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + EPS) * weight.float()
        return quantize(y) if residual is None else (*quantize(y), h.to(x.dtype))

    def silu_mul(x):
        gate, up = x.float().chunk(2, -1)
        return quantize(torch.nn.functional.silu(gate) * up)

    return silu_mul if producer == "silu-mul" else norm


@pytest.mark.parametrize("case", [BFLOAT16, FLOAT32, BATCH], ids=str)
@pytest.mark.parametrize("recipe", ["fp8-e4m3fn-1x128", "mxfp8-e4m3", "mxfp4"])
@pytest.mark.parametrize("producer", ["rmsnorm", "add-rmsnorm", "silu-mul"])
def test_fused_quantize(measure, producer, recipe, case):
    x = case.array()
    arrays = {"rmsnorm": {"weight": x[0]}, "add-rmsnorm": {"weight": x[0], "residual": x[::-1].copy()}}.get(
        producer, {}
    )
    ours = partial(fastpath.fused_quantize, x, recipe, producer, **arrays, eps=EPS if arrays else None)
    q = ours()[0] if "residual" in arrays else ours()
    passes = [(x, q.data.nbytes + q.scales.nbytes), *([(arrays["residual"], x.nbytes)] if "residual" in arrays else [])]
    runs = {
        OURS: ours,
        COMPILED: partial(compiled(steps(producer, recipe)), case.tensor(), *map(to_torch, arrays.values())),
        LIMIT: lambda: plain_pass(*passes),
    }
    target = Target(peer=3, against=COMPILED)
    results = measure(runs, operation=f"{producer}, quantize {recipe}", case=str(case), work=case.size, target=target)
    assert np.mean(to_numpy(results[COMPILED][0]).view(np.uint8) == q.data) > 0.99
