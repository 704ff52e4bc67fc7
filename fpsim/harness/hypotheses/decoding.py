"""Naming the fault in the values that codes are given."""

from collections.abc import Iterator

import numpy as np

from fpsim.codec import code_values
from fpsim.harness.core.bits import differing, values_of
from fpsim.harness.core.exhibits import listed, number
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.hypotheses import first_fit
from fpsim.harness.hypotheses.formats import other_formats
from fpsim.harness.hypotheses.patterns import LOW_BITS, MOST, constant_ratio, is_power_of_two
from fpsim.records import Format


def decoding_causes(
    fmt: Format, codes: np.ndarray, got: np.ndarray, wrong: np.ndarray
) -> Iterator[tuple[Cause, np.ndarray]]:
    """Each cause with the elements that it explains, for flat arrays of codes and their values."""
    right, exponent = values_of(codes, fmt), (codes & fmt.magnitude_mask) >> fmt.mantissa_bits
    top_exponent = fmt.max_code >> fmt.mantissa_bits

    def example(mask: np.ndarray) -> str:
        first = mask.argmax()
        return f"0x{codes[first]:02x} gives {number(got[first])}, not {number(right[first])}"

    if fmt.name == "e8m0":
        which = listed(map(str, np.unique(codes[wrong])))
        yield Cause("e8m0-decode", f"Bytes {which} decode wrongly as E8M0: {example(wrong)}."), wrong
        return
    special = ~np.isfinite(right) | (right == 0)
    low, high = (exponent == 0) & ~special, (exponent == top_exponent) & ~special
    ordinary = ~(special | low | high)
    if (wrong & ordinary).any():
        cause = _other_format(fmt, codes[ordinary], got[ordinary])
        yield cause or unclassified(f"Ordinary codes decode wrongly ({example(wrong & ordinary)})"), wrong
        return
    if (wrong & low).any():
        how = "wrongly"
        if not got[wrong & low].any():
            how = "as zero"
        elif (np.abs(got) > np.abs(right))[wrong & low].all():
            how = "with an implicit one"
        yield Cause("subnormal", f"Subnormal codes decode {how}: {example(wrong & low)}."), wrong & (exponent == 0)
        wrong = wrong & (exponent != 0)
    if (wrong & high).any():
        explained = wrong & (exponent >= top_exponent)
        yield Cause("overflow", f"The top binade decodes wrongly: {example(wrong & high)}."), explained
        wrong = wrong & ~explained
    if wrong.any():
        what = "A zero has the wrong value" if (right[wrong] == 0).all() else "NaN or infinity is lost"
        yield Cause("special-value", f"{what}: {example(wrong)}."), wrong


def _other_format(fmt: Format, codes: np.ndarray, got: np.ndarray) -> Cause | None:
    readings = other_formats(fmt, "Codes are read", lambda other, codes: code_values(other).take(codes))
    values = got.astype(np.float32)
    if cause := first_fit(readings, lambda read: differing(values, read(codes), zeros_intended=True).mean() < 1 - MOST):
        return cause
    if (ratio := constant_ratio(got / values_of(codes, fmt), LOW_BITS)) and is_power_of_two(ratio):
        sentence = f"Normal codes give {number(ratio)} times their value, as under the wrong exponent bias."
        return Cause("wrong-format", sentence)
    return None
