"""The CPU's grouped product, and torch's signature for it, against the simulator."""

import inspect
from dataclasses import replace

import numpy as np
import pytest

import fastpath
import fpsim
from fastpath.cpu.matmul import grouped, panels
from fpsim.golden.cases.sizes import summable_side
from fpsim.records.groups import matrix_of
from tests.matmul.support import assert_same_bits, random_operand
from tests.matmul.test_grouped import PAIRS, experts

torch = pytest.importorskip("torch")
functional = pytest.importorskip("fastpath.functional")
Scaling, SWIZZLE = functional.ScalingType, functional.SwizzleType.SWIZZLE_32_4_4
ENDS = [0, 13, 14, 40]


def summable(recipe, side, *shape):
    return summable_side(fpsim.get_recipe(recipe), side, shape, "grouped", 2, 1)


def groupings(left, right, n=22, k=261):
    b, owners = summable(right, 1, 4, n, k), np.arange(43) * 7 % 5 - 1
    yield summable(left, 0, 43, k), b, {"ends": ENDS}
    yield summable(left, 0, 43, k), b, {"experts": owners}
    yield summable(left, 0, 4, 9, k), b, {"counts": [9, 0, 2, 5]}
    yield summable(left, 0, 5, k), summable(right, 1, n, k), {"ends": [128, 128, 256, k]}


@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_every_grouping_over_several_panels_and_threads(monkeypatch, left, right):
    monkeypatch.setattr(panels, "PANEL_ELEMENTS", 8 * 261)
    monkeypatch.setattr(grouped, "LEAST_RUN", 9)
    monkeypatch.setattr(grouped, "MOST_ROWS", 20)
    monkeypatch.setattr(grouped.pool, "_chosen_threads", 3)
    monkeypatch.setattr(grouped.pool, "LEAST_PIECE", 1)
    options = {"alpha": np.arange(1.0, 9).reshape(4, 2), "bias": np.arange(88, dtype="f4").reshape(4, 22)}
    for a, b, index in groupings(left, right):
        packed = fpsim.pack(b, swizzle=b.recipe.scheme.scale_format is not None)
        assert_same_bits(fastpath.grouped_mm(a, packed, **index, **options), fpsim.grouped_mm(a, b, **index, **options))


def test_other_blocks_and_layouts():
    a, b = summable("fp8-e4m3fn-1x64", 0, 43, 200), summable("fp8-e5m2-128x1", 1, 4, 130, 200)
    assert_same_bits(fastpath.grouped_mm(fpsim.pack(a, layout="tma-aligned"), b, ENDS), fpsim.grouped_mm(a, b, ENDS))


def test_a_unit_gives_the_simulators_bits(rng):
    a, b = random_operand(rng, "nvfp4", (41, 150)), experts(rng, "nvfp4:te", (4, 6, 150))
    options = {"alpha": rng.normal(0, 1, 4).astype("f4"), "unit": "blackwell-fp4", "out_dtype": "bfloat16"}
    for options["out_dtype"] in ("float32", "bfloat16"):
        assert_same_bits(fastpath.grouped_mm(a, b, ENDS, **options), fpsim.grouped_mm(a, b, ENDS, **options))


def test_scales_whose_products_leave_float32():
    a, b = summable("mxfp8-e4m3", 0, 40, 64), summable("mxfp4", 1, 4, 3, 64)
    a, b = replace(a, scales=a.scales // 128 + np.uint8(253)), replace(b, scales=b.scales % 2)
    expected = fpsim.grouped_mm(a, b, ENDS)
    assert np.isfinite(expected).all() and expected.all()
    assert_same_bits(fastpath.grouped_mm(a, b, ENDS), expected)


def in_torch(q, layout="swizzled"):
    """The matrix as [..., rows, K], its scales and its recipe."""
    scheme = q.recipe.scheme
    packed = fpsim.pack(q, layout=layout if scheme.scale_format else "row-major").to("cpu")
    data = packed.data.view(torch.float4_e2m1fn_x2 if scheme.element.bits == 4 else torch.float8_e4m3fn)
    if scheme.two_level:
        scales = [packed.scales.view(torch.float8_e4m3fn), packed.global_scale]
        return data, scales, [Scaling.BlockWise1x16, Scaling.TensorWise]
    if scheme.scale_format:
        return data, packed.scales.view(torch.float8_e8m0fnu), Scaling.BlockWise1x32
    return data, packed.scales[..., 0], Scaling.RowWise


def call(left, right, offs, function=functional.scaled_grouped_mm, **options):
    swizzle = None if left[2] == Scaling.RowWise else SWIZZLE
    offs = None if offs is None else torch.tensor(offs, dtype=torch.int32)
    out = function(left[0], right[0].mT, *left[1:], *right[1:], swizzle, swizzle, offs=offs, **options)
    assert out.dtype == options.get("output_dtype", torch.bfloat16) and out.any()
    return fpsim.records.arguments.to_numpy(out)


def test_the_signature_is_torchs():
    ours, theirs = (inspect.signature(m.scaled_grouped_mm).parameters for m in (functional, torch.nn.functional))
    assert [(p.name, p.default) for p in ours.values()][:-1] == [(p.name, p.default) for p in theirs.values()]


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4", "mxfp8-e4m3", "fp8-e4m3fn-row"])
def test_torchs_three_forms_with_a_stack(recipe):
    a, b, stack = summable(recipe, 0, 43, 160), summable(recipe, 1, 4, 16, 160), summable(recipe, 0, 4, 3, 160)
    if b.global_scale is not None:
        b = replace(b, global_scale=b.global_scale * np.float32([1, 3, 5, 7]))
    rows, expected = (
        in_torch(a, fpsim.GroupLayout("row-groups", ENDS)),
        fpsim.grouped_mm(a, b, ENDS, out_dtype="bfloat16"),
    )
    assert_same_bits(call(rows, in_torch(b), ENDS), expected)
    assert_same_bits(call(in_torch(b), rows, ENDS), expected.T)
    batched = np.stack([fpsim.scaled_mm(matrix_of(stack, e), matrix_of(b, e)) for e in range(4)])
    assert_same_bits(call(in_torch(stack), in_torch(b), None, output_dtype=torch.float32), batched)


def test_torchs_groups_along_k():
    a, b, ends = summable("mxfp8-e4m3", 0, 5, 192), summable("mxfp8-e4m3", 1, 3, 192), [32, 32, 192]
    left, right = (in_torch(q, fpsim.GroupLayout("k-groups", [1, 1, 6])) for q in (a, b))
    assert_same_bits(call(left, right, ends), fpsim.grouped_mm(a, b, ends, out_dtype="bfloat16"))

    a, b = (summable("fp8-e4m3fn-row", side, rows, 192) for side, rows in enumerate((5, 3)))
    gains = torch.tensor([[3], [torch.nan], [5]])
    left, right = ((data, (gains * scales).flatten(), recipe) for data, scales, recipe in map(in_torch, (a, b)))
    assert_same_bits(call(left, right, ends), fpsim.grouped_mm(a, b, ends, alpha=[9, 1, 25], out_dtype="bfloat16"))


def test_both_compile_whole():
    a, b = summable("nvfp4", 0, 43, 64), summable("nvfp4", 1, 4, 16, 64)
    expected = fpsim.grouped_mm(a, b, ENDS, out_dtype="bfloat16")
    whole = lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")  # noqa: E731
    rows = in_torch(a, fpsim.GroupLayout("row-groups", ENDS))
    assert_same_bits(call(rows, in_torch(b), ENDS, whole(functional.scaled_grouped_mm)), expected)
    packed = [fpsim.pack(q, swizzle=True).to("cpu") for q in (a, b)]
    got = whole(fastpath.grouped_mm)(*packed, torch.tensor(ENDS), out_dtype=torch.bfloat16)
    assert_same_bits(fpsim.records.arguments.to_numpy(got), expected)


def test_bad_arguments_are_named():
    a, b = (in_torch(summable("mxfp4", side, *shape)) for side, shape in enumerate([(40, 64), (4, 16, 64)]))
    for offs, message in (
        (None, "offs is needed"),
        ([5, 40], "one value for each group"),
        (ENDS, "take 2432 bytes|got 512"),
    ):
        with pytest.raises(ValueError, match=message):
            call(a, b, offs)
