"""The CPU fastpath against the simulator."""

from dataclasses import replace

import numpy as np
import pytest

import fastpath
import fpsim
from fpsim.records.operands import output_dtype
from tests.matmul.support import assert_same_bits, bits, finite_codes, random_operand, true_values

ON_UNITS = [
    *((unit, "fp8-e4m3fn-tensor", "fp8-e5m2-tensor") for unit in ("ada", "hopper", "mma-sync", "blackwell")),
    *((unit, "fp8-e5m2-row", "fp8-e4m3fn-tensor") for unit in ("ada", "hopper")),
    *((unit, "fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128") for unit in ("ada", "hopper", "mma-sync")),
    ("blackwell", "mxfp4", "mxfp8-e5m2"),
    ("blackwell", "mxfp6-e2m3", "mxfp6-e3m2"),
    ("blackwell-fp4", "nvfp4", "nvfp4-2d"),
    ("blackwell-fp4", "mxfp4", "mxfp4"),
    ("cdna3", "fp8-e4m3fnuz-row", "fp8-e5m2fnuz-row"),
    ("cdna3", "fp8-e5m2fnuz-1x128", "fp8-e5m2fnuz-1x128"),
]
CUSTOM = [
    fpsim.Unit(
        "floors", group=24, alignment_bits=17, sum_bits=20, truncation="down", rounding="down", promote_every=48
    ),
    fpsim.Unit("rounds", group=1, alignment_bits=9, truncation="nearest-even", rounding="nearest-even"),
    replace(fpsim.UNITS["mma-sync"], name="narrow", group=12, alignment_bits=11),
]


@pytest.mark.parametrize(("unit", "left", "right"), ON_UNITS + [(u, "fp8-e5m2-row", "fp8-e5m2-row") for u in CUSTOM])
@pytest.mark.parametrize(("fast_accum", "split_k"), [(False, 1), (True, 2), (False, 3)])
def test_units_give_the_simulators_bits(rng, unit, left, right, fast_accum, split_k):
    a, b = random_operand(rng, left, (5, 587)), random_operand(rng, right, (18, 587))
    options = {"unit": unit, "fast_accum": fast_accum, "split_k": split_k, "out_scale": 0.7}
    options["bias"] = rng.normal(0, 1e3, 18).astype(np.float32)
    assert_same_bits(fastpath.scaled_mm(fpsim.pack(a), b, **options), fpsim.scaled_mm(a, b, **options))


@pytest.mark.parametrize("out_dtype", ["float32", "float16", "bfloat16", "e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_outputs_and_specials_over_several_tiles(rng, out_dtype):
    a, b = (random_operand(rng, "fp8-e5m2-row", (rows, 35), octaves=20) for rows in (67, 131))
    a.codes[:3, 0] = 0x7C, 0xFC, 0xFF
    options = {"unit": "hopper", "out_dtype": out_dtype, "out_scale": 1e-8}
    assert_same_bits(fastpath.scaled_mm(a, b, **options), fpsim.scaled_mm(a, b, **options))


@pytest.mark.parametrize("unit", [*fpsim.UNITS.values(), *CUSTOM], ids=str)
def test_dot_on_any_addend(rng, unit):
    for fmt in unit.formats:
        a, b = (rng.integers(0, 1 << fmt.bits, (3000, 70), np.uint8) * (rng.random((3000, 70)) < 0.3) for _ in "ab")
        for accumulator in ["float32"] + ["float16"] * (unit.min_exponent_float16 is not None):
            size = np.dtype(accumulator).itemsize
            c = rng.integers(0, 1 << 8 * size, 3000, f"u{size}").view(accumulator)
            options = {"c": c, "unit": unit, "accumulator": accumulator}
            assert_same_bits(fastpath.dot(a, b, fmt, fmt, **options), fpsim.dot(a, b, fmt, fmt, **options))


@pytest.mark.parametrize(
    ("unit", "fmt", "scale_format", "blocks"),
    [
        ("blackwell", "e5m2", "e8m0", 3),
        ("blackwell-fp4", "e2m1", "e8m0", 6),
        ("blackwell-fp4", "e2m1", "e4m3fn", 6),
        ("hopper", "e4m3fn", None, 2),
    ],
)
def test_dot_on_any_scales(rng, unit, fmt, scale_format, blocks):
    a, b = finite_codes(rng, fmt, (60, 1, 96)), finite_codes(rng, fmt, (50, 96))
    a_scales, b_scales = (rng.integers(0, 256, (*x.shape[:-1], blocks), np.uint8) for x in (a, b))
    if scale_format is None:
        a_scales, b_scales = a_scales / np.float32(7), b_scales / np.float32(3)
    options = {"unit": unit, "a_scales": a_scales, "b_scales": b_scales, "scale_format": scale_format}
    assert_same_bits(fastpath.dot(a, b, fmt, fmt, **options), fpsim.dot(a, b, fmt, fmt, **options))


def assert_within_a_float32_sum(got, a, b):
    left, right = true_values(a).astype(np.float64), true_values(b).astype(np.float64)
    bound = (a.shape[1] + 4) * 2.0**-24 * (np.abs(left) @ np.abs(right).T)
    assert got.all()
    assert (np.abs(got - fpsim.scaled_mm(a, b).astype(np.float64)) <= bound).all()


@pytest.mark.parametrize("recipe", [*fpsim.SCHEMES, "nvfp4:te"])
def test_blas_is_within_the_bound_of_a_float32_sum(rng, recipe):
    a, b = random_operand(rng, recipe, (3, 139)), random_operand(rng, recipe, (5, 139))
    swizzle = a.recipe.scheme.scale_format is not None
    assert_within_a_float32_sum(fastpath.scaled_mm(fpsim.pack(a, swizzle=swizzle), b), a, b)


@pytest.mark.parametrize(("recipe", "huge", "tiny"), [("mxfp8-e5m2", 254, 0), ("fp8-e5m2-1x128", 2e38, 1e-43)])
def test_blas_takes_scales_whose_elements_leave_float32(rng, recipe, huge, tiny):
    a, b = random_operand(rng, recipe, (3, 256)), random_operand(rng, recipe, (5, 256))
    a.scales[:], b.scales[:] = huge, tiny
    a.scales[:, 0], b.scales[:, 0] = tiny, huge
    assert_within_a_float32_sum(fastpath.scaled_mm(a, b), a, b)


def test_dot_without_a_unit_sums_in_float64(rng):
    a, b = finite_codes(rng, "e4m3fn", (2, 50, 64))
    assert_same_bits(fastpath.dot(a, b, "e4m3fn", "e4m3fn", c=0.5), fpsim.dot(a, b, "e4m3fn", "e4m3fn", c=0.5))


def test_exact_is_declined(rng):
    a = random_operand(rng, "nvfp4", (2, 16))
    with pytest.raises(NotImplementedError, match="use fpsim"):
        fastpath.scaled_mm(a, a, unit="exact")


@pytest.mark.parametrize("unit", [None, "blackwell-fp4"])
@pytest.mark.parametrize("out_dtype", ["bfloat16", "e5m2"])
def test_torch_in_gives_torch_out(rng, unit, out_dtype):
    torch = pytest.importorskip("torch", reason="pip install '.[gpu]'")
    x, bias = rng.normal(size=(9, 48)).astype(np.float32), rng.normal(size=9).astype(np.float32)
    q, tensor = fastpath.quantize(x, "nvfp4"), fastpath.quantize(torch.from_numpy(x), "nvfp4", swizzle=True)
    options = {"unit": unit, "out_dtype": out_dtype}
    got = fastpath.scaled_mm(tensor, tensor, bias=torch.tensor(bias, requires_grad=True), **options)
    assert got.dtype == getattr(torch, output_dtype(out_dtype).name)
    expected = bits(fastpath.scaled_mm(q, q, bias=bias, **options))
    assert_same_bits(got.view(torch.uint8).numpy().view(expected.dtype), expected)
