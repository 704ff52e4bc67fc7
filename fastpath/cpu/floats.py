"""Conversions on lanes, between float32 and everything narrower."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba.types import float32, int16, int32, uint8, uint16, uint32

from fastpath.cpu.lanes import Lanes, maximum, minimum, where
from fpsim.records import Format

SIGN, MAGNITUDE, INFINITY, QUIET_NAN = -1 << 31, 0x7FFFFFFF, 0x7F800000, 0x7FC00000
# What `arrays` turns the 16-bit floats into.
BFLOAT16, FLOAT16 = uint16, int16


class Minifloat(NamedTuple):
    """A signed format with subnormals, as numbers that a kernel can take, so that one kernel serves every format."""

    mantissa_bits: Any
    least_field: Any  # the float32 exponent field of the least normal value
    sign_position: Any
    ceiling: Any  # the float32 bits of the magnitude that larger ones are clamped to
    unsigned_zero: Any  # a code that stands for negative zero and is stored as 0; 0 if there is none


HALF = Minifloat(10, 127 - 14, 15, (127 + 16) << 23, 0)


def float32_bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


@lru_cache(maxsize=64)
def minifloat(fmt: Format) -> Minifloat:
    unsigned_zero = fmt.sign_mask if fmt.specials == "fnuz" else 0
    return Minifloat(fmt.mantissa_bits, 127 + fmt.min_exponent, fmt.bits - 1, float32_bits(fmt.max), unsigned_zero)


def round_magnitude(magnitude: Lanes, fmt: Minifloat) -> Lanes:
    """The nearest code to each float32 bit pattern, ties to even, in the low 16 bits.

    Adding a float whose last place is the format's spacing does the rounding, and counts the steps in its low bits.
    Those bits start from the codes that lie below the binade.
    """
    magnitude = minimum(magnitude, fmt.ceiling)
    field = maximum(magnitude >> 23, fmt.least_field)
    offset = ((23 - fmt.mantissa_bits) << 23) - (fmt.least_field << fmt.mantissa_bits)
    anchor = field * ((1 << 23) + (1 << fmt.mantissa_bits)) + offset
    return (magnitude.view(float32) + anchor.view(float32)).view(int32)


def _round_signed(x: Lanes, fmt: Minifloat) -> Lanes:
    bits = x.view(int32)
    return round_magnitude(bits & MAGNITUDE, fmt) | ((bits >> 31) & (1 << fmt.sign_position))


def nearest_codes(x: Lanes, fmt: Minifloat) -> Lanes:
    """The saturating nearest-even cast of float32 lanes that hold no NaN."""
    codes = _round_signed(x, fmt).to(uint8)
    return where(codes == fmt.unsigned_zero, 0, codes)


def finite_values(codes: Lanes, fmt: Minifloat) -> Lanes:
    """The float32 value of each code, as if all were numbers. No step has a subnormal, which some CPUs are slow on."""
    codes = codes.to(int32)
    fields = (codes & ((1 << fmt.sign_position) - 1)) << (23 - fmt.mantissa_bits)
    as_normal = (fields + ((fmt.least_field - 1) << 23)).view(float32)
    least_normal = (fields * 0 + (fmt.least_field << 23)).view(float32)
    # The second is the value of a subnormal code, and is the smaller only for those.
    magnitude = minimum(as_normal, as_normal + as_normal - least_normal)
    return (magnitude.view(int32) | ((codes << (31 - fmt.sign_position)) & SIGN)).view(float32)


def widen(x: Lanes) -> Lanes:
    """16-bit floats as float32; wider ones as they are."""
    if x.dtype == BFLOAT16:
        return (x.to(uint32) << 16).view(float32)
    if x.dtype == FLOAT16:
        bits = x.to(int32)
        return where((bits & 0x7C00) == 0x7C00, ((bits << 13) | INFINITY).view(float32), finite_values(x, HALF))
    return x


def narrow(x: Lanes, dtype: Any) -> Lanes:
    """float32 rounded to nearest in `dtype`. For bfloat16, a NaN's low 16 bits must be clear."""
    bits = x.view(uint32)
    if dtype == BFLOAT16:
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(BFLOAT16)
    if dtype == FLOAT16:
        nan_payload = where((bits & MAGNITUDE) > INFINITY, (bits >> 13) & 0x3FF, 0)
        return (_round_signed(x, HALF) | nan_payload).to(FLOAT16)
    return x


def magnitude_bits(x: Lanes) -> Lanes:
    """Integers of the same width that order as the magnitudes do, with NaN on top."""
    return x.view(int32) & MAGNITUDE if x.dtype == float32 else x.view(int16) & 0x7FFF


def fold_maximum(lanes: Lanes, width: int) -> Lanes:
    """The largest of each `width` neighbours."""
    while width > 1:
        low = [lane for lane in range(lanes.count) if lane % width < width // 2]
        width //= 2
        lanes = maximum(lanes[low], lanes[[lane + width for lane in low]])
    return lanes
