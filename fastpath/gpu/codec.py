"""What a kernel knows of a narrow format at compile time."""

from dataclasses import dataclass
from functools import lru_cache

from triton.backends.compiler import GPUTarget

from fpsim.records import Format
from fpsim.records.formats import E4M3FN, E5M2


@dataclass(frozen=True)
class Codec:
    """A `Format` spelled out. Triton keys its cache on a constant's `str`, which for a `Format` is only a name."""

    bits: int
    mantissa_bits: int
    bias: int
    specials: str
    subnormals: bool
    sign_mask: int
    magnitude_mask: int
    max_code: int
    nonfinite_code: int  # infinity, else NaN, else the largest value
    nan_code: int  # NaN, else the largest value
    min_exponent: int
    max_exponent: int
    max: float
    ordinary: bool  # signed, with subnormals and a mantissa, and far from the ends of float32's range
    native: bool  # the target has an exact convert instruction


@lru_cache(maxsize=256)
def codec_for(fmt: Format, target: GPUTarget | None) -> Codec:
    nan_code = fmt.max_code if fmt.nan_code is None else fmt.nan_code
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
        nonfinite_code=fmt.inf_code or nan_code,
        nan_code=nan_code,
        min_exponent=fmt.min_exponent,
        max_exponent=fmt.max_exponent,
        max=fmt.max,
        ordinary=bool(fmt.signed and fmt.subnormals and fmt.mantissa_bits and 0 <= fmt.bias <= 64),
        native=converts and fmt in (E4M3FN, E5M2),
    )
