import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim.golden.cases.casts import DETERMINISTIC, directed_inputs
from fpsim.records import OVERFLOWS
from fpsim.records.arguments import CAST_DTYPES
from fpsim.records.formats import LIBRARY_NAMES
from fpsim.testing import assert_same_bits
from tests.simulator import oracle

OWN_FORMATS = [
    fpsim.Format("e3m0", 3, 0, 3),
    fpsim.Format("ue5m3", 5, 3, 15, "fn", signed=False),
    fpsim.Format("e1m6", 1, 6, 0),
    fpsim.Format("e2m2fnuz", 2, 2, 2, "fnuz"),
]
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered in cast")


def directed(fmt, dtype):
    return np.concatenate(list(directed_inputs(fmt, CAST_DTYPES[dtype]).values()))


def widely_spread():
    """Every bfloat16 with three low halves, and every float16."""
    high = np.arange(1 << 16, dtype=np.uint32) << 16
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    return np.append(np.concatenate([high, high + 1, high + 0xFFFF]).view(np.float32), halves)


@pytest.mark.parametrize("fmt", [*fpsim.FORMATS.values(), *OWN_FORMATS], ids=str)
def test_equals_the_fraction_oracle(fmt):
    for turn, dtype in enumerate(CAST_DTYPES):
        x = directed(fmt, dtype)[turn % 2 :: 1 if dtype == "float32" else 5]
        for rounding in DETERMINISTIC:
            for overflow in OVERFLOWS:
                chosen = x if overflow == "nonfinite" else np.append(x[:3], x[~(np.abs(x.astype(float)) < fmt.max / 2)])
                due = np.array([oracle.cast(v, fmt, rounding, overflow) for v in chosen.astype(float)], np.float32)
                got = fpsim.encode(chosen, fmt, rounding=rounding, overflow=overflow)
                assert_same_bits(fpsim.decode(got, fmt), due)


@pytest.mark.parametrize("fmt", [*fpsim.FORMATS.values(), *OWN_FORMATS], ids=str)
@pytest.mark.parametrize("width", [8, 16, 32])
def test_stochastic_equals_the_fraction_oracle(fmt, width):
    x = directed(fmt, "float32")[::3]
    bits = np.random.default_rng(width).integers(0, 2**width, x.shape, f"uint{width}")
    due = [oracle.cast(v, fmt, "stochastic", "nonfinite", int(r), width) for v, r in zip(x.tolist(), bits, strict=True)]
    got = fpsim.encode(x, fmt, rounding="stochastic", overflow="nonfinite", random_bits=bits)
    assert_same_bits(fpsim.decode(got, fmt), np.array(due, np.float32))


@pytest.mark.parametrize("fmt", fpsim.FORMATS.values(), ids=str)
def test_equals_ml_dtypes(fmt):
    dtype, codes = getattr(ml_dtypes, LIBRARY_NAMES[fmt]), np.arange(1 << fmt.bits, dtype=np.uint8)
    assert_same_bits(fpsim.decode(codes, dtype), codes.view(dtype).astype(np.float32))
    for x in (widely_spread(), directed(fmt, "float64")):
        # ml_dtypes has no answer of its own for NaN into a format without one, or for an E8M0 zero.
        x = x[~((np.isnan(x) & (fmt.nan_code is None)) | ((x == 0) & (not fmt.signed)))]
        assert np.array_equal(fpsim.encode(x, fmt, overflow="nonfinite"), x.astype(dtype).view(np.uint8))


GFLOAT = {"e2m1": "ocp_e2m1", "e2m3": "ocp_e2m3", "e3m2": "ocp_e3m2", "e4m3fn": "ocp_e4m3", "e5m2": "ocp_e5m2"}
MODES = dict(
    zip(DETERMINISTIC, ("TiesToEven", "TiesToAway", "TowardZero", "TowardPositive", "TowardNegative"), strict=True)
)


@pytest.mark.parametrize("name", GFLOAT)
@pytest.mark.parametrize("rounding", MODES)
def test_equals_gfloat(name, rounding):
    info, fmt = getattr(gfloat.formats, f"format_info_{GFLOAT[name]}"), fpsim.get_format(name)
    x = directed(fmt, "float32").astype(np.float64)
    x = x[np.isfinite(x)]
    for overflow in ("saturate", "nonfinite")[: 1 + (fmt.nan_code is not None)]:
        due = gfloat.round_ndarray(info, x, gfloat.RoundMode[MODES[rounding]], sat=overflow == "saturate")
        got = fpsim.encode(x, fmt, rounding=rounding, overflow=overflow)
        assert_same_bits(fpsim.decode(got, fmt), due.astype(np.float32))


def test_shapes_and_strides_are_kept():
    x = np.random.default_rng(0).standard_normal((70, 900), np.float32)
    assert_same_bits(fpsim.encode(x.T[::-2], "e4m3fn"), fpsim.encode(x, "e4m3fn").T[::-2], "e4m3fn")
    assert fpsim.encode(0.3, "e4m3fn").shape == ()
    assert fpsim.decode(fpsim.encode(np.zeros((0, 3), np.float32), "e2m1"), "e2m1").shape == (0, 3)


@pytest.mark.parametrize(
    "name", ["E4M3FN", " float8_e4m3fn", "torch.float8_e4m3fn", ml_dtypes.float8_e4m3fn, np.dtype("float8_e4m3fn")]
)
def test_a_format_goes_by_many_names(name):
    assert str(fpsim.get_format(name)) == "e4m3fn"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fpsim.encode(1.0, "e4m3"), "ambiguous; choose e4m3fn .* e4m3fnuz"),
        (lambda: fpsim.encode(1.0, "e4m3fm"), "did you mean e4m3fn"),
        (lambda: fpsim.encode(1.0, "e2m1", rounding="nearest"), "did you mean nearest-even"),
        (lambda: fpsim.encode(1.0, "e2m1", overflow="clamp"), "choose from saturate"),
        (lambda: fpsim.encode(np.arange(3), "e2m1"), "got int64"),
        (lambda: fpsim.encode(1.0, "e2m1", rounding="stochastic"), "needs random_bits"),
        (lambda: fpsim.encode([1.0], "e2m1", rounding="stochastic", random_bits=np.zeros(2, "u1")), "input's shape"),
        (lambda: fpsim.encode([1.0], "e2m1", rounding="stochastic", random_bits=np.zeros(1, "i4")), "got int32"),
        (lambda: fpsim.decode(np.array([16], np.uint8), "e2m1"), "codes 0 to 15, got 16"),
        (lambda: fpsim.decode([-1], "e5m2"), "got -1"),
        (lambda: fpsim.decode(np.ones(2), "e5m2"), "got dtype float64"),
        (lambda: fpsim.Format("wide", 5, 4, 15), "at most 8 bits"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
