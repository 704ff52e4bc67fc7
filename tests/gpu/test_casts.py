from itertools import product

import numpy as np
import pytest

import fpsim
from fpsim import Format
from fpsim.records import OVERFLOWS, ROUNDINGS
from tests.gpu.support import DTYPES, assert_same_bits, gaussian, gpu, gpu_tiles, levels, nudged, on_device, torch

OWN_FORMATS = [
    Format("no-mantissa", 3, 0, 3),
    Format("one-binade", 1, 6, 0),
    Format("unsigned", 5, 3, 15, "ieee", signed=False),
    Format("unsigned-without-nan", 2, 2, 1, signed=False),
    Format("no-subnormals", 3, 2, 3, "fn", subnormals=False),
    Format("huge", 4, 3, -112, "fn"),
    Format("tiny", 4, 3, 125, "fnuz"),
    Format("widest", 8, 0, 128, signed=False),
    Format("e4m3fn", 4, 3, 64, "fn"),  # a taken name must not fetch the other format's kernel
]
FORMATS = pytest.mark.parametrize("fmt", [*fpsim.FORMATS.values(), *OWN_FORMATS], ids=str)


@np.errstate(all="ignore")
def boundaries(fmt, dtype):
    info = np.finfo(dtype)
    edges = np.concatenate([*levels(fmt), [info.smallest_normal, info.smallest_subnormal, info.max, np.inf, 2.0**-127]])
    x = np.concatenate([nudged(edges.astype(dtype), step) for step in (-1, 0, 1)])
    random = np.random.default_rng(0).integers(0, 256, 500 * x.itemsize, np.uint8).view(dtype)
    return np.concatenate([x, -x, random, np.array([np.nan, -np.nan], dtype)])


def check_encode(x, fmt, rounding, overflow, width=np.uint16):
    options = {"rounding": rounding, "overflow": overflow}
    if rounding == "stochastic":
        top, rng = np.iinfo(width).max, np.random.default_rng(1)
        edges = rng.choice(np.array([0, 1, top // 2, top // 2 + 1, top], width), x.shape)
        options["random_bits"] = np.where(rng.random(x.shape) < 0.5, edges, rng.integers(0, top, x.shape, width))
    assert_same_bits(gpu.encode(x, fmt, **options), fpsim.encode(x, fmt, **options), f"codes, {rounding}, {overflow},")


@FORMATS
def test_decode_gives_every_code_its_value(fmt):
    codes = np.arange(1 << fmt.bits, dtype=np.uint8)
    assert_same_bits(gpu.decode(codes, fmt), fpsim.decode(codes, fmt))


@pytest.mark.long
@FORMATS
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_encode_at_every_boundary_under_every_policy(fmt, dtype):
    for rounding, overflow in product(ROUNDINGS, OVERFLOWS):
        check_encode(boundaries(fmt, dtype), fmt, rounding, overflow)


@pytest.mark.parametrize("fmt", ["e2m1", "e4m3fn", "e5m2", "e5m2fnuz", "e8m0"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_encode_every_16_bit_value(fmt, dtype):
    for overflow in ("saturate", "nonfinite"):
        check_encode(np.arange(1 << 16, dtype=np.uint16).view(DTYPES[dtype]), fmt, "nearest-even", overflow)


@pytest.mark.parametrize("width", [np.uint8, np.uint16, np.uint32])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_stochastic_rounding_sees_values_far_below_the_least_code(width, dtype):
    x = np.repeat(1.5 * 2.0 ** np.arange(-80, 4), 40).astype(dtype)
    check_encode(x, "e2m1", "stochastic", "saturate", width)


def test_a_large_input_gets_the_same_codes_from_its_own_kernel():
    check_encode(np.resize(boundaries("e5m2fnuz", np.float32), 1 << 18), "e5m2fnuz", "up", "nonfinite")


def test_casts_keep_any_shape_and_follow_strides():
    x = gaussian((3, 50, 31))
    with gpu_tiles():
        for view in (x, x[::-1, ::2, 1:].T, x[0, 0, 0], x[:, :0], np.broadcast_to(x[0, 0], (2, 31)), [0.3, 2.5]):
            codes = fpsim.encode(view, "e3m2")
            assert_same_bits(gpu.encode(view, "e3m2"), codes)
            assert_same_bits(gpu.decode(codes.T, "e3m2"), fpsim.decode(codes.T, "e3m2"))


def test_tensors_stay_tensors_on_their_device():
    x = on_device(gaussian((5, 7), "bfloat16")).T
    codes = gpu.encode(x, torch.float8_e4m3fn)
    values = gpu.decode(codes.view(torch.float8_e4m3fn), "e4m3fn")
    assert codes.device == values.device == x.device
    assert_same_bits(values, fpsim.decode(fpsim.encode(x, "e4m3fn"), "e4m3fn"))
    assert gpu.encode(x.cpu(), "e2m1").device.type == "cpu"


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="input dtype"):
        gpu.encode(on_device(np.arange(3)), "e2m1")
    with pytest.raises(ValueError, match="out of range"):
        gpu.decode(np.array([16], np.uint8), "e2m1")
    with pytest.raises(ValueError, match="input's shape"):
        gpu.encode(gaussian((4,)), "e2m1", rounding="stochastic", random_bits=np.zeros(3, np.uint8))
