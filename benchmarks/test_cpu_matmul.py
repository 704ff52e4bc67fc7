"""Matrix products on the CPU: BLAS on packed operands, and the Hopper model beside mmaemu's."""

import tracemalloc

import numpy as np

import fastpath
from benchmarks.cases import peer_library
from benchmarks.results import OURS, Target

SIZE = 4096
M, N, K = 128, 128, 512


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
