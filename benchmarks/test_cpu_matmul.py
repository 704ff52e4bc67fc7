"""Matrix products on the CPU: BLAS on packed operands, and the Hopper model beside mmaemu's."""

import tracemalloc
from functools import cache

import numpy as np
import pytest

import fastpath
from benchmarks.results import OURS, Target

SIZE = 4096
NVFP4 = {"operation": "scaled_mm nvfp4", "case": f"{SIZE} cubed", "work": 2 * SIZE**3, "unit": "FLOP"}
M, N, K = 128, 128, 512
HOPPER = {"operation": "scaled_mm on the hopper model", "case": f"{M}x{N}x{K} e4m3fn", "unit": "FLOP"}
HOPPER["work"] = 2 * M * N * K


def gaussians(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@cache
def fp8_operands():
    return [fastpath.quantize(x, "fp8-e4m3fn-tensor") for x in gaussians((M, K), (N, K))]


def test_nvfp4(measure):
    a, b = (fastpath.quantize(x, "nvfp4", swizzle=True) for x in gaussians((SIZE, SIZE), (SIZE, SIZE)))
    measure(lambda: fastpath.scaled_mm(a, b), who=OURS, target=Target(peer=round(1 / 1.3, 2)), **NVFP4)
    tracemalloc.start()
    fastpath.scaled_mm(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e9


def test_float32_blas(measure):
    a, b = gaussians((SIZE, SIZE), (SIZE, SIZE))
    measure(lambda: a @ b.T, who="float32 BLAS", **NVFP4)


def test_hopper(measure):
    measure(lambda: fastpath.scaled_mm(*fp8_operands(), unit="hopper"), who=OURS, target=Target(peer=2), **HOPPER)


def test_hopper_mmaemu(measure):
    mmaemu = pytest.importorskip("mmaemu", reason="pip install --no-deps mmaemu")
    import torch

    torch.set_num_threads(fastpath.cpu.get_num_threads())
    a, b = (torch.from_numpy(q.data).view(torch.float8_e4m3fn) for q in fp8_operands())
    scales = [torch.tensor(q.scales) for q in fp8_operands()]
    options = {"out_dtype": torch.float32, "profile": "hopper", "splitk": 1}
    theirs = measure(lambda: mmaemu.scaled_mm(a, b.T, *scales, **options), who="mmaemu", **HOPPER)
    assert theirs.numpy().tobytes() == fastpath.scaled_mm(*fp8_operands(), unit="hopper").tobytes()
