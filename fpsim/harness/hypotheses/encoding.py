"""Naming the fault in a rounding to codes, from which inputs go wrong and how."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fpsim.codec import encode
from fpsim.golden.values import magnitudes, midpoints
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.exhibits import number
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.hypotheses import first_fit
from fpsim.harness.hypotheses.formats import narrowings, siblings
from fpsim.harness.hypotheses.patterns import MOST, constant_ratio, distance, is_power_of_two
from fpsim.records import Format

_DIRECTIONS = {
    "toward-zero": "toward zero",
    "up": "up",
    "down": "down",
    "nearest-even": "to nearest even",
    "odd": "to odd",
}
_NARROWED = "The input is {} before it is encoded, so values beside a boundary cross it."
FLOAT32_MIN_EXPONENT = -126


def beside_a_boundary(fmt: Format) -> float:
    """How near a boundary, relatively, a narrow step can carry a value across it."""
    return min(2.0**-6, 2.0 ** -(fmt.mantissa_bits + 2))


@dataclass
class Encodings:
    """Flat arrays under one rounding mode. `x` is float64."""

    fmt: Format
    x: np.ndarray
    got: np.ndarray
    expected: np.ndarray
    wrong: np.ndarray
    rounding: str = "nearest-even"

    def __getitem__(self, mask: np.ndarray) -> "Encodings":
        return replace(self, x=self.x[mask], got=self.got[mask], expected=self.expected[mask], wrong=self.wrong[mask])

    @cached_property
    def values(self) -> np.ndarray:
        return values_of(self.got, self.fmt)

    def are_those_of(self, x: np.ndarray, rounding: str | None = None) -> bool:
        return bool((encode(x, self.fmt, rounding=rounding or self.rounding) == self.got).all())


def encoding_causes(cast: Encodings) -> Iterator[tuple[Cause, np.ndarray]]:
    """Each cause with the elements that it explains."""
    fmt, x, wrong, values = cast.fmt, cast.x, cast.wrong, cast.values
    right, size = values_of(cast.expected, fmt), np.abs(x)
    least_normal = 2.0 ** max(fmt.min_exponent, FLOAT32_MIN_EXPONENT)  # E8M0's first binade is subnormal in float32
    ordinary = (size >= least_normal) & (size < 2.0**fmt.max_exponent) & (fmt.signed | (x > 0))
    special = np.isnan(x) | (x == 0) | ((right == 0) & ((values == 0) | np.isnan(values)))
    low, high = (size < least_normal) & ~special, (size >= 2.0**fmt.max_exponent) & ~special
    # A clamp at too low a value moves the start of the overflow region.
    ceiling = np.abs(values[np.isfinite(values)]).max(initial=0)
    if ceiling > 2.0**fmt.min_exponent and (size[wrong & ordinary] > ceiling).all():
        ordinary, high = ordinary & (size <= ceiling), high | (size > ceiling)

    if fmt.twos_complement:  # its steps are all alike, so nothing sets small values apart
        ordinary, low = ordinary | low | (high & (size <= fmt.max)), np.zeros_like(low)

    if (wrong & ordinary).any():
        cause = _other_format(cast[ordinary]) or _rounding_cause(cast[ordinary])
        apart = _out_of_reach(cause, cast, ordinary)
        yield cause, wrong & ~apart
        wrong = wrong & apart
    if (wrong & low).any():
        below = f"below {number(least_normal)}, {fmt if fmt.subnormals else 'float32'}'s least normal,"
        sentence = f"Some values {below} get the wrong code."
        if not values[low].any():
            sentence = f"Values {below} are flushed to zero."
        elif not values[low & (np.abs(right) < least_normal)].any():
            sentence = f"Results {below} are flushed to zero."
        yield Cause("subnormal", sentence), (explained := wrong & (size < least_normal))
        wrong = wrong & ~explained
    if (explained := wrong & high).any():
        first = np.flatnonzero(explained)[size[explained].argmin()]
        example = f"{number(x[first])} gives {number(values[first])}, not {number(right[first])}"
        above = values_of(encode(size[explained], fmt, rounding="up"), fmt)
        if ((size[explained] < above) & (values[explained] == np.copysign(above, x[explained]))).all():
            yield Cause("rounding", f"Values in the top binade go up too soon: {example}."), explained
        else:
            yield Cause("overflow", f"The top of the range is mishandled: {example}."), explained
    if (explained := wrong & special).any():
        yield _special_cause(cast, int(explained.argmax())), explained
    if (rest := wrong & ~high & ~special).any():
        yield unclassified(f"Values that {fmt} cannot hold get the wrong code"), rest


def _out_of_reach(cause: Cause, cast: Encodings, ordinary: np.ndarray) -> np.ndarray:
    """The inputs that a fault on ordinary values cannot explain."""
    if cause.fault in ("wrong-format", "unclassified"):
        return np.zeros_like(ordinary)
    apart = np.isnan(cast.x)
    # A narrow step or a wrong direction also changes what overflows; a tie rule does not.
    if not distance(cast.x[cast.wrong & ordinary], midpoints(cast.fmt)).any():
        apart |= np.abs(cast.x) >= 2 * cast.fmt.max
    for step in narrowings(_NARROWED):
        if step.cause == cause:
            apart |= step.predict(cast.x) == cast.x
    return apart


def _special_cause(cast: Encodings, place: int) -> Cause:
    x, value = cast.x[place], cast.values[place]
    what = "A zero is mishandled"
    if np.isnan(x):
        what = "NaN is lost"
    elif np.isnan(value):
        what = "NaN is created"
    example = f"{number(x)} gives 0x{cast.got[place]:02x} ({number(value)}), not 0x{cast.expected[place]:02x}"
    return Cause("special-value", f"{what}: {example}.")


def _other_format(cast: Encodings) -> Cause | None:
    fmt, x = cast.fmt, cast.x
    if cast.wrong.mean() < (0.25 if fmt.twos_complement else 0.5):  # an integer's sibling differs only below zero
        return None
    rounding = "nearest-even" if cast.rounding == "stochastic" else cast.rounding
    for other in siblings(fmt):
        inside = np.abs(x) <= other.max
        if inside.any() and np.mean(encode(x[inside], other, rounding=rounding) == cast.got[inside]) > MOST:
            return Cause("wrong-format", f"The codes are those of {other}, not {fmt}.")
    ratio = constant_ratio(cast.values / values_of(encode(x, fmt), fmt), 0)
    if ratio and ratio > 0 and fmt.mantissa_bits:
        sentence = f"Normal values come out {number(ratio)} times what they should, as under the wrong exponent bias."
        return Cause("wrong-format", sentence)
    return None


def _rounding_cause(cast: Encodings) -> Cause:
    if cast.rounding == "stochastic":
        sentence = "Stochastic rounding does not go up exactly when the fraction plus the random bits carries."
        cause = _wrong_neighbour(cast) and Cause("stochastic", sentence)
    else:
        cause = _wrong_ties(cast) or _wrong_direction(cast) or _narrow_step(cast) or _wrong_neighbour(cast)
    if cause is None:
        return unclassified("Ordinary values get codes that are not their neighbours")
    return Cause("e8m0-rule", cause.sentence) if cast.fmt.name == "e8m0" and cause.fault == "rounding" else cause


def _wrong_ties(cast: Encodings) -> Cause | None:
    failing = cast[cast.wrong]
    if not cast.rounding.startswith("nearest") or distance(failing.x, midpoints(cast.fmt)).any():
        return None
    outward = np.abs(failing.values) > np.abs(failing.x)
    rules = {"away from zero": outward, "toward zero": ~outward, "up": failing.values > failing.x}
    rule = next((words for words, holds in rules.items() if holds.all()), "astray")
    return Cause("rounding", f"Ties go {rule} under {cast.rounding}.", "ties")


def _wrong_direction(cast: Encodings) -> Cause | None:
    for rounding, words in _DIRECTIONS.items():
        if cast.are_those_of(cast.x, rounding):
            return Cause("rounding", f"Values are rounded {words}, where {cast.rounding} was asked for.")
    return None


def _narrow_step(cast: Encodings) -> Cause | None:
    if cause := first_fit(narrowings(_NARROWED), lambda narrow: cast.are_those_of(narrow(cast.x))):
        return cause
    boundaries = midpoints(cast.fmt) if cast.rounding.startswith("nearest") else magnitudes(cast.fmt)
    gaps = distance(cast.x[cast.wrong], boundaries)
    if not ((gaps > 0) & (gaps < beside_a_boundary(cast.fmt))).all():
        return None
    # For E8M0 the usual way to lose them is a float32 logarithm.
    return Cause(
        "e8m0-rule" if cast.fmt.name == "e8m0" else "double-rounding",
        "Only values just beside a rounding boundary go wrong, as when low bits are lost before rounding.",
    )


def _wrong_neighbour(cast: Encodings) -> Cause | None:
    size, got = np.abs(cast.x), np.abs(cast.values)
    below, above = (values_of(encode(size, cast.fmt, rounding=way), cast.fmt) for way in ("down", "up"))
    is_neighbour = ((got == below) | (got == above)) & (np.signbit(cast.values) == (cast.x < 0))
    if is_neighbour.all():
        return Cause("rounding", f"Some values go to the wrong one of their two neighbours under {cast.rounding}.")
    rounds_up = (above > size) & (np.abs(values_of(cast.expected, cast.fmt)) == above)
    if not (is_power_of_two(above) & rounds_up)[~is_neighbour].all():
        return None
    sentence = "Values that should round up to a power of two get a far code, as when the carry is lost"
    if (cast.wrong & is_neighbour).any():
        sentence += ", and some other values go to the wrong neighbour"
    return Cause("rounding", f"{sentence}.")
