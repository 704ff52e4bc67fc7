"""Naming the fault in a cast, from which inputs go wrong and how."""

from collections.abc import Iterator

import numpy as np

from fpsim.codec import code_values, encode
from fpsim.golden.values import magnitudes, midpoints
from fpsim.harness.compare import differing, number, values_of
from fpsim.harness.diagnosis.causes import Cause, constant_ratio, unclassified
from fpsim.records import FORMATS, Format
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.formats import E4M3FN

_DIRECTIONS = {"toward-zero": "toward zero", "up": "up", "down": "down", "nearest-even": "to nearest even"}


def siblings(fmt: Format) -> list[Format]:
    return [other for other in FORMATS.values() if other.bits == fmt.bits and other != fmt]


def narrowed(x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """`x` after each intermediate step that kernels are known to take."""
    for name, dtype in WIDE_DTYPES.items():
        yield f"rounded to {name}", values_of(x.astype(dtype))
    yield "rounded to e4m3fn", values_of(encode(x, E4M3FN, overflow="nonfinite"), E4M3FN)
    for name, dropped in (("float32", 29), ("float16", 42), ("bfloat16", 45)):
        yield f"truncated to {name}", (x.view(np.uint64) >> dropped << dropped).view(np.float64)


def distance(x: np.ndarray, points: np.ndarray) -> np.ndarray:
    """From each magnitude to the nearest of the sorted `points`, relatively."""
    at = np.searchsorted(points, np.abs(x)).clip(1, points.size - 1)
    return np.minimum(*(np.abs(np.abs(x) / points[side] - 1) for side in (at - 1, at)))


@np.errstate(all="ignore")
def encoding_causes(
    fmt: Format, x: np.ndarray, got: np.ndarray, expected: np.ndarray, wrong: np.ndarray, rounding: str
) -> list[tuple[Cause, np.ndarray]]:
    """Each cause with the elements it explains, for flat arrays under one rounding mode. `x` is float64."""
    value, due, size = values_of(got, fmt), values_of(expected, fmt), np.abs(x)
    least_normal = 2.0 ** max(fmt.min_exponent, -126)  # E8M0's first binade is subnormal in float32
    ordinary = (size >= least_normal) & (size < 2.0**fmt.max_exponent) & (fmt.signed | (x > 0))
    special = np.isnan(x) | (x == 0) | ((due == 0) & ((value == 0) | np.isnan(value)))
    low = (size < least_normal) & ~special
    high = (size >= 2.0**fmt.max_exponent) & ~special
    # A clamp at too low a value moves the start of the overflow region.
    ceiling = np.abs(value[np.isfinite(value)]).max(initial=0)
    if ceiling > 2.0**fmt.min_exponent and (size[wrong & ordinary] > ceiling).all():
        ordinary, high = ordinary & (size <= ceiling), high | (size > ceiling)
    causes = []
    if (wrong & ordinary).any():
        if other := _other_format(fmt, x[ordinary], got[ordinary], wrong[ordinary], rounding):
            return [(other, wrong)]
        cause = _rounding_cause(fmt, x[ordinary], got[ordinary], wrong[ordinary], rounding)
        if cause.fault == "unclassified":
            return [(cause, wrong)]
        # A narrow step or a wrong direction also changes what overflows; a tie rule does not.
        ties_only = not distance(x[wrong & ordinary], midpoints(fmt)).any()
        apart = np.isnan(x) | ((size >= 2 * fmt.max) & ties_only)
        if cause.fault == "double-rounding" and rounding != "stochastic":
            for _, inputs in narrowed(x):
                if (encode(inputs[ordinary], fmt, rounding=rounding) == got[ordinary]).all():
                    apart |= inputs == x  # a step cannot explain an input that it leaves alone
                    break
        causes.append((cause, wrong & ~apart))
        wrong = wrong & apart
    if (wrong & low).any():
        flushed = not value[wrong & low].any()
        how = "are flushed to zero" if flushed else "get the wrong code, and only they do"
        mine, whose = wrong & (size < least_normal), fmt if fmt.subnormals else "float32"
        causes.append(
            (Cause("subnormal", f"Values below {number(least_normal)}, {whose}'s least normal, {how}."), mine)
        )
        wrong = wrong & ~mine
    if (mine := wrong & high).any():
        first = np.flatnonzero(mine)[size[mine].argmin()]
        example = f"{number(x[first])} gives {number(value[first])}, not {number(due[first])}"
        causes.append((Cause("overflow", f"Overflow is mishandled: {example}; smaller values are right."), mine))
    if (mine := wrong & special).any():
        first = mine.argmax()
        what = (
            "NaN is lost"
            if np.isnan(x[first])
            else "NaN is created"
            if np.isnan(value[first])
            else "A zero is mishandled"
        )
        example = f"{number(x[first])} gives 0x{got[first]:02x} ({number(value[first])}), not 0x{expected[first]:02x}"
        causes.append((Cause("special-value", f"{what}: {example}."), mine))
    return causes


def _other_format(fmt: Format, x: np.ndarray, got: np.ndarray, wrong: np.ndarray, rounding: str) -> Cause | None:
    if wrong.mean() < 0.5:
        return None
    for other in siblings(fmt):
        inside = np.abs(x) <= other.max
        mode = "nearest-even" if rounding == "stochastic" else rounding
        if inside.any() and np.mean(encode(x[inside], other, rounding=mode) == got[inside]) > 0.9:
            return Cause("wrong-format", f"The codes are those of {other}, not {fmt}.")
    ratio = constant_ratio(values_of(got, fmt) / values_of(encode(x, fmt), fmt), 2.0**-20)
    if ratio and ratio > 0 and fmt.mantissa_bits:
        return Cause(
            "wrong-format", f"Every value comes out {number(ratio)} times what it should: the exponent bias is wrong."
        )
    return None


def _rounding_cause(fmt: Format, x: np.ndarray, got: np.ndarray, wrong: np.ndarray, rounding: str) -> Cause:
    cause = _misrounding(fmt, x, got, wrong, rounding)
    if rounding == "stochastic" and cause.fault != "unclassified":
        return Cause(
            "stochastic", "Stochastic rounding does not go up exactly when the fraction plus the random bits carries."
        )
    return Cause("e8m0-rule", cause.sentence) if fmt.name == "e8m0" and cause.fault == "rounding" else cause


def _misrounding(fmt: Format, x: np.ndarray, got: np.ndarray, wrong: np.ndarray, rounding: str) -> Cause:
    value, size = values_of(got, fmt), np.abs(x)

    def fits(inputs: np.ndarray, mode: str) -> bool:
        return bool((encode(inputs, fmt, rounding=mode) == got).all())

    from_tie = distance(x, midpoints(fmt))
    if rounding.startswith("nearest") and (from_tie[wrong] == 0).all():
        outward = np.abs(value[wrong]) > size[wrong]
        upward = (value[wrong] > x[wrong]).all()
        rule = (
            "away from zero" if outward.all() else "toward zero" if not outward.any() else "up" if upward else "astray"
        )
        return Cause("rounding", f"Ties go {rule} under {rounding}; every other value is right.")
    if rounding != "stochastic":
        for mode, words in _DIRECTIONS.items():
            if fits(x, mode):
                return Cause("rounding", f"Values are rounded {words}, where {rounding} was asked for.")
        for step, inputs in narrowed(x):
            if fits(inputs, rounding):
                return Cause(
                    "double-rounding",
                    f"The input is {step} before it is encoded, so values beside a boundary cross it.",
                )
        gap = from_tie if rounding.startswith("nearest") else distance(x, magnitudes(fmt))
        if (gap[wrong] > 0).all() and (gap[wrong] < min(2.0**-6, 2.0 ** -(fmt.mantissa_bits + 2))).all():
            # For E8M0 the usual way to lose them is a float32 logarithm.
            return Cause(
                "e8m0-rule" if fmt.name == "e8m0" else "double-rounding",
                "Values on a boundary are right and values just beside one are not: low bits are lost before rounding.",
            )
    below, above = (values_of(encode(size, fmt, rounding=mode), fmt) for mode in ("down", "up"))
    neighbour = ((np.abs(value) == below) | (np.abs(value) == above)) & (np.signbit(value) == (x < 0))
    if neighbour.all():
        return Cause("rounding", f"Some values go to the wrong one of their two neighbours under {rounding}.")
    carries = (np.frexp(above)[0] == 0.5) & (above > size)
    if carries[~neighbour].all():
        others = ", and some other values go to the wrong neighbour" * bool((wrong & neighbour).any())
        return Cause("rounding", f"Rounding up to a power of two loses the carry into the exponent{others}.")
    return unclassified("Ordinary values get codes that are not their neighbours")


@np.errstate(all="ignore")
def decoding_causes(
    fmt: Format, codes: np.ndarray, got: np.ndarray, wrong: np.ndarray
) -> list[tuple[Cause, np.ndarray]]:
    """Each cause with the elements it explains, for flat arrays of codes and the values they were given."""
    due, field = values_of(codes, fmt), (codes & fmt.magnitude_mask) >> fmt.mantissa_bits

    def example(mask: np.ndarray) -> str:
        first = mask.argmax()
        return f"0x{codes[first]:02x} gives {number(got[first])}, not {number(due[first])}"

    if fmt.name == "e8m0":
        bad = np.unique(codes[wrong])
        which = (
            f"Bytes {', '.join(map(str, bad))}" if bad.size <= 4 else f"{bad.size} bytes, from {bad[0]} to {bad[-1]},"
        )
        return [(Cause("e8m0-decode", f"{which} decode wrongly as E8M0: {example(wrong)}."), wrong)]
    special = ~np.isfinite(due) | (due == 0)
    low, high = (field == 0) & ~special, (field == fmt.max_code >> fmt.mantissa_bits) & ~special
    ordinary = ~(special | low | high)
    if (wrong & ordinary).any():
        for other in siblings(fmt):
            table = code_values(other).take(codes[ordinary])
            if differing(got[ordinary].astype(np.float32), table, zeros_intended=True).mean() < 0.1:
                return [
                    (
                        Cause("wrong-format", f"Codes are read as {other}, not {fmt}: {example(wrong & ordinary)}."),
                        wrong,
                    )
                ]
        if (ratio := constant_ratio((got / due)[ordinary], 2.0**-7)) and np.frexp(ratio)[0] == 0.5:
            return [
                (
                    Cause(
                        "wrong-format",
                        f"Every value is {number(ratio)} times what it should be: the exponent bias is wrong.",
                    ),
                    wrong,
                )
            ]
        return [(unclassified(f"Ordinary codes decode wrongly ({example(wrong & ordinary)})"), wrong)]
    causes = []
    if (wrong & low).any():
        how = "with an implicit one" if (np.abs(got) > np.abs(due))[wrong & low].all() else "wrongly"
        how = how if got[wrong & low].any() else "as zero"
        causes.append(
            (Cause("subnormal", f"Subnormal codes decode {how}: {example(wrong & low)}."), wrong & (field == 0))
        )
        wrong = wrong & (field != 0)
    if (wrong & high).any():
        mine = wrong & (field >= fmt.max_code >> fmt.mantissa_bits)
        causes.append((Cause("overflow", f"The top binade is not read as numbers: {example(wrong & high)}."), mine))
        wrong = wrong & ~mine
    if wrong.any():
        what = "A zero has the wrong value" if (due[wrong] == 0).all() else "NaN or infinity is lost"
        causes.append((Cause("special-value", f"{what}: {example(wrong)}."), wrong))
    return causes
