"""Inputs aimed at boundaries, and comparisons of bits."""

from contextlib import contextmanager
from unittest import mock

import ml_dtypes
import numpy as np

import fpsim
from fpsim.records.arguments import to_numpy
from tests.gpu.worker import Lazy

gpu, torch = Lazy("fastpath.gpu"), Lazy("torch")
runtime, tiles, transfer = Lazy("fastpath.gpu.runtime"), Lazy("fastpath.gpu.tiles"), Lazy("fastpath.gpu.transfer")

DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}

MX_RULES = ("ocp", "round-up", "torchao-floor", "torchao-ceil", "torchao-even")
FP8_RULES = ("plain", "rocm224", "ue8m0", "deepgemm", "deepseek", "vllm", "sglang", "te")
NVFP4_RULES = ("torchao", "modelopt", "te", "compressed-tensors", "jax", "vllm", "vllm-cuda", "flashinfer")
RECIPES = [
    name
    for name, recipe in fpsim.RECIPES.items()
    if {
        "nvfp4": recipe.dialect in NVFP4_RULES,
        "mx": recipe.dialect in MX_RULES,
        "fp8": recipe.dialect.startswith(FP8_RULES),
    }[recipe.scheme.family]
]


def on_device(array):
    return transfer.Place.of(array).tensor(array)


@contextmanager
def gpu_tiles(large=True):
    """Has even the interpreter cut a tensor as a GPU would cut a large one, or a small one."""
    tiles.tiling.cache_clear()
    with mock.patch.multiple("fastpath.gpu.tiles", INTERPRETED=False, SMALL=1 if large else 1 << 18):
        yield
    tiles.tiling.cache_clear()


def assert_same_bits(got, expected, what="values", any_nan=False):
    got, expected = to_numpy(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), f"{what}: got {got.dtype}{got.shape}"
    differ = got.view(f"u{got.itemsize}") != expected.view(f"u{got.itemsize}")
    if any_nan:  # arithmetic gives a NaN whose sign and payload depend on the processor
        differ &= ~(np.isnan(got.astype(np.float32)) & np.isnan(expected.astype(np.float32)))
    first = tuple(np.argwhere(differ)[0]) if differ.any() else None
    assert first is None, f"{differ.sum()} {what} differ; at {first} got {got[first]!r}, expected {expected[first]!r}"


def check_round_trip(x, recipe, *, swizzle=False, layout=None, dtype="float32", **given):
    """quantize and dequantize each give the simulator's bytes."""
    expected = fpsim.pack(fpsim.quantize(x, recipe, **given), swizzle=swizzle, layout=layout)
    got = gpu.quantize(x, recipe, swizzle=swizzle, layout=layout, **given)
    assert (got.shape, got.layout, got.recipe) == (expected.shape, expected.layout, expected.recipe)
    assert (got.global_scale is None) == (expected.global_scale is None)
    if got.global_scale is not None:
        assert_same_bits(got.global_scale, expected.global_scale, "global scales")
    assert_same_bits(got.scales, expected.scales, "scales")
    assert_same_bits(got.data, expected.data, "bytes")
    assert_same_bits(gpu.dequantize(got, dtype), fpsim.dequantize(expected, dtype), any_nan=True)


def nudged(x, steps):
    """`steps` representable values further from zero."""
    return (x.view(f"i{x.itemsize}") + np.asarray(steps, f"i{x.itemsize}")).view(x.dtype)


def levels(fmt):
    """A format's finite magnitudes, and the midpoints between them and beyond the last."""
    fmt = fpsim.get_format(fmt)
    values = fpsim.decode(np.arange(fmt.max_code + 1, dtype=np.uint8), fmt).astype(np.float64)
    beyond = values[-1] + 2.0 ** (fmt.max_exponent - fmt.mantissa_bits)
    return values, (values + np.append(values[1:], beyond)) / 2


def gaussian(shape, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return np.asarray(rng.standard_normal(shape) * 2.0 ** rng.integers(-3, 4, (*shape[:-1], 1)[: len(shape)])).astype(
        DTYPES[dtype]
    )


@np.errstate(all="ignore")
def planted_ties(recipe, dtype, shape=(48, 256), global_scale=None):
    """Elements within two steps of a rounding boundary, in blocks whose amax is beside a boundary of the scale's."""
    rng, scheme = np.random.default_rng(1), fpsim.get_recipe(recipe).scheme
    height, width = (size or whole for size, whole in zip(scheme.block, shape, strict=True))
    blocks = (-(-shape[0] // height), -(-shape[1] // width))
    if scheme.family == "nvfp4":
        g = global_scale or 1.0
        amax = (
            6 * rng.choice(levels("e4m3fn")[1][:-1], blocks) * (1 / g if fpsim.get_recipe(recipe).global_divides else g)
        )
    elif scheme.family == "mx":
        amax = rng.choice([1, 1.5, 1.75, 1.875, 1.9375], blocks) * 2.0 ** rng.integers(-6, 12, blocks)
    else:
        amax = rng.uniform(1, 900, blocks)
    x = np.zeros(shape, DTYPES[dtype])
    x[::height, ::width] = amax = nudged(amax.astype(x.dtype), rng.integers(-2, 3, blocks))

    q = fpsim.quantize(x, recipe, global_scale=global_scale)
    one = np.full(shape, fpsim.encode(1.0, scheme.element))
    scale = fpsim.dequantize(fpsim.Quantized(one, q.scales, q.global_scale, recipe)).astype(np.float64)
    ties = (rng.choice(levels(scheme.element)[1], shape) * scale).astype(x.dtype)
    ties = np.where(ties > 0, nudged(nudged(ties, 1), rng.integers(-2, 2, shape)), ties)
    ceiling = amax.repeat(height, 0).repeat(width, 1)[: shape[0], : shape[1]]
    x = np.where(x != 0, x, np.where(ties <= ceiling, ties, x))
    return np.where(rng.random(shape) < 0.5, -x, x)


@np.errstate(all="ignore")
def extremes(dtype, finite=False):
    """Rows in every binade of the dtype; rows of zeros, of its least and largest values, and with a non-finite one."""
    rng, info = np.random.default_rng(2), ml_dtypes.finfo(DTYPES[dtype])
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)[:, None]
    x = np.zeros((len(exponents) + 8, 40))
    x[8:] = rng.uniform(-1.99, 1.99, x[8:].shape) * 2.0**exponents
    x[8:, 3], x[8:, 4], x[8:, 5] = 0.0, -0.0, -float(info.smallest_subnormal)
    x[1], x[2], x[3, ::2] = -0.0, info.smallest_subnormal, -float(info.max)
    x[4:8] = rng.standard_normal((4, 40))
    if not finite:
        x[4, 0], x[5, 17], x[6, 39], x[7, 1] = np.nan, np.inf, -np.inf, -np.nan
    return x.astype(DTYPES[dtype])
