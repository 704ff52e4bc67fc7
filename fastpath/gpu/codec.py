"""What a kernel knows of a narrow format."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import triton.language as tl
from triton.backends.compiler import GPUTarget

from fastpath.gpu.constant import Constant
from fastpath.gpu.runtime import INTERPRETED
from fpsim.records import Format
from fpsim.records.formats import E4M3FN, E5M2


@dataclass(frozen=True)
class Codec(Constant):
    """A `Format` as a compile-time constant. Triton keys its cache on `str`, which for a `Format` is only a name."""

    bits: int
    mantissa_bits: int
    bias: int
    specials: str
    subnormals: bool
    sign_mask: int
    magnitude_mask: int
    max_code: int
    nan_code: int  # NaN, else the largest value
    min_exponent: int
    max_exponent: int
    max: float
    ordinary: bool  # signed, with subnormals and a mantissa, and far from the ends of float32's range
    native: bool  # the target has an exact convert instruction


class Cast(NamedTuple):
    """A format and an overflow policy as numbers, so that one compiled kernel can serve them all."""

    mantissa_bits: int
    bias: int
    subnormals: int
    max_code: int
    overflow_code: int
    infinity_code: int
    nan_code: int
    sign: int  # the sign bit of a negative number,
    zero_sign: int  # of a negative zero
    nan_sign: int  # and of a negative NaN
    negative_code: int  # an unsigned format's code for negative numbers


def _nan_code(fmt: Format) -> int:
    return fmt.max_code if fmt.nan_code is None else fmt.nan_code


@lru_cache(maxsize=256)
def cast_for(fmt: Format, overflow: str, *, constant: bool) -> Cast:
    """A kernel argument. If `constant`, it costs a compilation of its own and saves instructions."""
    nonfinite = fmt.inf_code or _nan_code(fmt)
    cast = Cast(
        mantissa_bits=fmt.mantissa_bits,
        bias=fmt.bias,
        subnormals=int(fmt.subnormals),
        max_code=fmt.max_code,
        overflow_code=nonfinite if overflow == "nonfinite" else fmt.max_code,
        infinity_code=fmt.max_code if overflow == "saturate" else nonfinite,
        nan_code=_nan_code(fmt),
        sign=fmt.sign_mask,
        zero_sign=0 if fmt.specials == "fnuz" else fmt.sign_mask,
        nan_sign=0 if fmt.nan_code is None else fmt.sign_mask,
        negative_code=0 if fmt.signed else fmt.nan_code or 0,
    )
    # Triton would compile anew for each pattern of ones and multiples of 16 among integers in a tuple.
    wrap: Any = tl.constexpr if constant and not INTERPRETED else float
    return Cast(*map(wrap, cast))


@lru_cache(maxsize=256)
def codec_for(fmt: Format, target: GPUTarget | None) -> Codec:
    # On sm_89, Triton 3.6 converts by way of a truncated float16.
    converts = target is not None and target.backend == "cuda" and target.arch >= 90
    return Codec(
        bits=fmt.bits,
        mantissa_bits=fmt.mantissa_bits,
        bias=fmt.bias,
        specials=fmt.specials,
        subnormals=bool(fmt.subnormals),
        sign_mask=fmt.sign_mask,
        magnitude_mask=fmt.magnitude_mask,
        max_code=fmt.max_code,
        nan_code=_nan_code(fmt),
        min_exponent=fmt.min_exponent,
        max_exponent=fmt.max_exponent,
        max=fmt.max,
        ordinary=bool(fmt.signed and fmt.subnormals and fmt.mantissa_bits and 0 <= fmt.bias <= 64),
        native=converts and fmt in (E4M3FN, E5M2),
    )
