"""Number formats of at most eight bits, and the names of the ways to round into them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from fpsim.records.names import choose, dtype_name, unknown_name

ROUNDINGS = ("nearest-even", "nearest-away", "toward-zero", "up", "down", "stochastic")
OVERFLOWS = ("saturate", "saturate-finite", "nonfinite")
SPECIALS = ("ieee", "fn", "fnuz", "none")


@dataclass(frozen=True)
class Format:
    """A binary floating-point format.

    `specials` says which codes are not numbers: under "ieee" the top exponent holds infinity and NaN, under "fn" the
    all-ones magnitude is NaN, under "fnuz" the code of negative zero is NaN, and under "none" all are numbers.
    Without `subnormals`, exponent field 0 is an ordinary binade and there is no zero.
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: str = "none"
    signed: bool = True
    subnormals: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "specials", choose("kind of specials", self.specials, SPECIALS))
        if self.exponent_bits < 1 or not 0 <= self.mantissa_bits <= 6 or self.bits > 8:
            raise ValueError(f"{self.name}: a format has at most 8 bits, 1 or more of exponent and 0 to 6 of mantissa")
        if self.specials == "ieee" and self.mantissa_bits == 0:
            raise ValueError(f"{self.name}: 'ieee' needs a mantissa bit to tell NaN from infinity")
        if self.specials == "fnuz" and not (self.signed and self.subnormals):
            raise ValueError(f"{self.name}: 'fnuz' puts NaN at negative zero, so it needs a sign and subnormals")
        if self.max_code >> self.mantissa_bits < 1:
            raise ValueError(f"{self.name}: no exponent is left for normal numbers")
        if self.min_exponent - self.mantissa_bits < -127 or self.max_exponent > 127:
            raise ValueError(f"{self.name}: bias {self.bias} puts values outside 2^-127 to 2^128")

    def __str__(self) -> str:
        return self.name

    @cached_property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @cached_property
    def sign_mask(self) -> int:
        """The sign bit; 0 in an unsigned format."""
        return 1 << (self.bits - 1) if self.signed else 0

    @cached_property
    def magnitude_mask(self) -> int:
        return (1 << (self.exponent_bits + self.mantissa_bits)) - 1

    @cached_property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1}.get(self.specials, 0)
        return self.magnitude_mask - reserved

    @cached_property
    def inf_code(self) -> int | None:
        return self.max_code + 1 if self.specials == "ieee" else None

    @cached_property
    def nan_code(self) -> int | None:
        """The NaN that encoding gives, before any sign is added: the quiet one where there are several."""
        if self.specials == "ieee":
            return self.max_code + 1 + (1 << (self.mantissa_bits - 1))
        return {"fn": self.magnitude_mask, "fnuz": self.sign_mask}.get(self.specials)

    @cached_property
    def min_exponent(self) -> int:
        """The exponent of the least normal value."""
        return self.subnormals - self.bias

    @cached_property
    def max_exponent(self) -> int:
        return (self.max_code >> self.mantissa_bits) - self.bias

    @cached_property
    def max(self) -> float:
        """The largest finite value."""
        steps = 1 << self.mantissa_bits
        return (1 + self.max_code % steps / steps) * 2.0**self.max_exponent


# A name, a record, or an ml_dtypes or torch dtype.
FormatLike: TypeAlias = Any

E2M1 = Format("e2m1", 2, 1, 1)
E2M3 = Format("e2m3", 2, 3, 1)
E3M2 = Format("e3m2", 3, 2, 3)
E4M3FN = Format("e4m3fn", 4, 3, 7, "fn")
E4M3FNUZ = Format("e4m3fnuz", 4, 3, 8, "fnuz")
E4M3B11FNUZ = Format("e4m3b11fnuz", 4, 3, 11, "fnuz")
E4M3IEEE = Format("e4m3ieee", 4, 3, 7, "ieee")
E3M4 = Format("e3m4", 3, 4, 3, "ieee")
E5M2 = Format("e5m2", 5, 2, 15, "ieee")
E5M2FNUZ = Format("e5m2fnuz", 5, 2, 16, "fnuz")
E8M0 = Format("e8m0", 8, 0, 127, "fn", signed=False, subnormals=False)

# ml_dtypes and torch use the same names.
LIBRARY_NAMES = {
    E2M1: "float4_e2m1fn",
    E2M3: "float6_e2m3fn",
    E3M2: "float6_e3m2fn",
    E4M3FN: "float8_e4m3fn",
    E4M3FNUZ: "float8_e4m3fnuz",
    E4M3B11FNUZ: "float8_e4m3b11fnuz",
    E4M3IEEE: "float8_e4m3",
    E3M4: "float8_e3m4",
    E5M2: "float8_e5m2",
    E5M2FNUZ: "float8_e5m2fnuz",
    E8M0: "float8_e8m0fnu",
}
FORMATS = {fmt.name: fmt for fmt in LIBRARY_NAMES}
_SPELLINGS = FORMATS | {name: fmt for fmt, name in LIBRARY_NAMES.items()} | {"float4_e2m1fn_x2": E2M1}


def get_format(format: FormatLike) -> Format:
    """The record for a format given by name, record or dtype."""
    if isinstance(format, Format):
        return format
    name = dtype_name(format)
    if name == "e4m3":
        raise ValueError(
            "format 'e4m3' is ambiguous; choose e4m3fn (OCP and NVIDIA, max 448), e4m3fnuz (AMD MI300, max 240), "
            "e4m3b11fnuz (max 30) or e4m3ieee (with infinities, max 240)"
        )
    if name not in _SPELLINGS:
        raise unknown_name("format", format, _SPELLINGS if name.startswith("float") else FORMATS)
    return _SPELLINGS[name]
