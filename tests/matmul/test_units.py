"""The units' rules on cases small enough to work by hand, and calls that must be refused."""

from dataclasses import replace

import numpy as np
import pytest

import fpsim
from tests.matmul.support import assert_same_bits, bits, random_operand


def dot_of(implementation, products, fmt, unit, c=0.0, **options):
    a, b = np.zeros((2, 32))
    for k, factors in products.items():
        a[k], b[k] = factors
    return bits(implementation.dot(fpsim.encode(a, fmt), fpsim.encode(b, fmt), fmt, fmt, c=c, unit=unit, **options))


def as_float(pattern):
    return np.uint32(pattern).view(np.float32)


@pytest.mark.long
@pytest.mark.parametrize(
    ("products", "c", "expected"),
    [
        ({0: (1, 1), 1: (2**-7, 2**-7)}, 0, [0x3F800000, 0x3F800000, 0x3F800200, 0x3F800200]),
        ({0: (1, 1), 1: (-1, 1), 16: (2**-7, 2**-7)}, 0, [0x38800000, 0, 0x38800000, 0x38800000]),
        ({0: (1.5, 1.5), 1: (-1.5, 1.5), 2: (2**-7, 2**-6)}, 0, [0x39000000] * 4),
        ({0: (1, 1)}, 3 * 2**-25, [0x3F800000, 0x3F800000, 0x3F800000, 0x3F800001]),
        ({}, as_float(0x3F800001), [0x3F800000, 0x3F800000, 0x3F800001, 0x3F800001]),
    ],
)
def test_nvidia_fp8_units(implementation, products, c, expected):
    units = ("ada", "hopper", "blackwell", "mma-sync")
    assert [dot_of(implementation, products, "e4m3fn", unit, c) for unit in units] == expected


@pytest.mark.parametrize(
    ("products", "c", "expected"),
    [
        ({0: (1, 1)}, -(2**-25), 0x3F7FFFFF),
        ({0: (1, 1)}, -(2**-26), 0x3F800000),
        ({0: (1, 1), 1: (-(2**-15), 2**-15)}, 0, 0x3F7FFFFF),
        ({0: (1, 1), 2: (-(2**-15), 2**-15)}, 0, 0x3F800000),
        ({0: (0.25, 1), 2: (2**-11, 1)}, as_float(0x49FFFFFF), 0x4A000000),
        ({0: (8192, 4096)}, np.inf, 0x7F800000),
    ],
)
def test_cdna3(implementation, products, c, expected):
    assert dot_of(implementation, products, "e5m2fnuz", "cdna3", c) == expected


def test_a_cancelled_fp4_term_still_sets_the_alignment(implementation):
    assert dot_of(implementation, {0: (1, 1), 1: (-1, 1)}, "e2m1", "blackwell-fp4", 2**-40) == 0
    assert dot_of(implementation, {}, "e2m1", "blackwell-fp4", 2**-40) == bits(np.float32(2**-40))


@pytest.mark.parametrize(("truncation", "expected"), [("toward-zero", 15), ("down", 14), ("nearest-even", 14)])
def test_a_custom_units_truncation(implementation, truncation, expected):
    unit = fpsim.Unit("mine", group=8, alignment_bits=4, truncation=truncation, formats=["e3m4"])
    assert dot_of(implementation, {0: (4, 4), 1: (-1.75, 1)}, "e3m4", unit) == bits(np.float32(expected))


def test_the_bias_is_fused_with_alpha(implementation):
    a = fpsim.Quantized(np.uint8([[0x39]]), np.float32(1 + 2**-23), None, "fp8-e4m3fn-tensor")
    b = fpsim.Quantized(np.uint8([[0x38]]), np.float32(1), None, "fp8-e4m3fn-tensor")
    assert implementation.scaled_mm(a, b, bias=[-1.125], unit="hopper").item() == 1.125 * 2**-23


@pytest.mark.parametrize(("fast_accum", "split_k"), [(False, 1), (True, 3), (False, 2)])
@pytest.mark.parametrize(("unit", "order"), [("ada", "serial"), ("hopper", "contiguous")])
def test_split_k_equals_mmaemu(rng, unit, order, fast_accum, split_k):
    mmaemu = pytest.importorskip("mmaemu", reason="pip install --no-deps mmaemu")
    import torch

    a, b = (random_operand(rng, "fp8-e4m3fn-tensor", (16, 1040)) for _ in "ab")
    left, right = (torch.from_numpy(q.codes).view(torch.float8_e4m3fn) for q in (a, b))
    options = {"use_fast_accum": fast_accum, "profile": unit, "splitk": (split_k, order) if split_k > 1 else 1}
    theirs = mmaemu.scaled_mm(
        left, right.T, *map(torch.tensor, (a.scales, b.scales)), None, None, torch.float, **options
    )
    assert_same_bits(fpsim.scaled_mm(a, b, unit=unit, fast_accum=fast_accum, split_k=split_k), theirs.numpy())


@pytest.mark.parametrize("shape", [(0, 3, 32), (2, 0, 32), (2, 3, 0)])
@pytest.mark.parametrize("recipe", ["mxfp8-e4m3", "fp8-e4m3fn-row", "fp8-e4m3fn-128x128"])
@pytest.mark.parametrize("options", [{}, {"unit": "blackwell", "split_k": 10**9}])
def test_empty_products_give_the_bias(implementation, rng, shape, recipe, options):
    m, n, k = shape
    a, b, bias = random_operand(rng, recipe, (m, k)), random_operand(rng, recipe, (n, k)), np.arange(n, dtype="f4")
    got = implementation.scaled_mm(a, b, bias=bias, **options)
    np.testing.assert_array_equal(got, np.broadcast_to(bias, (m, n)), strict=True)


@pytest.mark.parametrize(
    ("left", "right", "options", "message"),
    [
        ("nvfp4", "mxfp4", {}, "blocks differ"),
        ("fp8-e5m2-row", "fp8-e5m2-1x128", {}, "blocks differ"),
        ("nvfp4", "nvfp4", {"unit": "hopper"}, "hopper lacks e2m1.*run on blackwell-fp4"),
        ("nvfp4", "nvfp4", {"unit": "blackwell"}, "lacks e4m3fn scales per 16"),
        ("mxfp8-e4m3", "mxfp8-e4m3", {"unit": "ada"}, "lacks e8m0 scales"),
        ("fp8-e4m3fn-row", "fp8-e4m3fn-row", {"unit": "cdna3"}, "lacks e4m3fn"),
        ("nvfp4", "nvfp4", {"unit": "hoper"}, "did you mean hopper"),
        ("nvfp4", "nvfp4", {"split_k": 0}, "split_k"),
        ("nvfp4", "nvfp4", {"bias": np.ones(3, "f4")}, r"bias .* shape \(2,\)"),
        ("nvfp4", "nvfp4", {"bias": np.ones(2)}, "bias dtype"),
        ("nvfp4", "nvfp4", {"out_scale": np.inf}, "finite and positive"),
        ("nvfp4", "nvfp4", {"out_dtype": "int8"}, "output dtype"),
    ],
)
def test_refused_options(implementation, rng, left, right, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        implementation.scaled_mm(random_operand(rng, left, (2, 32)), random_operand(rng, right, (2, 32)), **options)


def test_refused_operands(implementation, rng):
    good = random_operand(rng, "nvfp4", (2, 32))
    for bad, message in [
        (random_operand(rng, "nvfp4", (2, 48)), "K differ"),
        (random_operand(rng, "nvfp4", (1, 2, 32)), "must be a matrix"),
        (good.codes, "Quantized or a Packed"),
        (replace(good, scales=good.scales[:, :1]), r"scales of shape \(2, 2\)"),
        (replace(good, scales=good.scales.astype("f4")), "uint8 e4m3fn codes"),
        (replace(good, global_scale=None), "needs a global scale"),
        (replace(good, global_scale=0.0), "finite and positive"),
        (replace(good, codes=good.codes + 16), "out of range"),
        (replace(fpsim.pack(good), swizzled=True), "swizzled scales"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            implementation.scaled_mm(good, bad)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": np.zeros(31, "u1")}, "same K"),
        ({"c": np.zeros(3, "f4")}, "leading axes"),
        ({"c": np.zeros(2, "u4")}, "view bit patterns"),
        ({"a_scales": np.zeros(1, "u1"), "scale_format": "e8m0"}, "both"),
        ({"a_scales": np.zeros(1, "u1"), "b_scales": np.zeros(1, "u1")}, "scale_format"),
        ({"a_scales": np.ones(1, "f4"), "b_scales": np.ones(2, "f4")}, "blocks differ"),
        ({"a_scales": np.ones(5, "f4"), "b_scales": np.ones(5, "f4")}, "do not cut"),
        ({"unit": "blackwell-fp4", "accumulator": "float16"}, "lacks a float16"),
    ],
)
def test_refused_dots(implementation, options, message):
    arguments = {"a": np.zeros((2, 32), "u1"), "b": np.zeros(32, "u1"), "a_format": "e2m1", "b_format": "e2m1"}
    with pytest.raises((ValueError, TypeError), match=message):
        implementation.dot(**arguments | options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"alignment_bits": 60}, "alignment_bits must be an integer from 1 to 35"),
        ({"truncation": "towards-zero"}, "did you mean toward-zero"),
        ({"promote_every": 100}, "multiple of group"),
        ({"term": 16}, "takes e2m1"),
    ],
)
def test_refused_units(fields, message):
    with pytest.raises(ValueError, match=message):
        replace(fpsim.UNITS["hopper"], **fields)
