"""The Triton kernels beside their peers, on a GPU.

A round replays a CUDA graph, so that Python's launch cost is timed on neither side. It goes through several inputs, so
that none is still in the L2 cache when its turn comes.
"""

from functools import lru_cache

import numpy as np
import pytest

import fpsim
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

    return run


def copy_of_the_same_traffic(moved_bytes, count):
    sources = [torch.zeros(moved_bytes // 8, dtype=torch.float32, device="cuda") for _ in range(count)]
    return replayed(torch.clone, sources)


def torchao_peers():
    pytest.importorskip("torchao", reason="pip install '.[bench]'")
    from benchmarks import torchao_peers

    return torchao_peers


def compiled(function):
    torch.compiler.reset()  # past a few shapes of one function, torch would fall back to eager
    return torch.compile(function, fullgraph=True, dynamic=False)


def streaming(measure, run, operation, case, who):
    count, rows, dtype = case
    label, work = f"{count} of {rows}x4096 {dtype}", count * rows * 4096
    return measure(run, operation=operation, case=label, who=who, work=work, device="gpu", target=STREAMING)


@pytest.mark.parametrize("who", [OURS, LIMIT, COMPILED, TRITON])
@pytest.mark.parametrize("recipe", RECIPES)
@EVERY_CASE
def test_quantize(measure, case, recipe, who):
    inputs = gaussians(*case)
    q = gpu.quantize(inputs[0], recipe)
    if who == OURS:
        run = replayed(lambda x: gpu.quantize(x, recipe), inputs)
        expected = fpsim.pack(fpsim.quantize(inputs[0][-64:], recipe, global_scale=q.global_scale))
        assert np.array_equal(run()[0].data[-64:].cpu(), expected.data)
    elif who == LIMIT:
        reads = 1 if q.global_scale is None else 2  # the amax pass
        run = copy_of_the_same_traffic(reads * inputs[0].nbytes + q.data.nbytes + q.scales.nbytes, len(inputs))
    elif who == COMPILED:
        run = replayed(compiled(torchao_peers().quantizer(recipe)), inputs)
    elif recipe == "fp8-e4m3fn-1x128":
        kernels = pytest.importorskip("torchao.prototype.blockwise_fp8_training.kernels")
        run = replayed(kernels.triton_fp8_blockwise_act_quant_lhs, inputs)
    else:
        pytest.skip("torchao's Triton kernels for NVFP4 and MX need Blackwell")
    streaming(measure, run, f"quantize {recipe}", case, who)


@pytest.mark.parametrize("who", [OURS, LIMIT, COMPILED])
@pytest.mark.parametrize("recipe", RECIPES)
@EVERY_CASE
def test_dequantize(measure, case, recipe, who):
    wide = gaussians(*case)
    inputs, dtype = [gpu.quantize(x, recipe) for x in wide], wide[0].dtype
    if who == OURS:
        run = replayed(lambda q: gpu.dequantize(q, dtype), inputs)
    elif who == LIMIT:
        run = copy_of_the_same_traffic(wide[0].nbytes + inputs[0].data.nbytes + inputs[0].scales.nbytes, len(inputs))
    else:
        peers = torchao_peers()
        peer = compiled(peers.dequantizer(recipe, dtype))
        run = replayed(lambda parts: peer(*parts), [peers.parts_of(q) for q in inputs])
    streaming(measure, run, f"dequantize {recipe}", case, who)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_small_call_from_python(measure, recipe):
    (x,) = gaussians(1, 16, "bfloat16", 256)

    def run():
        gpu.quantize(x, recipe)
        torch.cuda.synchronize()

    measure(run, operation=f"quantize {recipe}", case="16x256 bfloat16, no graph", work=x.numel(), device="gpu")


def product(measure, multiply, left, right, shape, who, target, note=""):
    m, n, k = shape
    a = gpu.quantize(gaussians(1, m, "bfloat16", k)[0], left)
    run = replayed(lambda b: multiply(a, b), [gpu.quantize(b, right) for b in gaussians(BATCH, n, "bfloat16", k)])
    operation, label = f"scaled_mm {left}{note}", f"{BATCH} of {m}x{n}x{k}"
    work = 2 * BATCH * m * n * k
    return measure(run, operation=operation, case=label, who=who, work=work, unit="FLOP", device="gpu", target=target)


@pytest.mark.parametrize("who", [OURS, CUBLAS])
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("recipe", ["fp8-e4m3fn-tensor", "fp8-e4m3fn-row"])
def test_fp8_product(measure, recipe, fast_accum, who):
    def ours(a, b):
        return gpu.scaled_mm(a, b, out_dtype="bfloat16", fast_accum=fast_accum)

    def cublas(a, b):
        left, right = a.data.view(torch.float8_e4m3fn), b.data.view(torch.float8_e4m3fn).T
        right_scales = b.scales.reshape(1, -1) if b.scales.ndim else b.scales
        return torch._scaled_mm(
            left, right, a.scales, right_scales, out_dtype=torch.bfloat16, use_fast_accum=fast_accum
        )

    if who == CUBLAS and (torch.version.hip or torch.cuda.get_device_capability() < (8, 9)):
        pytest.skip("this peer needs an NVIDIA GPU with FP8")
    multiply, note = ours if who == OURS else cublas, ", fast_accum" * fast_accum
    product(measure, multiply, recipe, recipe, (4096, 4096, 4096), who, Target(peer=0.9), note)


@pytest.mark.parametrize("who", [OURS, UNPACKED])
@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (16, 8192, 8192)], ids=["square", "few-rows"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_block_scaled_product(measure, recipe, shape, who):
    def ours(a, b):
        return gpu.scaled_mm(a, b, out_dtype="bfloat16")

    def unpacked(a, b):
        return gpu.dequantize(a, "bfloat16") @ gpu.dequantize(b, "bfloat16").T

    right, target = recipe.replace("1x128", "128x128"), Target(peer=1) if recipe == "nvfp4" else None
    product(measure, ours if who == OURS else unpacked, recipe, right, shape, who, target)
