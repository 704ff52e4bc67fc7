"""How a hardware unit turns an exact result into a code and exception flags."""

from dataclasses import dataclass
from enum import IntFlag

from fpsim.records.formats import OVERFLOWS, ROUND_TO_ODD, ROUNDINGS
from fpsim.records.names import choose

ARITHMETIC_ROUNDINGS = (*(rounding for rounding in ROUNDINGS if rounding != "stochastic"), ROUND_TO_ODD)
# What is flushed to zero: a subnormal code, or any result that is tiny before, or after, rounding.
FLUSHES = ("ftz", "ftz-before", "ftz-after")
TININESS = ("after", "before")
OPERAND_COUNTS = {"add": 2, "sub": 2, "mul": 2, "fma": 3, "div": 2, "sqrt": 1, "convert": 1}


class Flags(IntFlag):
    """IEEE 754's exceptions, at the bits where Berkeley TestFloat and RISC-V put them."""

    INEXACT = 1
    UNDERFLOW = 2
    OVERFLOW = 4
    DIVIDE_BY_ZERO = 8
    INVALID = 16

    @property
    def words(self) -> str:
        return str(self.name).lower().replace("_", "-")


@dataclass(frozen=True)
class Policy:
    """`daz` reads subnormal operands as zero. `tininess` says when the underflow flag looks at a result."""

    rounding: str = "nearest-even"
    overflow: str = "nonfinite"
    flush: str | None = None
    daz: bool = False
    tininess: str = "after"

    def __post_init__(self) -> None:
        vars(self).update(
            rounding=choose("rounding", self.rounding, ARITHMETIC_ROUNDINGS),
            overflow=choose("overflow policy", self.overflow, OVERFLOWS),
            flush=None if self.flush is None else choose("flush policy", self.flush, FLUSHES),
            tininess=choose("tininess", self.tininess, TININESS),
        )
