"""`fpsim.grouped_mm` against sums of fractions, and against what torch and torchao were recorded to do."""

import pickle
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

import fpsim
from fpsim.golden.store import shipped
from fpsim.records.groups import matrix_of
from tests.matmul.support import assert_same_bits, fractions, random_operand, round_fractions, true_values
from tests.shared_data import shared

ENDS, OWNERS = np.array([0, 2, 2, 5], np.int32), [1, 1, 3, 3, 3, -1]
PAIRS = [
    ("nvfp4:te", "nvfp4"),
    ("nvfp4-2d", "nvfp4:te"),
    ("fp8-e4m3fn-1x128", "mxfp4"),
    ("fp8-e5m2-row", "nvfp4"),
    ("fp8-e4m3fn-128x128", "fp8-e4m3fn-128x128"),
    ("fp8-e4m3fn-tensor", "fp8-e4m3fn-tensor"),
]


def experts(rng, recipe, shape):
    b = random_operand(rng, recipe, shape)
    return b if b.global_scale is None else replace(b, global_scale=rng.uniform(0.1, 9, shape[0]).astype("f4"))


@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_each_row_is_its_experts_true_product_rounded_once(rng, left, right):
    a, b = random_operand(rng, left, (6, 141)), experts(rng, right, (4, 4, 141))
    alpha, bias = rng.normal(0, 1, (4, 2)).astype("f4"), rng.normal(0, 100, (4, 4)).astype("f4")
    true = np.full((6, 4), Fraction(0))
    for row, expert in enumerate(OWNERS[:-1]):
        sums = true_values(matrix_of(b, expert)) @ true_values(a)[row]
        true[row] = sums * fractions(alpha[expert].repeat(2)) + fractions(bias[expert])
    for index in ({"ends": ENDS}, {"experts": OWNERS}):
        got = fpsim.grouped_mm(fpsim.pack(a), fpsim.pack(b), **index, alpha=alpha, bias=bias)
        assert_same_bits(got, round_fractions(true, "float32"))


def test_alpha_lies_inside_the_one_rounding():
    """(1 + 2^-23)(1 - 2^-23) * 259 is just under a tie of bfloat16, which rounding twice would reach."""
    a = fpsim.Quantized(fpsim.encode([[256, 3]], "e4m3fn"), np.float32(1 + 2**-23), None, "fp8-e4m3fn-tensor")
    b = fpsim.Quantized(fpsim.encode([[[1, 1]]], "e4m3fn"), np.float32(1), None, "fp8-e4m3fn-tensor")
    assert fpsim.grouped_mm(a, b, [1], alpha=[1 - 2**-23], out_dtype="bfloat16").item() == 258


def test_masked_groups_read_only_their_rows_and_a_unit_sums_them(rng):
    a, b = experts(rng, "nvfp4", (3, 5, 160)), experts(rng, "nvfp4:te", (3, 2, 160))
    a.scales[0, 2:] = a.scales[1] = 0x7F
    got = fpsim.grouped_mm(fpsim.pack(a, swizzle=True), b, counts=[2, 0, 5], unit="blackwell-fp4")
    expected = np.stack([fpsim.scaled_mm(matrix_of(a, e), matrix_of(b, e), unit="blackwell-fp4") for e in range(3)])
    assert_same_bits(got, np.nan_to_num(expected))


def test_groups_along_k(rng):
    a, b = random_operand(rng, "fp8-e4m3fn-1x128", (2, 400)), random_operand(rng, "mxfp4", (3, 400))
    spans = [slice(0, 256), slice(0, 0), slice(256, 400)]
    true = np.stack([true_values(a)[:, span] @ true_values(b)[:, span].T + Fraction(0) for span in spans])
    assert_same_bits(fpsim.grouped_mm(a, b, [256, 256, 400]), round_fractions(true, "float32"))


def test_ends_mean_what_torchs_offsets_mean():
    recorded = np.load(shared("serving/grouped.npz"))
    for form in ("2d3d", "2d2d"):
        x, w, out = (recorded[f"{form}/{name}"] for name in ("a", "b", "out"))
        a, b = (fpsim.quantize(each, "fp8-e4m3fn-row") for each in (x, w.swapaxes(-1, -2)))
        error = fpsim.grouped_mm(a, b, recorded["offs"]) - np.nan_to_num(out)
        assert np.linalg.norm(error) < 0.06 * np.linalg.norm(np.nan_to_num(out))


def test_the_layouts_are_torchaos():
    recorded = np.load(shared("serving/layouts.npz"))
    keys = [key for key in recorded if key.startswith(("mgroups/", "kgroups/"))]
    assert len(keys) == 4
    for key in keys:
        sizes, other = key.split("/")[1].split("_")
        ends, along_k = np.cumsum([int(size) for size in sizes.split("-")]), key.startswith("k")
        shape = (int(other), ends[-1]) if along_k else (ends[-1], int(other))
        numbered = np.arange(1, np.prod(shape) + 1).reshape(shape)
        layout = fpsim.GroupLayout("k-groups" if along_k else "row-groups", ends)
        np.testing.assert_array_equal(layout.store(numbered), recorded[key])


@pytest.mark.parametrize(
    ("name", "starts"),
    [
        ("row-groups", [0, 128, 128, 384]),
        ("row-groups-floor", [0, 128, 256, 512]),
        ("row-groups-ceil", [0, 256, 384, 640]),
    ],
)
def test_each_group_of_scales_starts_where_its_layout_says(rng, name, starts):
    a, b, ends = random_operand(rng, "mxfp4", (140, 160)), experts(rng, "mxfp4", (4, 3, 160)), [5, 5, 135, 136]
    layout = fpsim.GroupLayout(name, ends)
    assert [run.start // 8 for _, run in layout.runs(a.scales.shape)] == starts
    packed = pickle.loads(pickle.dumps(fpsim.pack(a, layout=layout)))
    assert_same_bits(fpsim.grouped_mm(packed, b, ends), fpsim.grouped_mm(a, b, ends))
    with pytest.raises(ValueError, match="laid out for other ends"):
        fpsim.grouped_mm(packed, b, [4, 5, 135, 136])


def test_the_vectors_can_be_replayed_from_their_files():
    cases = [case for subject in shipped().subjects("grouped_mm") for case in shipped().cases("grouped_mm", subject)]
    assert len(cases) > 50
    for case in cases[::7]:
        inputs = dict(case.inputs)
        parts = ("codes", "scales", "global_scale", "recipe")
        a, b = (fpsim.Quantized(*(inputs.pop(f"{side}_{part}", None) for part in parts)) for side in "ab")
        for variant in case.variants:
            assert_same_bits(fpsim.grouped_mm(a, b, **inputs, **variant.options), variant.outputs["out"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "one of ends, experts and counts; got none"),
        ({"ends": [1, 2], "experts": [0] * 6}, "got ends and experts"),
        ({"ends": [4, 2]}, r"never fall.*ends\[1\] is 2"),
        ({"ends": [2, 7]}, "from 0 to M = 6"),
        ({"ends": [0, 2, 6]}, r"one value for each group, shape \(2,\)"),
        ({"ends": [2.0, 6.0]}, "must be integers"),
        ({"experts": [0, 0, 2, 1, 1, -1]}, r"from 0 to 1, or -1 on padding; experts\[2\] is 2"),
        ({"counts": [1, 1]}, r"a is \[E, M, K\]"),
        ({"ends": [2, 6], "alpha": [1, np.inf]}, "finite.*expert 1"),
        ({"ends": [2, 6], "alpha": np.ones((2, 2))}, "equal parts of N = 3"),
        ({"ends": [2, 6], "bias": np.ones(2, "f4")}, r"bias must have shape \(2, 3\)"),
        ({"ends": [2, 6], "unit": "hopper"}, "hopper lacks"),
    ],
)
def test_bad_arguments_are_named(rng, arguments, message):
    a, b = random_operand(rng, "mxfp4", (6, 64)), experts(rng, "mxfp4", (2, 3, 64))
    with pytest.raises((TypeError, ValueError), match=message):
        fpsim.grouped_mm(a, b, **arguments)


def test_a_group_along_k_cannot_cut_a_block(rng):
    a = random_operand(rng, "mxfp4", (2, 64))
    with pytest.raises(ValueError, match="on multiples of 32"):
        fpsim.grouped_mm(a, a, [16, 64])
