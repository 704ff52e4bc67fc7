from itertools import product

import ml_dtypes
import numpy as np
import pytest

import fastpath
import fpsim
from fpsim.records import OVERFLOWS, ROUNDINGS, Format
from tests.fastpath.cpu_cases import DTYPES, assert_same_bits, gaussian

OWN_FORMATS = [
    Format("e3m0", 3, 0, 3),
    Format("e1m6", 1, 6, 1, "fn"),
    Format("e7m0", 7, 0, 63, "fnuz"),
    Format("ue5m3", 5, 3, 15, "ieee", signed=False),
    Format("ue4m2", 4, 2, 7, signed=False),
    Format("no-zero", 3, 2, 4, subnormals=False),
    Format("no-zero-m0", 4, 0, 7, "fn", subnormals=False),
    Format("tiny", 4, 3, 125, "fn"),
    Format("small", 3, 4, 29, "ieee"),
    Format("wide", 6, 1, -36),
    Format("huge", 4, 3, -112, "fn"),
]
FORMATS = [*fpsim.FORMATS.values(), *OWN_FORMATS]


@np.errstate(all="ignore")
def boundaries(fmt, dtype):
    """Each code, each midpoint and the overflow edge with their neighbours in `dtype`, and then the specials."""
    values = fpsim.decode(np.arange(1 << fmt.bits), fmt).astype(np.float64)
    values = np.unique([0, *np.abs(values[np.isfinite(values)])])
    values = np.append(values, [2 * values[-1] - values[-2], 2 * values[-1], ml_dtypes.finfo(dtype).max])
    bits = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(dtype).view(f"i{np.dtype(dtype).itemsize}")
    near = np.sort(np.concatenate([bits - 1, bits, bits + 1]).clip(0)).view(dtype)
    specials = np.array([np.inf, np.nan], dtype)
    return np.concatenate([np.tile(near, 1 + 256 // near.size), specials, -near, -specials])


@pytest.mark.parametrize("dtype", [np.float64, *DTYPES])
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_every_policy_on_the_boundaries(fmt, dtype):
    x = boundaries(fmt, dtype)
    with np.errstate(invalid="ignore"):
        exact = x.astype(np.float64)  # which spares the simulator a table for each policy
    for rounding, overflow in product([name for name in ROUNDINGS if name != "stochastic"], OVERFLOWS):
        policy = {"rounding": rounding, "overflow": overflow}
        assert_same_bits(fastpath.encode(x, fmt, **policy), fpsim.encode(exact, fmt, **policy))


@pytest.mark.parametrize("random_dtype", [np.uint8, np.uint16, np.uint32])
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_stochastic_rounding(fmt, random_dtype):
    rng, span = np.random.default_rng(1), np.iinfo(random_dtype).max + 1
    for dtype, overflow in zip([np.float64, np.float32, np.float16], OVERFLOWS, strict=True):
        x = np.tile(boundaries(fmt, dtype), 4)
        random_bits = rng.choice([0, 1, span // 2 - 1, span // 2, span - 1, span // 3], x.size).astype(random_dtype)
        policy = {"rounding": "stochastic", "overflow": overflow, "random_bits": random_bits}
        assert_same_bits(fastpath.encode(x, fmt, **policy), fpsim.encode(x, fmt, **policy))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_every_16_bit_input(fmt, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    for overflow in ("saturate", "nonfinite"):
        assert_same_bits(fastpath.encode(x, fmt, overflow=overflow), fpsim.encode(x, fmt, overflow=overflow))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["e4m3fn", "e5m2fnuz", "e2m1"])
def test_every_float32(name):
    for start in range(0, 1 << 32, 1 << 24):
        x = (np.arange(1 << 24, dtype=np.uint32) + np.uint32(start)).view(np.float32)
        assert np.array_equal(fastpath.encode(x, name), fpsim.encode(x, name))


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_decode_every_code(fmt):
    codes = np.arange(1 << fmt.bits, dtype=np.uint8)
    assert_same_bits(fastpath.decode(codes, fmt), fpsim.decode(codes, fmt))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (127,), (129,), (2, 3, 67)])
def test_shapes(shape):
    x = gaussian(shape)
    codes = fastpath.encode(x, "e4m3fn")
    assert_same_bits(codes, fpsim.encode(x, "e4m3fn"))
    assert_same_bits(fastpath.decode(codes, "e4m3fn"), fpsim.decode(codes, "e4m3fn"))
    assert_same_bits(fastpath.amax(x), fpsim.amax(x))


def test_python_numbers_are_float64():
    just_over_a_tie = 2.5 + 2**-40
    assert fastpath.encode([2.5, just_over_a_tie], "e2m1").tolist() == [4, 5]
    assert fastpath.decode(5, "e2m1") == 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_amax_finds_the_largest_finite_value_anywhere(dtype):
    for place in (0, 127, 128, 299):
        x = gaussian(303, dtype)
        x[place], x[300:] = -77, [np.nan, np.inf, -np.inf]
        assert fastpath.amax(x) == 77
    assert_same_bits(fastpath.amax(x[300:]), np.zeros((), np.float32))
