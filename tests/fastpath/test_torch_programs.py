"""The fastpath's functions inside torch's compiler and transforms, and `Packed` as torch sees it."""

import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fastpath
import fpsim
from fpsim import Format, Packed
from fpsim.records import UNITS
from fpsim.records.arguments import to_numpy
from tests.training.support import DTYPES, assert_same, gaussian, need_torch, tensor

torch = need_torch()
pytree, functional, comm = torch.utils._pytree, fastpath.functional, fastpath.comm
Scaling, Swizzle = functional.ScalingType, functional.SwizzleType

OWN_FORMAT = Format("e4m3fn", 3, 2, 5, "fnuz")  # under a built-in name, which must not be mistaken for it
OWN_UNIT = replace(UNITS["hopper"], alignment_bits=7)
FP8, BLOCKS = comm.Fp8Codec(8, torch.bfloat16, backward=True), comm.BlockCodec("nvfp4", 32)


def layout_of(q):
    return q.recipe, tuple(q.shape), q.swizzled


def assert_same_trees(got, expected):
    assert pytree.tree_structure(got) == pytree.tree_structure(expected)
    for ours, due in zip(pytree.tree_leaves(got), pytree.tree_leaves(expected), strict=True):
        assert_same(ours, due)


def casts(x):
    noise = (x * 50).to(torch.uint8)
    codes = fastpath.encode(x, torch.float8_e5m2, rounding="stochastic", random_bits=noise)
    own = fastpath.encode(x, OWN_FORMAT, overflow="nonfinite")
    return codes, fastpath.decode(codes, "e5m2"), fastpath.decode(own, OWN_FORMAT), fastpath.amax(x)


def round_trips(x):
    swizzled = fastpath.quantize(x, "nvfp4:te", global_scale=300.0, swizzle=True)
    experts = fastpath.quantize(torch.stack([x, 3 * x]), "nvfp4", global_scale=torch.tensor([0.01, 0.02]))
    whole = fastpath.quantize(x.bfloat16(), "fp8-e4m3fn-tensor")
    unpacked = fpsim.Quantized(fastpath.encode(x, "e2m1"), swizzled.data[:, :3] % 99, None, "nvfp4-1level")
    return swizzled, [fastpath.dequantize(q, torch.float16) for q in (swizzled, experts, whole, unpacked)]


def as_served(x):
    packed = fastpath.quantize(x, "fp8-e4m3fn-1x128:deepgemm-ue8m0", layout="ue8m0x4")
    aligned = fastpath.quantize(x, "fp8-e4m3fn-1x32:vllm+bound=2", layout="tma-aligned")
    static = fastpath.quantize(x, "fp8-e4m3fn-tensor:vllm-token", scales=0.01)
    by_row = fastpath.quantize(x, "fp8-e4m3fn-row", scales=x[:, :1].abs() + 0.1)
    values = [fastpath.dequantize(q) for q in (packed, aligned, static, by_row)]
    return packed, aligned.scales_view, values, fastpath.scaled_mm(packed, packed)


def products(x):
    q, fp8 = fastpath.quantize(x, "mxfp4", swizzle=True), fastpath.quantize(x, "fp8-e4m3fn-row")
    return (
        fastpath.scaled_mm(q, q, bias=x[:, 0], out_dtype="e4m3fn", out_scale=0.5).view(torch.uint8),
        fastpath.scaled_mm(fp8, fp8, unit=OWN_UNIT, fast_accum=True, split_k=2),
        fastpath.dot(fp8.data, fp8.data[0], "e4m3fn", "e4m3fn", c=0.5, unit="ada"),
    )


def torchs_signature(x):
    q = fastpath.quantize(x[:, :32], "nvfp4", swizzle=True)
    data, scales = q.data.view(torch.float4_e2m1fn_x2), [q.scales.view(torch.float8_e4m3fn), q.global_scale]
    recipe, swizzle = [Scaling.BlockWise1x16, Scaling.TensorWise], [Swizzle.SWIZZLE_32_4_4, Swizzle.NO_SWIZZLE]
    return functional.scaled_mm(data, data.T, scales, recipe, scales, recipe, swizzle, swizzle)


def codecs(x):
    joined = torch.cat([FP8.encode(x), FP8.encode(x[0])])
    return joined, FP8.decode(joined), BLOCKS.decode(BLOCKS.encode(x), length=x.numel())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", [casts, round_trips, as_served, products, torchs_signature, codecs])
def test_every_function_compiles_to_one_graph_with_the_same_bits(function, backend):
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    for rows in (3, 5) if backend == "inductor" else (3,):  # a second size compiles again, for any number of rows
        x = tensor(gaussian((rows, 37), seed=rows)).requires_grad_()
        assert_same_trees(compiled(x), function(x))


def test_the_cpu_package_compiles_too():
    def run(x):
        return fastpath.cpu.dequantize(fastpath.cpu.quantize(x, "mxfp4").to("cpu"))

    x = tensor(gaussian((2, 32)))
    assert_same(torch.compile(run, fullgraph=True, backend="eager")(x), run(x))


def test_compiled_code_may_hold_numpy_operands():
    q = fastpath.quantize(gaussian((4, 32)), "nvfp4")

    def run(x):
        return x + torch.from_numpy(fastpath.dequantize(q))

    assert_same(torch.compile(run, backend="eager")(torch.ones(32)), run(torch.ones(32)))


def test_export_takes_and_returns_packed_tensors():
    class Requantize(torch.nn.Module):
        def forward(self, q):
            return fastpath.quantize(fastpath.dequantize(q), "mxfp4")

    first, second = (fastpath.quantize(tensor(gaussian((4, 35), seed=seed)), "nvfp4") for seed in (0, 1))
    torch.export.save(torch.export.export(Requantize(), (first,)), file := io.BytesIO())
    assert_same_trees(torch.export.load(file).module()(second), Requantize()(second))


def test_vmap_gives_each_sample_its_own_global_scale():
    x = tensor(gaussian((4, 3, 35))) * torch.tensor([1.0, 90, 0.02])[:, None]
    q = torch.vmap(lambda sample: fastpath.quantize(sample, "nvfp4"), in_dims=1)(x)
    due = np.stack([fpsim.fake_quantize(x[:, index], "nvfp4") for index in range(3)])
    assert q.shape == (3, 4, 35)
    assert_same(torch.vmap(fastpath.dequantize)(q), due)
    assert_same(torch.vmap(fastpath.fake_quantize, in_dims=(1, None))(x, "nvfp4"), due)


@pytest.mark.parametrize("dtype", DTYPES)
def test_reading_a_tensor_leaves_its_storage_resizable(dtype):
    x = tensor(gaussian((32, 32), dtype)).clone()
    q = pytree.tree_map(torch.clone, fastpath.quantize(x, "nvfp4"))
    fastpath.encode(x, "e2m1"), fastpath.scaled_mm(q, q, bias=x[0]), FP8.encode(x), torch.ops.fastpath.matmul(x, x)
    for read in (x, *pytree.tree_leaves(q)):
        read.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage has been freed"):
        fastpath.amax(x)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_dlpack_array_will_do(dtype):
    x, noise = gaussian((6, 40), dtype)[:, ::2], np.arange(120, dtype=np.uint8).reshape(6, 20)
    foreign, q = OnlyDLPack(tensor(x.T).T), fastpath.quantize(x, "nvfp4")
    assert_same(fastpath.quantize(foreign, "nvfp4").data, q.data)
    assert_same(fpsim.quantize(foreign, "nvfp4").scales, q.scales)
    got = fastpath.encode(foreign, "e2m1", rounding="stochastic", random_bits=OnlyDLPack(noise))
    assert_same(got, fpsim.encode(x, "e2m1", rounding="stochastic", random_bits=noise))
    parts = pytree.tree_map(OnlyDLPack, q.to("cpu"))
    assert_same(fastpath.scaled_mm(replace(parts, shape=q.shape), q), fastpath.scaled_mm(q, q))


@pytest.mark.parametrize(("recipe", "swizzle"), [("nvfp4:te", True), ("mxfp4", False), ("fp8-e5m2-tensor", False)])
def test_packed_moves_flattens_and_loads(recipe, swizzle):
    q = fastpath.quantize(gaussian((2, 3, 35)), recipe, swizzle=swizzle)
    moved = q.to("cpu")
    torch.save({"weight": moved}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["weight"]
    for other in (moved, loaded, pytree.tree_map(torch.clone, moved)):
        assert isinstance(other, Packed) and layout_of(other) == layout_of(q)
        assert_same(fastpath.dequantize(other), fpsim.dequantize(q))
    assert {part.device.type for part in pytree.tree_leaves(q.to("meta"))} == {"meta"}
    with pytest.raises(TypeError):
        q.to(torch.float16)


@pytest.mark.parametrize("imports", ["fastpath, torch", pytest.param("torch, fastpath", marks=pytest.mark.slow)])
def test_loading_may_be_a_programs_first_call(imports, tmp_path):
    q = fastpath.quantize(tensor(gaussian((2, 32))), "nvfp4")
    torch.save(q, tmp_path / "q.pt")
    program = f"import sys, {imports}; print(torch.load(sys.argv[1], weights_only=True).data.tolist())"
    command = [sys.executable, "-c", program, tmp_path / "q.pt"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert printed.strip() == str(to_numpy(q.data).tolist())
