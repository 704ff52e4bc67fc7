"""IEEE 754's operations on codes: the exact result, rounded once, with its exception flags."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fpsim.codec import CHUNK, code_values, rounded_codes, unbounded_codes, with_signs
from fpsim.matmul.rounding import sum_to_odd
from fpsim.records.arguments import CAST_DTYPES, as_codes, to_numpy
from fpsim.records.formats import WIDE_FORMATS, Format, FormatLike, WideFormat, get_any_format
from fpsim.records.names import choose
from fpsim.records.policies import OPERAND_COUNTS, Flags, Policy


class Computed(NamedTuple):
    """`result` holds uint8 codes, or floats of a wide format. `flags` holds the bits of `fpsim.Flags`."""

    result: np.ndarray
    flags: np.ndarray


def compute(
    operation: str,
    *operands: Any,
    format: FormatLike | Sequence[FormatLike],
    out_format: FormatLike = None,
    rounding: str = "nearest-even",
    overflow: str = "nonfinite",
    flush: str | None = None,
    daz: bool = False,
    tininess: str = "after",
) -> Computed:
    """add, sub, mul, fma (a * b + c), div, sqrt or convert, on operands that broadcast.

    `format` is one for all operands or one for each. A narrow format's operands are codes; those of float16, bfloat16
    and float32 are floats. The result is in `out_format`, by default the last operand's.
    """
    operation = choose("operation", operation, OPERAND_COUNTS)
    count = OPERAND_COUNTS[operation]
    formats = [get_any_format(fmt) for fmt in (format if isinstance(format, list | tuple) else [format] * count)]
    if len(operands) != count or len(formats) != count:
        raise ValueError(f"{operation} takes {count} operands and formats, got {len(operands)} and {len(formats)}")
    out = formats[-1] if out_format is None else get_any_format(out_format)
    check_widths(operation, formats, out)
    policy = Policy(rounding, overflow, flush, daz, tininess)
    arrays = np.broadcast_arrays(*(_as_operand(operand, fmt) for operand, fmt in zip(operands, formats, strict=True)))
    computed = Computed(np.empty(arrays[0].shape, dtype_of(out)), np.empty(arrays[0].shape, np.uint8))
    for start in range(0, arrays[0].size, CHUNK):
        part = slice(start, start + CHUNK)
        exact = exact_result(operation, [array.flat[part] for array in arrays], formats, policy)
        for whole, piece in zip(computed, finished(exact, out, policy), strict=True):
            whole.reshape(-1)[part] = piece
    return computed


def check_widths(operation: str, formats: Sequence[Format], out: Format) -> None:
    """float64 stands in for the exact result, so it must be over twice as precise as anything that is computed with."""
    if WIDE_FORMATS["float64"] in (out, *(formats if operation != "convert" else ())):
        raise ValueError("float64 can only be the operand of convert; the widest format otherwise is float32")


def dtype_of(fmt: Format) -> np.dtype:
    return CAST_DTYPES[fmt.name] if isinstance(fmt, WideFormat) else np.dtype(np.uint8)


def _as_operand(operand: Any, fmt: Format) -> np.ndarray:
    if not isinstance(fmt, WideFormat):
        return as_codes(operand, fmt, "operands")
    if (array := to_numpy(operand)).dtype != dtype_of(fmt):
        raise TypeError(f"operands in {fmt} must be arrays of that dtype, got {array.dtype}")
    return array


@np.errstate(invalid="ignore")
def values_in(operand: np.ndarray, fmt: Format) -> np.ndarray:
    return (operand if isinstance(fmt, WideFormat) else code_values(fmt).take(operand)).astype(np.float64)


def is_subnormal(values: np.ndarray, fmt: Format) -> np.ndarray:
    """An integer format has none."""
    return (values != 0) & (np.abs(values) < 2.0**fmt.min_exponent) & (not fmt.twos_complement)


def is_signalling(operand: np.ndarray, fmt: Format) -> np.ndarray:
    """Only the IEEE kind of format has two kinds of NaN."""
    if fmt.specials != "ieee":
        return np.zeros(operand.shape, bool)
    magnitude = operand.view(f"u{operand.itemsize}") & fmt.magnitude_mask
    return (magnitude > fmt.inf_code) & (magnitude < fmt.nan_code)


@dataclass(frozen=True)
class Exact:
    """`values` are float64 that round, in any mode and to any of our formats, as the true results do."""

    values: np.ndarray
    invalid: np.ndarray
    by_zero: np.ndarray


def _sum(x: np.ndarray, y: np.ndarray, rounding: str) -> np.ndarray:
    """Terms that cancel give +0, but -0 when rounding down."""
    return -sum_to_odd(-x, -y) if rounding == "down" else sum_to_odd(x, y)


# Products are exact. A quotient or root of 24-bit numbers that is not exact lies far from every 25-bit number.
_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": _sum,
    "sub": lambda a, b, rounding: _sum(a, -b, rounding),
    "mul": lambda a, b, rounding: a * b,
    "fma": lambda a, b, c, rounding: _sum(a * b, c, rounding),
    "div": lambda a, b, rounding: a / b,
    "sqrt": lambda a, rounding: np.sqrt(a),
    "convert": lambda a, rounding: a,
}


@np.errstate(all="ignore")
def exact_result(operation: str, operands: Sequence[np.ndarray], formats: Sequence[Format], policy: Policy) -> Exact:
    given = [values_in(operand, fmt) for operand, fmt in zip(operands, formats, strict=True)]
    if policy.daz:
        given = [np.where(is_subnormal(x, fmt), 0 * x, x) for x, fmt in zip(given, formats, strict=True)]
    values = _OPERATIONS[operation](*given, policy.rounding)
    invalid = (np.isnan(values) & ~np.isnan(given).any(axis=0)) | np.any([*map(is_signalling, operands, formats)], 0)
    if operation == "fma":  # infinity times zero is invalid even beside a quiet NaN, as in SoftFloat and RISC-V
        invalid |= np.isnan(given[0] * given[1]) & ~np.isnan(given[:2]).any(axis=0)
    if operation != "convert":  # the sign of a NaN that arithmetic makes depends on the processor
        values = np.where(np.isnan(values), np.nan, values)
    return Exact(values, invalid, np.isinf(values) & np.isfinite(given).all(axis=0))


def is_tiny(x: np.ndarray, fmt: Format, rounding: str, tininess: str) -> np.ndarray:
    """Under the least normal: as it is, or after rounding to the format's precision with no least exponent."""
    tiny = is_subnormal(x, fmt)
    if tininess == "before" or not fmt.subnormals:
        return tiny
    return tiny & (unbounded_codes(x, fmt, rounding, least=fmt.min_exponent - 1)[0] < 1 << fmt.mantissa_bits)


@np.errstate(all="ignore")
def finished(exact: Exact, fmt: Format, policy: Policy) -> Computed:
    x, rounding = exact.values, policy.rounding
    result = rounded_codes(x, fmt, rounding, policy.overflow).astype(f"u{dtype_of(fmt).itemsize}").view(dtype_of(fmt))
    held = np.isfinite(x) & (fmt.signed | (x >= 0))
    if policy.flush == "ftz":
        flushed = is_subnormal(values_in(result, fmt), fmt)
    elif policy.flush:
        flushed = held & fmt.subnormals & is_tiny(x, fmt, rounding, policy.flush.removeprefix("ftz-"))
    else:
        flushed = np.zeros(x.shape, bool)
    result.view(f"u{result.itemsize}")[flushed] = with_signs(np.zeros(flushed.sum(), int), x[flushed] < 0, fmt)

    got = values_in(result, fmt)
    inexact = held & (got != x)
    # As when IEEE 754 converts to an integer: an operand that the format has no code for is invalid.
    lost = ~held & ~exact.by_zero & (got != x) & ~(np.isnan(x) & np.isnan(got))
    raised = {
        Flags.INEXACT: inexact,
        Flags.UNDERFLOW: inexact & (flushed | is_tiny(x, fmt, rounding, policy.tininess)),
        Flags.OVERFLOW: held & (unbounded_codes(x, fmt, rounding)[0] > fmt.max_code),
        Flags.DIVIDE_BY_ZERO: exact.by_zero,
        Flags.INVALID: exact.invalid | lost,
    }
    return Computed(result, np.sum([flag.value * mask for flag, mask in raised.items()], axis=0).astype(np.uint8))
