"""Fixed-point accumulators."""

import re
from dataclasses import dataclass

from fpsim.records.names import choose

FIXED_ROUNDINGS = ("down", "toward-zero", "nearest-even")
FIXED_OVERFLOWS = ("wrap", "saturate")
# An exact sum of products of any two formats, under any scales, fits in this many bits.
MAX_FIXED_BITS = 1088


@dataclass(frozen=True)
class FixedPoint:
    """A two's complement integer of `bits` bits, which counts steps of 2^-fraction_bits."""

    bits: int
    fraction_bits: int
    rounding: str = "down"
    overflow: str = "wrap"

    def __post_init__(self) -> None:
        vars(self).update(
            rounding=choose("fixed-point rounding", self.rounding, FIXED_ROUNDINGS),
            overflow=choose("fixed-point overflow", self.overflow, FIXED_OVERFLOWS),
        )
        for field, least in (("bits", 2), ("fraction_bits", 0)):
            if not (isinstance(value := getattr(self, field), int) and least <= value <= MAX_FIXED_BITS):
                raise ValueError(f"fixed point: {field} must be from {least} to {MAX_FIXED_BITS}, got {value!r}")

    def __str__(self) -> str:
        return f"fixed{self.bits}.{self.fraction_bits}-{self.rounding}-{self.overflow}"

    @property
    def largest(self) -> int:
        return (1 << (self.bits - 1)) - 1

    def fitted(self, steps: int) -> int:
        """An integer of any size, as the accumulator holds it."""
        least = -self.largest - 1
        if self.overflow == "saturate":
            return min(max(steps, least), self.largest)
        return (steps - least) % (1 << self.bits) + least


def get_fixed_point(accumulator: FixedPoint | str) -> FixedPoint:
    if isinstance(accumulator, FixedPoint):
        return accumulator
    policies = (f"(?:-({'|'.join(names)}))?" for names in (FIXED_ROUNDINGS, FIXED_OVERFLOWS))
    if not (found := re.fullmatch(r"fixed(\d{1,9})\.(\d{1,9})" + "".join(policies), str(accumulator).strip().lower())):
        raise ValueError(
            f"cannot read the accumulator {accumulator!r}: its form is fixedBITS.FRACTION_BITS"
            f"[-{'|'.join(FIXED_ROUNDINGS)}][-{'|'.join(FIXED_OVERFLOWS)}], as in fixed32.18-saturate"
        )
    return FixedPoint(int(found[1]), int(found[2]), found[3] or "down", found[4] or "wrap")
