"""Casts between wide floats and the codes of a narrow format."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from fpsim.records import Format, FormatLike, get_format
from fpsim.records.arguments import as_codes, as_input, check_policy, to_numpy
from fpsim.records.formats import ROUND_TO_ODD

# Temporaries of this many elements stay in cache, and bound the working memory.
CHUNK = 1 << 15


def decode(codes: Any, format: FormatLike) -> np.ndarray:
    """The float32 value of each code."""
    fmt = get_format(format)
    return _map_chunks(code_values(fmt).take, np.float32, as_codes(codes, fmt))


def encode(
    x: Any, format: FormatLike, *, rounding: str = "nearest-even", overflow: str = "saturate", random_bits: Any = None
) -> np.ndarray:
    """The uint8 code of each value, rounded once."""
    fmt, x = get_format(format), as_input(x, cast=True)
    rounding, overflow = check_policy(rounding, overflow, random_bits, x.shape)
    if random_bits is not None:
        return _map_chunks(
            lambda v, r: rounded_codes(v, fmt, rounding, overflow, r), np.uint8, x, to_numpy(random_bits)
        )
    if x.dtype == np.float64:
        return _map_chunks(lambda v: rounded_codes(v, fmt, rounding, overflow), np.uint8, x)
    return _map_chunks(lambda v: encode_float32(v.astype(np.float32, copy=False), fmt, rounding, overflow), np.uint8, x)


@lru_cache(maxsize=64)
def code_values(fmt: Format) -> np.ndarray:
    """The value of every code, in code order."""
    codes = np.arange(1 << fmt.bits)
    magnitude = np.minimum(codes, len(codes) - codes) if fmt.twos_complement else codes & fmt.magnitude_mask
    field, fraction = np.divmod(magnitude, 1 << fmt.mantissa_bits)
    normal = (field > 0) | (not fmt.subnormals)
    exponent = np.where(normal, field - fmt.bias, fmt.min_exponent)
    values = np.ldexp(normal + fraction / (1 << fmt.mantissa_bits), exponent)
    if fmt.nan_code is not None:
        values[(magnitude > fmt.max_code) | (codes == fmt.nan_code)] = np.nan
    values[magnitude == fmt.inf_code] = np.inf
    table = np.copysign(values, np.where(codes & fmt.sign_mask, -1, 1)).astype(np.float32)
    table.flags.writeable = False
    return table


@np.errstate(all="ignore")
def unbounded_codes(
    x: np.ndarray, fmt: Format, rounding: str, random_bits: Any = None, *, least: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The rounded magnitudes' codes, as if the format went on upward for ever, and where they may overflow.

    `least` is the exponent of the lowest binade with full precision. Every float64 operation here is exact.
    """
    negative = np.signbit(x)
    magnitude = np.where(np.isfinite(x), np.abs(x), 0)
    if not fmt.subnormals:
        magnitude = np.maximum(magnitude, 2.0**fmt.min_exponent)

    # Count steps of the binade's spacing.
    exponent = np.frexp(np.maximum(magnitude, 2.0 ** (fmt.min_exponent if least is None else least)))[1] - 1
    fraction, steps = np.modf(np.ldexp(magnitude, fmt.mantissa_bits - exponent))
    below = ((exponent.astype(np.int64) + fmt.bias - 1) << fmt.mantissa_bits) + steps.astype(np.int64)
    inexact = (fraction > 0) | ((steps == 0) & (magnitude > 0))  # ldexp can underflow

    outward = np.full(x.shape, True)
    if rounding == "nearest-even":
        # E8M0's significand is always 1, which is odd, so its ties go up.
        odd = (below if fmt.subnormals else steps) % 2 == 1
        return below + ((fraction > 0.5) | ((fraction == 0.5) & odd)), outward
    if rounding == "nearest-away":
        return below + (fraction >= 0.5), outward
    if rounding == "stochastic":
        span = 2.0 ** (8 * random_bits.itemsize)
        return below + (np.floor(span * fraction) + random_bits >= span), outward
    # As in IEEE 754, rounding toward zero never overflows to infinity. Nor does rounding to odd.
    outward = negative if rounding == "down" else ~negative if rounding == "up" else ~outward
    return below | inexact if rounding == ROUND_TO_ODD else below + (inexact & outward), outward


@np.errstate(all="ignore")
def rounded_codes(x: np.ndarray, fmt: Format, rounding: str, overflow: str, random_bits: Any = None) -> np.ndarray:
    """The definition of a cast, in int64."""
    x = x.astype(np.float64)
    code, outward = unbounded_codes(x, fmt, rounding, random_bits)
    nonfinite = next(special for special in (fmt.inf_code, fmt.nan_code, fmt.max_code) if special is not None)
    code = np.where(code > fmt.max_code, np.where(outward & (overflow == "nonfinite"), nonfinite, fmt.max_code), code)
    code[np.isinf(x)] = fmt.max_code if overflow == "saturate" else nonfinite

    negative, nan = np.signbit(x), np.isnan(x)
    if not fmt.signed:
        code[x < 0] = 0 if fmt.nan_code is None else fmt.nan_code
    if fmt.nan_code is None:
        negative &= ~nan
    code[nan] = fmt.max_code if fmt.nan_code is None else fmt.nan_code
    return with_signs(code, negative, fmt)


def with_signs(magnitudes: np.ndarray, negative: np.ndarray, fmt: Format) -> np.ndarray:
    """The int64 codes of these magnitudes' codes."""
    if fmt.twos_complement:
        return np.where(negative, -magnitudes, magnitudes) % (1 << fmt.bits)
    if fmt.subnormals and not fmt.has_negative_zero:
        negative = negative & (magnitudes != 0)
    return magnitudes | negative * fmt.sign_mask


def encode_float32(
    x: np.ndarray, fmt: Format, rounding: str = "nearest-even", overflow: str = "saturate"
) -> np.ndarray:
    """`encode` for a small float32 array and a deterministic rounding, with no checks.

    With up to six mantissa bits, the low 15 bits of a float32 matter only in whether any is set.
    Folding them into the next bit leaves 2^17 cases, which `rounded_codes` tabulates.
    """
    if fmt.mantissa_bits > 6:
        return rounded_codes(x, fmt, rounding, overflow).astype(np.uint8)
    bits = x.view(np.uint32)
    case = bits & 0x7FFF
    case += 0x7FFF
    case |= bits
    case >>= 15
    return _cast_table(fmt, rounding, overflow).take(case)


@lru_cache(maxsize=256)
def _cast_table(fmt: Format, rounding: str, overflow: str) -> np.ndarray:
    cases = (np.arange(1 << 17, dtype=np.uint32) << 15).view(np.float32)
    return np.concatenate([rounded_codes(part, fmt, rounding, overflow) for part in np.split(cases, 32)]).astype(
        np.uint8
    )


def chunks(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Matching 1-D pieces of equally shaped arrays, in row-major order, whatever their strides."""
    walk = np.nditer(arrays, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=CHUNK)
    for pieces in walk:
        yield pieces if isinstance(pieces, tuple) else (pieces,)


def _map_chunks(function: Callable[..., np.ndarray], dtype: type, *arrays: np.ndarray) -> np.ndarray:
    out: np.ndarray = np.empty(arrays[0].size, dtype)
    start = 0
    for pieces in chunks(*arrays):
        out[start : start + pieces[0].size] = function(*pieces)
        start += pieces[0].size
    return out.reshape(arrays[0].shape)
