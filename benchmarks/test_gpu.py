"""The Triton kernels beside their peers, on a GPU.

A round replays a CUDA graph, so that Python's launch cost is timed on neither side. It goes through several inputs, so
that none is still in the L2 cache when its turn comes.
"""

from functools import lru_cache, partial

import numpy as np
import pytest

import fpsim
from benchmarks.cases import compiled, torchao_peers
from benchmarks.results import LIMIT, OURS, Target

torch = pytest.importorskip("torch", reason="pip install '.[gpu]'")
if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

gpu = pytest.importorskip("fastpath.gpu")
if gpu.runtime.INTERPRETED:
    pytest.skip("TRITON_INTERPRET is set", allow_module_level=True)

COMPILED, TRITON, CUBLAS, UNPACKED = "torchao compiled", "torchao Triton", "torch._scaled_mm", "dequantize + cuBLAS"
STREAMING = Target(peer=1, limit=0.85)
RECIPES = ["nvfp4", "mxfp4", "mxfp8-e4m3", "fp8-e4m3fn-1x128"]
BATCH = 8
# (how many, rows, dtype), all of 4096 columns
CASES = [(BATCH, 4096, "bfloat16"), (BATCH, 4096, "float32"), (1, 40960, "bfloat16")]
EVERY_CASE = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[1]}-{case[2]}")


@lru_cache(maxsize=4)
def gaussians(count, rows, dtype, columns=4096):
    generator = torch.Generator("cuda").manual_seed(rows)
    options = {"dtype": getattr(torch, dtype), "device": "cuda", "generator": generator}
    return [torch.randn(rows, columns, **options) for _ in range(count)]


def replayed(function, inputs):
    """A call that runs `function` on each input and waits for the results."""
    function(inputs[0])  # compiles
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [function(each) for each in inputs]

    def run():
        graph.replay()
        torch.cuda.synchronize()
        return results

    run.inputs = inputs  # the graph holds only their addresses
    return run


def copy_of_the_same_traffic(moved_bytes, count):
    sources = [torch.zeros(moved_bytes // 8, dtype=torch.float32, device="cuda") for _ in range(count)]
    return replayed(torch.clone, sources)


def streaming(measure, runs, operation, case):
    count, rows, dtype = case
    label, work = f"{count} of {rows}x4096 {dtype}", count * rows * 4096
    return measure(runs, operation=operation, case=label, work=work, device="gpu", target=STREAMING)


@pytest.mark.parametrize("recipe", RECIPES)
@EVERY_CASE
def test_quantize(measure, case, recipe):
    inputs = gaussians(*case)
    q = gpu.quantize(inputs[0], recipe)
    reads = 1 if q.global_scale is None else 2  # the amax pass
    runs = {
        OURS: replayed(lambda x: gpu.quantize(x, recipe), inputs),
        LIMIT: copy_of_the_same_traffic(reads * inputs[0].nbytes + q.data.nbytes + q.scales.nbytes, len(inputs)),
    }
    if torchao := torchao_peers():
        runs[COMPILED] = replayed(compiled(torchao.quantizer(recipe)), inputs)
        if recipe == "fp8-e4m3fn-1x128":  # torchao's Triton kernels for NVFP4 and MX need Blackwell
            from torchao.prototype.blockwise_fp8_training import kernels

            runs[TRITON] = replayed(kernels.triton_fp8_blockwise_act_quant_lhs, inputs)
    results = streaming(measure, runs, f"quantize {recipe}", case)
    expected = fpsim.pack(fpsim.quantize(inputs[0][-64:], recipe, global_scale=q.global_scale))
    assert np.array_equal(results[OURS][0].data[-64:].cpu(), expected.data)


@pytest.mark.parametrize("recipe", RECIPES)
@EVERY_CASE
def test_dequantize(measure, case, recipe):
    wide = gaussians(*case)
    inputs, dtype = [gpu.quantize(x, recipe) for x in wide], wide[0].dtype
    runs = {
        OURS: replayed(lambda q: gpu.dequantize(q, dtype), inputs),
        LIMIT: copy_of_the_same_traffic(wide[0].nbytes + inputs[0].data.nbytes + inputs[0].scales.nbytes, len(inputs)),
    }
    if torchao := torchao_peers():
        peer = compiled(torchao.dequantizer(recipe, dtype))
        runs[COMPILED] = replayed(lambda parts: peer(*parts), [torchao.parts_of(q) for q in inputs])
    streaming(measure, runs, f"dequantize {recipe}", case)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_small_call_from_python(measure, recipe):
    (x,) = gaussians(1, 16, "bfloat16", 256)

    def run():
        gpu.quantize(x, recipe)
        torch.cuda.synchronize()

    row = {"operation": f"quantize {recipe}", "case": "16x256 bfloat16, no graph", "work": x.numel()}
    measure({OURS: run}, device="gpu", **row)


def product(measure, multipliers, left, right, shape, target, note=""):
    m, n, k = shape
    a = gpu.quantize(gaussians(1, m, "bfloat16", k)[0], left)
    weights = [gpu.quantize(b, right) for b in gaussians(BATCH, n, "bfloat16", k)]
    runs = {who: replayed(partial(multiply, a), weights) for who, multiply in multipliers.items()}
    operation, label = f"scaled_mm {left}{note}", f"{BATCH} of {m}x{n}x{k}"
    work = 2 * BATCH * m * n * k
    measure(runs, operation=operation, case=label, work=work, unit="FLOP", device="gpu", target=target)


@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("recipe", ["fp8-e4m3fn-tensor", "fp8-e4m3fn-row"])
def test_fp8_product(measure, recipe, fast_accum):
    def ours(a, b):
        return gpu.scaled_mm(a, b, out_dtype="bfloat16", fast_accum=fast_accum)

    def cublas(a, b):
        left, right = a.data.view(torch.float8_e4m3fn), b.data.view(torch.float8_e4m3fn).T
        right_scales = b.scales.reshape(1, -1) if b.scales.ndim else b.scales
        return torch._scaled_mm(
            left, right, a.scales, right_scales, out_dtype=torch.bfloat16, use_fast_accum=fast_accum
        )

    multipliers = {OURS: ours}
    if not torch.version.hip and torch.cuda.get_device_capability() >= (8, 9):
        multipliers[CUBLAS] = cublas
    note = ", fast_accum" if fast_accum else ""
    product(measure, multipliers, recipe, recipe, (4096, 4096, 4096), Target(peer=0.9), note)


@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (16, 8192, 8192)], ids=["square", "few-rows"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_block_scaled_product(measure, recipe, shape):
    def ours(a, b):
        return gpu.scaled_mm(a, b, out_dtype="bfloat16")

    def unpacked(a, b):
        return gpu.dequantize(a, "bfloat16") @ gpu.dequantize(b, "bfloat16").T

    right, target = recipe.replace("1x128", "128x128"), Target(peer=1) if recipe == "nvfp4" else None
    product(measure, {OURS: ours, UNPACKED: unpacked}, recipe, right, shape, target)
