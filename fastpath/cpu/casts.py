"""encode and decode."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numba.types import boolean, float64, int64, uint8, uint16, uint32

from fastpath.cpu import floats, pool
from fastpath.cpu.arrays import allocate, as_floats, source, target
from fastpath.cpu.floats import Minifloat, minifloat, widen
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes, full, maximum, minimum, switch, where
from fastpath.cpu.memory import Memory
from fastpath.cpu.tracing import traced
from fastpath.dispatch import compilable
from fastpath.limits import kernel_format, kernel_policy
from fpsim.records import Format, FormatLike
from fpsim.records.arguments import as_codes, is_torch, to_numpy, to_torch

STEP, SLOW_STEP = 128, 16  # elements cast together, by the shortcut and by the rule
AHEAD = 2048  # elements
# Codes are rounded in fixed point, with room below the point for 32 random bits and a sticky one.
POINT = 33
HALF_STEP, ALMOST_A_STEP = 1 << (POINT - 1), (1 << POINT) - 1
INFINITY_64 = 0x7FF << 52
_NO_RANDOM_BITS = source(np.empty(0, np.uint8))


class Side(NamedTuple):
    """What becomes of the values of one sign."""

    increment: Any  # added below the point, before truncation
    ceiling: Any  # the code of a finite value that is too large


class Rule(NamedTuple):
    """Any format, rounding and overflow policy."""

    mantissa_bits: Any
    bias: Any
    least_field: Any  # the float64 exponent field of the least normal value
    floor: Any  # float64 bits that smaller magnitudes are raised to
    parity: Any  # 1 if an odd code adds to the increment, which sends ties to even
    positive: Side
    negative: Side
    infinity_code: Any
    nan_code: Any
    sign_mask: Any
    zero_sign_mask: Any
    nan_sign_mask: Any
    negative_code: Any  # in an unsigned format
    shortcut_limit: Any  # `nearest_codes` gives the same up to these bits of the input; or -1


@compilable
def encode(
    x: Any, format: FormatLike, *, rounding: str = "nearest-even", overflow: str = "saturate", random_bits: Any = None
) -> Any:
    """The uint8 code of each value, rounded once."""
    fmt, values = kernel_format(format), as_floats(x, cast=True)
    rule = _rule(fmt, values.dtype, *kernel_policy(rounding, overflow, random_bits, values.shape))
    random = _NO_RANDOM_BITS if random_bits is None else source(to_numpy(random_bits))
    codes = allocate(values.shape, np.uint8)
    arrays = source(values), target(codes), random.view(np.uint8), 0 if random_bits is None else random.itemsize
    pool.run(_encode, values.size, 1, *arrays, rule, minifloat(fmt))
    return to_torch(codes) if is_torch(x) else codes


@compilable
def decode(codes: Any, format: FormatLike) -> Any:
    """The float32 value of each code."""
    fmt = kernel_format(format)
    checked = as_codes(codes, fmt)
    values = allocate(checked.shape, np.float32)
    pool.run(_look_up, values.size, 1, source(checked), value_table(fmt), target(values))
    return to_torch(values) if is_torch(codes) else values


@lru_cache(maxsize=64)
def value_table(fmt: Format) -> np.ndarray:
    """The float32 value of every code."""

    def value(code: int) -> float:
        magnitude = code & fmt.magnitude_mask
        if magnitude > fmt.max_code or code == fmt.nan_code:
            return math.inf if magnitude == fmt.inf_code else math.nan
        binades = max((magnitude >> fmt.mantissa_bits) - fmt.subnormals, 0)
        steps = magnitude - ((binades - (not fmt.subnormals)) << fmt.mantissa_bits)
        return math.ldexp(steps, fmt.min_exponent + binades - fmt.mantissa_bits)

    signed = [math.copysign(value(code), -1 if code & fmt.sign_mask else 1) for code in range(1 << fmt.bits)]
    return source(np.array(signed, np.float32))


@lru_cache(maxsize=256)
def _rule(fmt: Format, dtype: np.dtype, rounding: str, overflow: str) -> Rule:
    if rounding == "nearest-even" and not (fmt.mantissa_bits or fmt.subnormals):
        rounding = "nearest-away"  # the only significand is 1, which is odd
    nonfinite = fmt.max_code + (fmt.specials != "none")

    def side(outward: str) -> Side:
        increments = {"nearest-even": HALF_STEP - 1, "nearest-away": HALF_STEP, "stochastic": 0, outward: ALMOST_A_STEP}
        overflows = overflow == "nonfinite" and rounding in increments
        return Side(increments.get(rounding, 0), nonfinite if overflows else fmt.max_code)

    return Rule(
        mantissa_bits=fmt.mantissa_bits,
        bias=fmt.bias,
        least_field=1023 + fmt.min_exponent,
        floor=0 if fmt.subnormals else (1023 + fmt.min_exponent) << 52,
        parity=int(rounding == "nearest-even"),
        positive=side("up"),
        negative=side("down"),
        infinity_code=fmt.max_code if overflow == "saturate" else nonfinite,
        nan_code=fmt.max_code if fmt.nan_code is None else fmt.nan_code,
        sign_mask=fmt.sign_mask,
        zero_sign_mask=0 if fmt.specials == "fnuz" else fmt.sign_mask,
        nan_sign_mask=0 if fmt.nan_code is None else fmt.sign_mask,
        negative_code=fmt.nan_code or 0,
        shortcut_limit=_shortcut_limit(fmt, dtype, overflow) if rounding == "nearest-even" else -1,
    )


def _shortcut_limit(fmt: Format, dtype: np.dtype, overflow: str) -> int:
    # The shortcut adds a float32 up to 2^23 times the largest value, and needs a code's last bit to be a mantissa bit.
    if dtype == np.float64 or not (fmt.signed and fmt.subnormals and fmt.mantissa_bits and 0 <= fmt.max_exponent < 100):
        return -1
    limit = min(fmt.max if overflow == "nonfinite" else math.inf, float(ml_dtypes.finfo(dtype).max))
    return int(np.array(limit, dtype).view(f"i{dtype.itemsize}"))


def _fixed_point_codes(magnitude: Lanes, rule: Rule) -> Lanes:
    """Where float64 magnitudes lie among the codes, with the lowest bit set if anything was cut off."""
    magnitude = maximum(magnitude, rule.floor)
    field = magnitude >> 52
    significand = magnitude - (maximum(field - 1, 0) << 52)
    binade = maximum(field, rule.least_field)
    cut = minimum(binade - field + (52 - POINT - rule.mantissa_bits), 63)
    steps = significand >> cut
    codes_below = (binade + (rule.bias - 1024)) << (rule.mantissa_bits + POINT)
    return codes_below + (steps | ((steps << cut) != significand))


def _codes(x: Lanes, random: Lanes, rule: Rule) -> Lanes:
    bits = x.view(int64)
    negative, magnitude = bits < 0, bits & ~(1 << 63)
    exact = _fixed_point_codes(magnitude, rule)
    increment = where(negative, rule.negative.increment, rule.positive.increment) + ((exact >> POINT) & rule.parity)
    ceiling = where(negative, rule.negative.ceiling, rule.positive.ceiling)
    codes = minimum((exact + increment + random) >> POINT, ceiling)
    codes = where(magnitude == INFINITY_64, rule.infinity_code, codes)
    codes |= (bits >> 63) & where(codes == 0, rule.zero_sign_mask, rule.sign_mask)
    codes = where(rule.sign_mask == 0, where(x < 0, rule.negative_code, codes), codes)
    return where(magnitude > INFINITY_64, ((bits >> 63) & rule.nan_sign_mask) | rule.nan_code, codes).to(uint8)


@traced
def _encode_by_rule(x: Memory, codes: Memory, random: Memory, width: Lanes, rule: Rule, at: Lanes, stop: Lanes) -> None:
    def below_point(dtype: Any) -> Any:
        return lambda: [random.view(dtype).load(at, SLOW_STEP, stop).to(int64) << (POINT - dtype.bitwidth)]

    by_width = [lambda: [full(0, int64, SLOW_STEP)], below_point(uint8), below_point(uint16), below_point(uint32)]
    (increment,) = switch(minimum(width, 3), by_width)
    codes.store(at, _codes(widen(x.load(at, SLOW_STEP, stop)).to(float64), increment, rule), stop)


@traced
def _encode_by_shortcut(x: Memory, codes: Memory, fmt: Minifloat, limit: Lanes, at: Lanes) -> Lanes:
    """Whether the codes that it stores can stand."""
    if x.dtype == float64:
        return full(False, boolean)
    x.prefetch(at + AHEAD, STEP)
    values, order = x.load(at, STEP), floats.Dealing(x.dtype)
    codes.store(at, order.nearest_codes(order.magnitudes(values), floats.sign_bytes(values), fmt))
    return ~(floats.magnitude_bits(values) > limit).any()


@kernel
def _encode(x: Any, codes: Any, random: Any, width: int, rule: Rule, fmt: Minifloat, start: int, stop: int) -> None:
    limit = rule.shortcut_limit
    while start < stop:
        while limit >= 0 and start + STEP <= stop and _encode_by_shortcut(x, codes, fmt, limit, start):
            start += STEP
        for at in range(start, min(start + STEP, stop), SLOW_STEP):
            _encode_by_rule(x, codes, random, width, rule, at, stop)
        start += STEP


@kernel
def _look_up(codes: Any, table: Any, values: Any, start: int, stop: int) -> None:
    for at in range(np.uint64(start), np.uint64(stop)):  # unsigned, so that Numba does not test for negative indices
        values[at] = table[codes[at]]
