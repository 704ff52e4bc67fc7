from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import fpsim
from tests.gpu.support import assert_same_bits, gpu, on_device, runtime
from tests.gpu.test_scaled_mm import aot, gemm_plan, summable

PAIRS = [
    ("fp8-e5m2-row", "fp8-e4m3fn-tensor"),
    pytest.param("fp8-e4m3fn-128x128", "fp8-e4m3fn-128x128", marks=pytest.mark.slow),
    ("nvfp4:te", "nvfp4-2d"),
    pytest.param("mxfp8-e4m3", "mxfp8-e5m2", marks=pytest.mark.slow),
    ("fp8-e4m3fn-1x128", "mxfp4"),
]
ALPHA, BIAS = np.float32([[3, 1], [5, 7], [0.5, -2], [9, 1]]), np.arange(24, dtype=np.float32).reshape(4, 6)


def check(a, b, sent=None, **options):
    expected = fpsim.grouped_mm(a, b, **options)
    assert expected.astype(np.float32).any()
    on = {name: value if name == "out_dtype" else on_device(np.asarray(value)) for name, value in options.items()}
    assert_same_bits(gpu.grouped_mm(*(sent or (a, b)), **on), expected)


def experts(recipe, shape, seed=2):
    q = summable(recipe, shape, seed)
    return q if q.global_scale is None else replace(q, global_scale=q.global_scale * np.float32([1, 2, 4, 8]))


def planned_for(target):
    """Has the interpreter follow a GPU's plan."""
    plan = lambda *args: gemm_plan.plan_for(*args[:-1], aot.TARGETS[target])  # noqa: E731
    return mock.patch("fastpath.gpu.grouped.plan_for", plan) if runtime.INTERPRETED else nullcontext()


@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_every_grouping(left, right):
    a, b, options = summable(left, (9, 133), 1), experts(right, (4, 6, 133)), {"alpha": ALPHA, "bias": BIAS}
    check(a, b, ends=[0, 5, 5, 7], **options)
    check(a, b, experts=[3, 3, -1, 0, 3, -1, -1, -1, 1], out_dtype="bfloat16", bias=BIAS[1])
    check(experts(left, (4, 3, 133), 1), b, counts=[2, 0, 3, 0], **options)
    ends = [3, 3, 4, 130] if "row" in left else [128, 128, 128, 133]
    check(a, summable(right, (6, 133), 2), ends=ends, **options)


@pytest.mark.parametrize(
    ("recipe", "layout", "target"),
    [
        ("nvfp4", "row-groups", "sm_90"),
        ("mxfp4", "row-groups-floor", "sm_100"),
        ("mxfp8-e4m3", "row-groups-ceil", "sm_90"),
    ],
)
def test_scales_in_groups_over_a_gpus_tiles(recipe, layout, target):
    if target == "sm_100" and not hasattr(runtime.triton.runtime.interpreter.InterpreterBuilder, "create_dot_scaled"):
        pytest.skip("this Triton cannot interpret dot_scaled")
    a, b, ends = summable(recipe, (270, 160), 1), experts(recipe, (4, 6, 160)), [3, 3, 134, 262]
    packed = fpsim.pack(a, layout=fpsim.GroupLayout(layout, ends))
    packed.scales[packed.layout.padding(a.scales.shape)] = 0xFF
    with planned_for(target):
        check(a, b, (packed, fpsim.pack(b, swizzle=True)), ends=ends)


def test_scales_in_groups_along_k_and_too_few_of_them():
    a, b, ends = summable("nvfp4", (130, 200), 1), summable("nvfp4", (6, 200), 2), [16, 16, 112, 200]
    left, right = (fpsim.pack(q, layout=fpsim.GroupLayout("k-groups", [1, 1, 7, 13])) for q in (a, b))
    check(a, b, (left, right), ends=ends)
    cut = gpu.grouped_mm(left, replace(right, scales=right.scales[:1536]), ends)
    assert np.isnan(cut).all(axis=(1, 2)).tolist() == [False, False, False, True]


def test_more_experts_than_one_compilation_serves():
    sizes = np.bincount([0, 127, 128, 128, 255], minlength=256)
    a, b = summable("mxfp4", (6, 32), 1), summable("mxfp4", (256, 2, 32), 2)
    with mock.patch("fastpath.gpu.grouped._bands", lambda product, rows: 6):  # idle programs are slow to interpret
        check(a, b, ends=sizes.cumsum(), out_dtype="e4m3fn")


def test_empty_products():
    a, b = summable("nvfp4", (3, 0), 1), experts("nvfp4", (4, 6, 0))
    check(a, b, ends=[1, 1, 2, 2], bias=BIAS)
    assert gpu.grouped_mm(summable("nvfp4", (0, 0), 1), b, [0] * 4).shape == (0, 6)
