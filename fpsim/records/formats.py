"""Number formats of at most eight bits, and the names of the ways to round into them."""

import re
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, TypeAlias

from fpsim.records.definitions import Definition, definition_in_file, listed_definitions, names_a_file
from fpsim.records.names import choose, dtype_name, unknown_name

# Those that every backend is asked for. Only the simulator and hex rows round to odd.
ROUNDINGS = ("nearest-even", "nearest-away", "toward-zero", "up", "down", "stochastic")
ROUND_TO_ODD = "odd"
OVERFLOWS = ("saturate", "saturate-finite", "nonfinite")
SPECIALS = ("ieee", "fn", "fnuz", "extended", "none")


@dataclass(frozen=True)
class Format:
    """A binary floating-point format.

    `specials` says which codes are not numbers: under "ieee" the top exponent holds infinity and NaN, under "fn" the
    all-ones magnitude is NaN, under "fnuz" the code of negative zero is NaN, and under "none" all are numbers.
    "extended" is IEEE P3109's: "fnuz" if signed and "fn" if not, with the last magnitude that is left as infinity.
    Without `subnormals`, exponent field 0 is an ordinary binade and there is no zero. With `twos_complement`, a
    negative code is its magnitude's, negated as an integer; the lone code under -max is read, but never written.
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: str = "none"
    signed: bool = True
    subnormals: bool = True
    twos_complement: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "specials", choose("kind of specials", self.specials, SPECIALS))
        if cause := self._wrong_field() or self._contradiction():
            raise ValueError(f"{self.name}: {cause}")

    def _wrong_field(self) -> str | None:
        for field, low, high in (("exponent_bits", 1, 8), ("mantissa_bits", 0, 7), ("bias", -1000, 1000)):
            value = getattr(self, field)
            if isinstance(value, bool) or not (isinstance(value, Integral) and low <= int(value) <= high):
                return f"{field} must be an integer from {low} to {high}, got {value!r}"
        for field in ("signed", "subnormals", "twos_complement"):
            if (value := getattr(self, field)) not in (True, False) or isinstance(value, float):
                return f"{field} must be true or false, got {value!r}"
        return None

    def _contradiction(self) -> str | None:
        if self.bits > 8:
            return f"a format has at most 8 bits, and exponent_bits, mantissa_bits and any sign make {self.bits}"
        if self.specials == "ieee" and self.mantissa_bits == 0:
            return "specials = 'ieee' needs mantissa_bits of 1 or more, to tell NaN from infinity"
        if self.specials == "fnuz" and not (self.signed and self.subnormals):
            return "specials = 'fnuz' puts NaN at negative zero, so it needs signed and subnormals"
        if self.specials == "extended" and not self.subnormals:
            return "specials = 'extended' needs subnormals"
        if self.twos_complement and not (self.signed and self.subnormals and self.specials == "none"):
            return "twos_complement needs signed, subnormals and specials = 'none'"
        if self.max_code >> self.mantissa_bits < 1:
            return f"with exponent_bits = {self.exponent_bits}, the specials leave no exponent for normal numbers"
        if self.min_exponent - self.mantissa_bits < -127 or self.max_exponent + self.twos_complement > 127:
            return f"bias = {self.bias} puts values outside 2^-127 to 2^128"
        return None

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
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1, "extended": 1 if self.signed else 2}
        return self.magnitude_mask - reserved.get(self.specials, 0)

    @cached_property
    def inf_code(self) -> int | None:
        return self.max_code + 1 if self.specials in ("ieee", "extended") else None

    @cached_property
    def nan_code(self) -> int | None:
        """The NaN that encoding gives, before any sign is added: the quiet one where there are several."""
        if self.specials == "ieee":
            return self.max_code + 1 + (1 << (self.mantissa_bits - 1))
        if self.specials == "extended":
            return self.sign_mask or self.magnitude_mask
        return {"fn": self.magnitude_mask, "fnuz": self.sign_mask}.get(self.specials)

    @cached_property
    def has_negative_zero(self) -> bool:
        return self.signed and self.subnormals and not self.twos_complement and self.nan_code != self.sign_mask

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


class WideFormat(Format):
    """One of IEEE 754's, as an operand or result of arithmetic. Its values are held as floats, not as uint8 codes."""

    def __post_init__(self) -> None:
        """The limits of a narrow format do not apply."""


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
# The element of MXINT8: an integer over 64.
INT8 = Format("int8", 1, 6, 1, twos_complement=True)
WIDE_FORMATS = {
    name: WideFormat(name, exponent_bits, mantissa_bits, (1 << (exponent_bits - 1)) - 1, "ieee")
    for name, exponent_bits, mantissa_bits in (
        ("float16", 5, 10),
        ("bfloat16", 8, 7),
        ("float32", 8, 23),
        ("float64", 11, 52),
    )
}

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
_SPELLINGS = FORMATS | {name: fmt for fmt, name in LIBRARY_NAMES.items()} | {"float4_e2m1fn_x2": E2M1, "int8": INT8}
_WIDE_SPELLINGS = WIDE_FORMATS | {name.replace("float", "f"): fmt for name, fmt in WIDE_FORMATS.items()}
_P3109 = re.compile(r"(?:binary|p3109_k)(\d{1,2})p(\d{1,2})([su])([ef])")


def _p3109(bits: int, precision: int, signed: bool, extended: bool) -> Format:
    name = f"binary{bits}p{precision}{'s' if signed else 'u'}{'e' if extended else 'f'}"
    exponent_bits = bits - precision + 1 - signed
    if not (3 <= bits <= 8 and precision >= 1 and exponent_bits >= 1):
        raise ValueError(f"{name}: the width must be 3 to 8 bits, and the precision from 1 to the width less any sign")
    specials = "extended" if extended else "fnuz" if signed else "fn"
    return Format(name, exponent_bits, precision - 1, 1 << (exponent_bits - 1), specials, signed)


def defined_format(definition: Definition) -> Format:
    if definition.name in (*_SPELLINGS, *_WIDE_SPELLINGS, "e4m3") or _P3109.fullmatch(definition.name):
        raise definition.error("a built-in format has that name")
    return definition.build(Format)


def get_format(format: FormatLike) -> Format:
    """The record for a format given by name, record, dtype or TOML file."""
    if isinstance(format, Format):
        return format
    if (name := dtype_name(format)) in _SPELLINGS:
        return _SPELLINGS[name]
    if names_a_file(format):
        return defined_format(definition_in_file("format", format))
    if found := _P3109.fullmatch(name):
        return _p3109(int(found[1]), int(found[2]), found[3] == "s", found[4] == "e")
    if name == "e4m3":
        raise ValueError(
            "format 'e4m3' is ambiguous; choose e4m3fn (OCP and NVIDIA, max 448), e4m3fnuz (AMD MI300, max 240), "
            "e4m3b11fnuz (max 30) or e4m3ieee (with infinities, max 240)"
        )
    if name in (defined := listed_definitions("format")):
        return defined_format(defined[name])
    known = _SPELLINGS if name.startswith("float") else [*FORMATS, INT8.name, "binary8p3se", "binary8p4se", *defined]
    raise unknown_name("format", format, known)


def get_any_format(format: FormatLike) -> Format:
    """`get_format`, and also float16, bfloat16, float32 and float64."""
    if isinstance(format, Format):
        return format
    return _WIDE_SPELLINGS.get(dtype_name(format)) or get_format(format)


def as_argument(fmt: Format) -> str | Format:
    """A built-in format's name, which any backend can read; the record of another."""
    return fmt.name if _SPELLINGS.get(fmt.name) == fmt or _P3109.fullmatch(fmt.name) else fmt


def spelling_of(format: str) -> str:
    """The usual name of a format; but one from a file is found again only through the file."""
    name = get_format(format).name
    return format.strip() if names_a_file(format) else name
