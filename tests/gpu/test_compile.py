"""Kernels are compiled by the real launch code, on meta tensors. Those have no values, so no call can wait for one."""

import pkgutil
import re
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import cycle, product

import numpy as np
import pytest

import fpsim
from fpsim import Format, Packed
from fpsim.records import packed_shapes
from fpsim.records.wire import wire_format
from tests.gpu.support import DTYPES, RECIPES, gpu, runtime, torch
from tests.gpu.worker import Lazy

COMPILED = True
TARGETS = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942", "gfx950"]
# Outside their products, these take the same branches as sm_89, sm_90 and gfx942.
OWN_PRODUCTS_ONLY = ["sm_80", "sm_120", "gfx950"]

aot, compiled = Lazy("fastpath.gpu.aot"), Lazy("benchmarks.compiled")


def meta(shape, dtype="bfloat16"):
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


def packed(recipe, shape, swizzle=False):
    scheme = fpsim.get_recipe(recipe).scheme
    data, scales = packed_shapes(fpsim.get_recipe(recipe), shape, swizzle)
    scales = meta(scales, "uint8" if scheme.scale_format else "float32")
    return Packed(
        meta(data, "uint8"), scales, meta((), "float32") if scheme.two_level else None, recipe, shape, swizzle
    )


def cast(fmt, dtype="bfloat16", count=4096, **options):
    if options.get("rounding") == "stochastic":
        options["random_bits"] = meta(count, "uint32")
    gpu.decode(gpu.encode(meta(count, dtype), fmt, **options), fmt)


def round_trip(recipe, dtype="bfloat16", shape=(64, 512), view=lambda x: x, experts=0, **options):
    global_scale = meta(experts, "float32") if experts else None
    gpu.dequantize(gpu.quantize(view(meta(shape, dtype)), recipe, global_scale=global_scale, **options), dtype)


def multiply(left, right=None, m=16, n=256, k=512, swizzle=False, bias=False, **options):
    a, b = packed(left, (m, k), swizzle), packed(right or left, (n, k), swizzle)
    gpu.scaled_mm(a, b, bias=meta(n) if bias else None, **options)


def group(left, right=None, by="ends", m=64, layout=None, **options):
    a_shape, b_shape = (8, m, 512) if by == "counts" else (m, 512), (256, 512) if by == "k" else (8, 256, 512)
    a, b, index = packed(left, a_shape), packed(right or left, b_shape), meta(m if by == "experts" else 8, "int32")
    if layout:
        a = replace(a, other_layout=fpsim.GroupLayout(layout, index))
    gpu.grouped_mm(a, b, **{"ends" if by == "k" else by: index}, **options)


def pretrain(dtype="bfloat16", shape=(64, 512)):
    pretraining = import_module("fastpath.gpu.pretraining")
    pretraining.quantize_stochastic(pretraining.hadamard(meta(shape, dtype)), seed=1)


def send(codec, dtype="bfloat16", row_dim=256):
    hfp8, layout = import_module("fastpath.gpu.hfp8"), wire_format(codec, row_dim)
    wire = hfp8.encode_rows(meta((64, row_dim), dtype), layout.codec, layout.row_bytes)
    hfp8.decode_rows(wire, layout.codec, row_dim, getattr(torch, dtype))


def normalize(recipe="fp8-e4m3fn-1x128", shape=(64, 512), **options):
    operands = {"weight": meta(shape[-1]), "eps": 1e-6, "residual": meta(shape)}
    gpu.fused_quantize(meta(shape), recipe, "add-rmsnorm", **operands, **options)


# Between them these launch every kernel.
CALLS = [
    partial(cast, "e4m3fn"),
    partial(round_trip, "nvfp4", swizzle=True),
    partial(multiply, "fp8-e4m3fn-row", "fp8-e5m2-row", split_k=2, bias=True, out_scale=2.0, out_dtype="e4m3fn"),
    partial(multiply, "nvfp4", "nvfp4-2d", swizzle=True),
    partial(multiply, "mxfp6-e2m3", "mxfp4", m=64),
    partial(group, "nvfp4", layout="row-groups"),
    pretrain,
    normalize,
    partial(send, "fbgemm-forward"),
]

# These reach the kernels' other branches. Each is compiled for one target, and in the slow tests for all.
VARIANTS = {
    "float64": partial(cast, "e5m2", "float64", rounding="stochastic", overflow="nonfinite"),
    "e8m0": partial(cast, "e8m0", "float16", count=1, overflow="saturate-finite"),
    "blockwise product": partial(multiply, "fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128", m=200, n=1, k=100),
    "mxfp4 product": partial(multiply, "mxfp4", m=200, k=33, out_dtype="bfloat16"),
    "mxfp8 product": partial(multiply, "mxfp8-e4m3", "mxfp8-e5m2", m=1, swizzle=True),
    "fnuz product": partial(multiply, "fp8-e4m3fnuz-tensor", "fp8-e5m2fnuz-row", m=200, fast_accum=True),
    "own format": partial(cast, Format("huge", 4, 3, -112, "fnuz"), "float32", count=2**31 + 1, rounding="down"),
    "mx": partial(round_trip, "mxfp4", "float16", view=lambda x: x[:, 1:]),
    "modelopt": partial(round_trip, "nvfp4:modelopt", shape=(2, 32, 512), experts=2),
    "compressed-tensors": partial(round_trip, "nvfp4:compressed-tensors", "float32", view=lambda x: x.T),
    "tiles": partial(round_trip, "nvfp4-2d", shape=(1, 1)),
    "jax": partial(round_trip, "nvfp4:jax", "float16"),
    "long rows": partial(round_trip, "fp8-e5m2fnuz-row", "float32", shape=(2, 20_000)),
    "huge": partial(round_trip, "fp8-e5m2-tensor", shape=(2**32 + 16,)),
    "one message element": partial(send, "fbgemm-backward", "float16", 1),
    "long message rows": partial(send, "fbgemm-backward", "float32", 20_001),
    "deepgemm": partial(round_trip, "fp8-e4m3fn-1x128:deepgemm-ue8m0", layout="ue8m0x4"),
    "deepgemm fp4": partial(round_trip, "fp4-e2m1-1x32:deepgemm", layout="tma-aligned"),
    "vllm": partial(round_trip, "fp8-e4m3fn-row:vllm-triton-ue8m0+bound=9"),
    "te": partial(round_trip, "fp8-e4m3fn-128x128:te-ue8m0", layout="te-2d"),
    "static": partial(round_trip, "fp8-e4m3fn-tensor:vllm-token", "float16", scales=0.5),
    "static nvfp4": partial(round_trip, "nvfp4:vllm-cuda", scales=np.ones((64, 32), np.uint8)),
    "long norm": partial(normalize, "nvfp4", (2, 20_000)),
    "static norm": partial(normalize, "fp8-e4m3fn-tensor", scales=0.5),
    "one level": partial(round_trip, "nvfp4-1level"),
    "groups by rows": partial(group, "fp8-e4m3fn-1x128", "mxfp4", "experts", m=4096, out_dtype="bfloat16"),
    "masked groups": partial(group, "fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128", "counts", m=200),
    "groups along K": partial(group, "mxfp8-e4m3", by="k", m=200, layout="k-groups"),
    "row scales along K": partial(group, "fp8-e4m3fn-row", by="k"),
    "mixed widths": partial(multiply, "fp8-e4m3fn-1x128", "mxfp4"),
}


def compile_and_check(target, *calls):
    with aot.compiling(target) as launches:
        for call in calls:
            call()
    assert launches
    for kernel, _ in launches:
        assert kernel.metadata.shared <= aot.SHARED_KIB[target] * 1024, f"{kernel.name} cannot be launched"
        if target.startswith("sm"):
            inexact = aot.inexact_instructions(kernel.asm["ptx"])
            assert not inexact, f"{kernel.name} has {inexact}"
    return [kernel for kernel, _ in launches]


def kernels_defined():
    names = [module.name for module in pkgutil.iter_modules(import_module("fastpath.gpu").__path__)]
    modules = [import_module(f"fastpath.gpu.{name}") for name in names]
    return {name: value for module in modules for name, value in vars(module).items() if name.endswith("_kernel")}


@pytest.mark.long
@pytest.mark.parametrize(
    "target", [pytest.param(target, marks=[pytest.mark.slow] * (target in OWN_PRODUCTS_ONLY)) for target in TARGETS]
)
def test_every_kernel_compiles_to_exact_instructions(target):
    kernels = compile_and_check(target, *CALLS)
    assert {kernel.name for kernel in kernels} == set(kernels_defined()), (
        "add a call that launches the new kernel to CALLS"
    )
    assert_uses_the_targets_instructions(target, kernels)


@pytest.mark.long
@pytest.mark.parametrize("target", OWN_PRODUCTS_ONLY)
def test_every_product_compiles_to_exact_instructions(target):
    products = [call for call in CALLS if getattr(call, "func", None) in (multiply, group)]
    assert_uses_the_targets_instructions(target, compile_and_check(target, *products))


def assert_uses_the_targets_instructions(target, kernels):
    code = "".join(kernel.asm.get("ptx") or kernel.asm["amdgcn"] for kernel in kernels)
    assert ("cvt.rn.satfinite.e4m3x2.f32" in code) == (target in ("sm_90", "sm_100", "sm_120"))
    assert ("mxf4nvf4" in code) == (target in ("sm_100", "sm_120"))
    assert re.search(r"mma\.sync|wgmma|tcgen05\.mma|v_mfma", code)


@pytest.mark.long
def test_every_kernel_compiles_under_a_jit_hook():
    """Triton hands a hook the kernel's constants as JSON. The kernels themselves come from its cache on disk."""
    knobs, seen = import_module("triton").knobs.runtime, []
    for kernel in kernels_defined().values():
        kernel.device_caches.clear()
    with knobs.scope():
        knobs.jit_post_compile_hook = lambda fn, **_: seen.append(fn.name)
        compile_and_check("sm_90", *CALLS, VARIANTS["e8m0"], VARIANTS["own format"])
    assert set(seen) == set(kernels_defined())


@pytest.mark.long
@pytest.mark.parametrize(("variant", "target"), list(zip(VARIANTS, cycle(TARGETS))))
def test_variants_compile(variant, target):
    compile_and_check(target, VARIANTS[variant])


def test_a_grouped_product_is_one_launch_and_no_other_work():
    a, b = packed("nvfp4", (64, 512)), packed("nvfp4", (8, 256, 512))
    options = {"ends": meta(8, "int32"), "alpha": meta(8, "float32"), "bias": meta((8, 256))}
    with import_module("torch.profiler").profile() as profile:
        assert len(compile_and_check("sm_90", partial(gpu.grouped_mm, a, b, **options))) == 1
    names = {event.name for event in profile.events()}
    assert "aten::empty" in names and not names & {"aten::copy_", "aten::fill_", "aten::zero_", "aten::item"}


@pytest.mark.parametrize(("producer", "target"), [("silu-mul", "sm_90"), ("clamped-swiglu", "gfx942")])
def test_an_activation_and_its_quantizer_are_one_launch(producer, target):
    """Its exponential and its division are approximate, which the intervals allow for."""
    with aot.compiling(target) as launches:
        gpu.fused_quantize(meta((64, 1024)), "mxfp8-e4m3", producer)
    assert [kernel.name for kernel, _ in launches] == ["fused_kernel"]


def test_the_lint_finds_planted_faults():
    faults = import_module("tests.gpu.inexact")
    for fault, expected in {"slash": "div.full.f32", "flush": "ex2.approx", "exact": None}.items():
        with aot.compiling("sm_90") as launches:
            runtime.launch(faults.kernel, 1, torch.device("meta"), meta(128, "float32"), fault)
        found = aot.inexact_instructions(launches[0].kernel.asm["ptx"])
        assert any(name.startswith(expected) for name in found) if expected else not found, found
    with aot.compiling("sm_90"):
        fusable = faults.kernel.warmup(meta(128, "float32"), "sum", grid=(1,))
    assert "add.f32" in aot.inexact_instructions(fusable.asm["ptx"])


def test_the_main_kernels_meet_their_compiled_code_targets():
    for row in (compiled.quantize_row("nvfp4"), compiled.product_row("fp8-e4m3fn-row", "fp8-e4m3fn-row", True)):
        assert row["met"], row


def test_without_a_gpu_or_the_interpreter_the_error_says_what_to_do():
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        gpu.encode([1.0], "e2m1")


@pytest.mark.slow
def test_every_reported_kernel_meets_its_compiled_code_targets():
    assert [row for row in compiled.rows() if not row["met"]] == []


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "target"), list(product(VARIANTS, TARGETS)))
def test_variants_compile_for_every_target(variant, target):
    compile_and_check(target, VARIANTS[variant])


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "target"), list(product(RECIPES, TARGETS)))
def test_every_recipe_compiles_for_every_target(recipe, target):
    calls = [partial(round_trip, recipe, dtype, (4096, 4096)) for dtype in DTYPES]
    products = [partial(multiply, recipe, m=m, fast_accum=fast) for m, fast in product((16, 64, 4096), (False, True))]
    compile_and_check(target, *calls, *products)
