"""Matrix products on the CPU: BLAS on packed operands, a mixture of experts, and the Hopper model beside mmaemu's."""

import tracemalloc

import numpy as np
import pytest

import fastpath
from benchmarks.cases import peer_library
from benchmarks.results import OURS, Target

SIZE = 4096
M, N, K = 128, 128, 512
EXPERTS, EXPERT_N, EXPERT_K = 64, 1024, 2048
DECODING = "dequantize, then torch._grouped_mm"


def gaussians(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def test_nvfp4(measure):
    x, w = gaussians((SIZE, SIZE), (SIZE, SIZE))
    a, b = (fastpath.quantize(each, "nvfp4", swizzle=True) for each in (x, w))
    runs = {OURS: lambda: fastpath.scaled_mm(a, b), "float32 BLAS": lambda: x @ w.T}
    row = {"operation": "scaled_mm nvfp4", "case": f"{SIZE} cubed", "work": 2 * SIZE**3, "unit": "FLOP"}
    measure(runs, target=Target(peer=round(1 / 1.3, 2)), **row)
    tracemalloc.start()
    fastpath.scaled_mm(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e9


def test_hopper(measure):
    operands = [fastpath.quantize(x, "fp8-e4m3fn-tensor") for x in gaussians((M, K), (N, K))]
    runs = {OURS: lambda: fastpath.scaled_mm(*operands, unit="hopper")}
    if (torch := peer_library("torch")) and (mmaemu := peer_library("mmaemu")):
        a, b = (torch.from_numpy(q.data).view(torch.float8_e4m3fn) for q in operands)
        scales = [torch.tensor(q.scales) for q in operands]
        options = {"out_dtype": torch.float32, "profile": "hopper", "splitk": 1}
        runs["mmaemu"] = lambda: mmaemu.scaled_mm(a, b.T, *scales, **options).numpy()
    row = {"operation": "scaled_mm on the hopper model", "case": f"{M}x{N}x{K} e4m3fn", "unit": "FLOP"}
    results = measure(runs, work=2 * M * N * K, target=Target(peer=2), **row)
    if "mmaemu" in results:
        assert results["mmaemu"].tobytes() == results[OURS].tobytes()


@pytest.mark.parametrize("tokens", [64, 512, 4096])
@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp8-e4m3"])
def test_grouped(measure, recipe, tokens):
    """Our time includes decoding. torch is timed after our own `dequantize`, and also with that left out."""
    x, w = gaussians((tokens, EXPERT_K), (EXPERT_N + EXPERTS, EXPERT_K))
    w = np.stack([w[expert : expert + EXPERT_N] for expert in range(EXPERTS)])
    a, b = (fastpath.quantize(each, recipe) for each in (x, w))
    ends = np.random.default_rng(0).multinomial(tokens, np.full(EXPERTS, 1 / EXPERTS)).cumsum().astype(np.int32)
    runs = {OURS: lambda: fastpath.grouped_mm(a, b, ends)}
    if torch := peer_library("torch"):

        def decoded():
            return torch.from_numpy(fastpath.dequantize(a)), torch.from_numpy(fastpath.dequantize(b)).mT

        del w
        ready, offs = decoded(), torch.from_numpy(ends)
        runs[DECODING] = lambda: torch._grouped_mm(*decoded(), offs=offs).numpy()
        runs["torch._grouped_mm on ready float32"] = lambda: torch._grouped_mm(*ready, offs=offs).numpy()
    row = {"operation": f"grouped_mm {recipe}", "case": f"{tokens} rows, {EXPERTS} experts of {EXPERT_N}x{EXPERT_K}"}
    work = 2 * tokens * EXPERT_N * EXPERT_K
    results = measure(runs, work=work, unit="FLOP", target=Target(peer=1, against=DECODING), **row)
    if DECODING in results:
        np.testing.assert_allclose(results[OURS], results[DECODING], atol=1e-3)
