"""Inputs aimed at boundaries, and comparisons of the CPU fastpath with the simulator."""

import ml_dtypes
import numpy as np

import fastpath
import fpsim

DTYPES = [np.float32, ml_dtypes.bfloat16, np.float16]


def assert_same_bits(got, expected):
    assert (type(got), got.dtype, got.shape) == (np.ndarray, expected.dtype, expected.shape)
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(got.view(bits), expected.view(bits))


def assert_quantizes_alike(x, recipe, swizzle=False, layout=None, **options):
    got = fastpath.quantize(x, recipe, swizzle=swizzle, layout=layout, **options)
    expected = fpsim.pack(fpsim.quantize(x, recipe, **options), swizzle=swizzle, layout=layout)
    assert (got.recipe, got.shape, got.layout) == (expected.recipe, expected.shape, expected.layout)
    if expected.global_scale is None:
        assert got.global_scale is None
    else:
        assert_same_bits(got.global_scale, expected.global_scale)
    assert_same_bits(got.scales, expected.scales)
    assert_same_bits(got.data, expected.data)
    return got


def gaussian(shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(dtype)


@np.errstate(all="ignore")
def near_ties(shape, dtype, exponents, seed=0):
    """Rows of small multiples of one step, some moved by an ulp, which put many elements on and beside ties."""
    rng = np.random.default_rng(seed)
    steps = np.ldexp(rng.choice([1, 1, 1.5, 1.75, 1.1, 1.9], (shape[0], 1)), rng.integers(*exponents, (shape[0], 1)))
    tops = rng.choice([24, 28, 32, 56, 448], (shape[0], 1))
    x = (np.round(rng.uniform(-1.1, 1.1, shape) * tops).clip(-tops, tops) / tops * steps).astype(dtype)
    bits = x.view(f"i{x.itemsize}")
    bits += rng.choice([0, 0, 0, 0, 1, -1], shape).astype(bits.dtype) * (x != 0) * (rng.random((shape[0], 1)) < 0.5)
    return x


def with_specials(x, seed=0):
    rng, x = np.random.default_rng(seed), x.copy()
    x[rng.integers(len(x), size=3)] = [[0.0], [-0.0], [0.0]]
    x.flat[rng.integers(x.size, size=4)] = [np.nan, -np.nan, np.inf, -np.inf]
    return x
