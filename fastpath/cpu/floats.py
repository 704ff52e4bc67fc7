"""Conversions on lanes, between float32 and everything narrower."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core.registry import cpu_target
from numba.types import float32, int16, int32, uint8, uint16

from fastpath.cpu.lanes import (
    BUILDER,
    Lanes,
    concatenate,
    exact_multiply_add,
    full,
    fused_multiply_add,
    llvm_type,
    maximum,
    minimum,
    where,
)
from fpsim.records import Format

SIGN, MAGNITUDE, INFINITY, QUIET_NAN = -1 << 31, 0x7FFFFFFF, 0x7F800000, 0x7FC00000
# Divisors under which no quotient that matters overflows, and no remainder underflows.
MODERATE = 2.0**-60, 2.0**60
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


def round_magnitudes(x: Lanes, fmt: Minifloat) -> Lanes:
    """The nearest code to each float32 that has no sign, ties to even, saturating."""
    return part(_counted_steps(x, fmt), 0, int16) - (fmt.least_field << fmt.mantissa_bits)


def _counted_steps(x: Lanes, fmt: Minifloat) -> Lanes:
    """Adding a float whose last place is the format's spacing does the rounding, and counts the steps in its low bits.

    Those bits start from the number of codes in the binades below, down to float32's least.
    """
    bits = minimum(x.view(int32), fmt.ceiling)
    anchor = maximum(bits >> 23, fmt.least_field) * ((1 << 23) + (1 << fmt.mantissa_bits))
    spacing = full((127 + 23 - fmt.mantissa_bits) << 23, int32).view(float32)
    return exact_multiply_add(anchor.view(float32), spacing, bits.view(float32)).view(int32)


def part(x: Lanes, index: int, dtype: Any) -> Lanes:
    """One byte or half of each lane, counted from the least significant; -1 is the one with the sign."""
    parts = x.dtype.bitwidth // dtype.bitwidth
    return x.view(dtype)[index % parts :: parts]


def sign_bytes(x: Lanes) -> Lanes:
    return part(x, -1, uint8)


class Dealing(NamedTuple):
    """The order in which elements of `dtype` are worked on as float32.

    For bfloat16 it is the even ones and then the odd, so that widening and narrowing move nothing between lanes.
    """

    dtype: Any

    def values(self, x: Lanes) -> Lanes:
        if self.dtype != BFLOAT16:
            return widen(x)
        pairs = x.view(int32)
        return concatenate([pairs << 16, pairs & -0x10000]).view(float32)

    def magnitudes(self, x: Lanes) -> Lanes:
        return self.values(magnitude_bits(x).view(x.dtype))

    def dealt(self, lanes: Lanes) -> Lanes:
        return concatenate([lanes[0::2], lanes[1::2]]) if self.dtype == BFLOAT16 else lanes

    def low_bytes(self, dealt: Lanes) -> Lanes:
        """Of int32 lanes, back in the elements' own order."""
        if self.dtype != BFLOAT16:
            return part(dealt, 0, uint8)
        even, odd = dealt[: dealt.count // 2], dealt[dealt.count // 2 :]
        return part(((even & 0xFFFF) | (odd << 16)).view(int16), 0, uint8)

    def nearest_codes(self, sizes: Lanes, signs: Lanes, fmt: Minifloat) -> Lanes:
        """The saturating nearest-even cast of dealt magnitudes, under the top bits of `signs`."""
        lowered = (signs.view(uint16) >> (7 - fmt.sign_position)).view(uint8)  # x86 cannot shift single bytes
        unsigned = self.low_bytes(_counted_steps(sizes, fmt)) - (fmt.least_field << fmt.mantissa_bits)
        codes = unsigned | (lowered & (1 << fmt.sign_position))
        return where(codes == fmt.unsigned_zero, 0, codes)


def finite_values(codes: Lanes, fmt: Minifloat) -> Lanes:
    """The float32 value of each code, as if all were numbers. No step has a subnormal, which some CPUs are slow on."""
    codes = codes.to(int32)
    fields = (codes & ((1 << fmt.sign_position) - 1)) << (23 - fmt.mantissa_bits)
    as_normal = (fields + ((fmt.least_field - 1) << 23)).view(float32)
    least_normal = full(fmt.least_field << 23, int32).view(float32)
    # The second is the value of a subnormal code, and is the smaller only for those.
    magnitude = minimum(as_normal, as_normal + as_normal - least_normal)
    return (magnitude.view(int32) | ((codes << (31 - fmt.sign_position)) & SIGN)).view(float32)


def widen(x: Lanes) -> Lanes:
    """16-bit floats as float32; wider ones as they are."""
    if x.dtype == BFLOAT16 and not has_wide_vectors():
        return (x.to(int32) << 16).view(float32)
    if x.dtype == BFLOAT16:
        pairs = [index for lane in range(x.count) for index in (lane, x.count + lane)]
        return concatenate([full(0, BFLOAT16, x.count), x])[pairs].view(float32)
    if x.dtype != FLOAT16:
        return x
    if _converts_float16():
        builder = BUILDER.get()
        halves = builder.bitcast(x.value, ir.VectorType(ir.HalfType(), x.count))
        return Lanes(builder.fpext(halves, llvm_type(float32, x.count)), float32)
    bits = x.to(int32)
    return where((bits & 0x7C00) == 0x7C00, ((bits << 13) | INFINITY).view(float32), finite_values(x, HALF))


def narrow(x: Lanes, dtype: Any) -> Lanes:
    """float32 rounded to nearest in `dtype`. A NaN must be quiet, and for bfloat16 its low 16 bits clear."""
    if dtype == BFLOAT16:
        kept, cut = part(x, 1, uint16), part(x, 0, uint16)
        return where((cut | (kept & 1)) > 0x8000, kept + 1, kept)
    if dtype != FLOAT16:
        return x
    if _converts_float16():
        builder = BUILDER.get()
        halves = builder.fptrunc(x.value, ir.VectorType(ir.HalfType(), x.count))
        return Lanes(builder.bitcast(halves, llvm_type(FLOAT16, x.count)), FLOAT16)
    bits = magnitude_bits(x)
    nan_payload = where(bits > INFINITY, (bits >> 13) & 0x3FF, 0)
    return round_magnitudes(bits, HALF) | nan_payload.to(FLOAT16) | (part(x, 1, FLOAT16) & 0x8000)


def _converts_float16() -> bool:
    """Whether the target has instructions for it. LLVM would otherwise call a library that Numba does not load."""
    return _target_has("f16c")


def has_wide_vectors() -> bool:
    """Whether the target has 32 registers of 16 float32 lanes."""
    return "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def _target_has(x86_feature: str) -> bool:
    """64-bit ARM always has the like."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return f"+{x86_feature}" in features.split(",") or triple.startswith(("aarch64", "arm64"))


def quotients_for_fp8(x: Lanes, divisor: Lanes) -> Lanes:
    """Values with the FP8 codes of x / divisor, for one divisor in `MODERATE`, at a fraction of a division's cost.

    A product with the reciprocal, corrected once, is the rounded quotient beside every tie; tests/gpu/test_division.py
    tries them all.
    """
    if not _target_has("fma"):
        return x / divisor
    reciprocal = 1 / divisor
    rough = x * reciprocal
    return fused_multiply_add(fused_multiply_add(rough, divisor * -1.0, x), reciprocal, rough)


def magnitude_bits(x: Lanes) -> Lanes:
    """Integers of the same width that order as the magnitudes do, with NaN on top."""
    return x.view(int32) & MAGNITUDE if x.dtype == float32 else x.view(int16) & 0x7FFF


def magnitudes(x: Lanes) -> Lanes:
    return widen(magnitude_bits(x).view(x.dtype))
