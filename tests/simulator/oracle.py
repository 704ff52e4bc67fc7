"""A slow second opinion on casts: a search through a list of Fractions, with no floating-point arithmetic."""

import math
from bisect import bisect_right
from fractions import Fraction
from functools import cache


@cache
def ladder(fmt):
    """The magnitudes from code 0 up, and one step past the largest."""
    values = []
    for code in range(fmt.max_code + 2):
        field, mantissa = divmod(code, 2**fmt.mantissa_bits)
        fraction = Fraction(mantissa, 2**fmt.mantissa_bits)
        if field == 0 and fmt.subnormals:
            values.append(fraction * Fraction(2) ** (1 - fmt.bias))
        else:
            values.append((1 + fraction) * Fraction(2) ** (field - fmt.bias))
    return values


def cast(x, fmt, rounding, overflow, random=0, width=8):
    """The value that the Python float `x` becomes."""
    steps, sign = ladder(fmt), math.copysign(1, x)
    largest = float(steps[-2])
    beyond = {"ieee": math.inf, "none": largest}.get(fmt.specials, math.nan)
    if math.isnan(x):
        return largest if fmt.specials == "none" else math.nan
    if x < 0 and not fmt.signed:
        return 0.0 if fmt.specials == "none" else math.nan
    if math.isinf(x):
        return sign * (largest if overflow == "saturate" else beyond)
    size = min(max(abs(Fraction(x)), steps[0]), steps[-1])
    low = min(bisect_right(steps, size) - 1, len(steps) - 2)
    share = (size - steps[low]) / (steps[low + 1] - steps[low])
    up = {
        "nearest-even": share > 0.5 or (share == 0.5 and (low % 2 == 1 or fmt.name == "e8m0")),
        "nearest-away": share >= 0.5,
        "toward-zero": share == 1 and low < fmt.max_code,
        "up": share > 0 and x > 0,
        "down": share > 0 and x < 0,
        "stochastic": math.floor(share * 2**width) + random >= 2**width,
    }[rounding]
    if low + up > fmt.max_code:
        return sign * (beyond if overflow == "nonfinite" else largest)
    value = float(steps[low + up])
    return value if not fmt.signed or (value == 0 and fmt.specials == "fnuz") else sign * value
