"""Matrix units: the parameters of the adder trees in tensor cores. docs/matmul.md has the rules that they feed."""

from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from fpsim.records.definitions import (
    Definition,
    add_to_list,
    definition_in_file,
    listed_definitions,
    names_a_file,
    read_definitions,
)
from fpsim.records.formats import (
    E2M1,
    E2M3,
    E3M2,
    E4M3FN,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    E8M0,
    Format,
    defined_format,
    get_format,
)
from fpsim.records.names import choose

FAMILIES = ("fused", "widened", "even-odd")
UNIT_ROUNDINGS = ("toward-zero", "down", "nearest-even")
SPLIT_ORDERS = ("contiguous", "interleaved")
ACCUMULATORS = ("float32", "float16")


class UnitLacks(ValueError, NotImplementedError):
    """The unit has no instruction for these operands. From a backend, that reads as `unsupported`."""


@dataclass(frozen=True)
class Unit:
    """How a chip sums products, and how its GEMM library cuts up K.

    A "fused" unit takes `group` products and the running sum at a time. It aligns them to the largest exponent, cuts
    each to `alignment_bits` below that by `truncation`, adds exactly, and keeps `sum_bits` of fraction by `rounding`.
    "widened" and "even-odd" are two fixed arrangements of that step, those of `mma-sync` and `cdna3`.
    """

    name: str
    _: KW_ONLY
    group: int
    alignment_bits: int
    sum_bits: int = 23
    truncation: str = "toward-zero"
    rounding: str = "toward-zero"
    family: str = "fused"
    term: int = 1  # products that are summed exactly before alignment; above 1, only the scales' exponents align
    min_exponent: int = -133  # the least exponent that terms are aligned to
    min_exponent_float16: int | None = None  # the same for a float16 accumulator; None if there is none
    formats: tuple[Format, ...] = (E4M3FN, E5M2)
    block_scales: tuple[tuple[Format, int], ...] = ()  # the scale formats and block widths that the instruction takes
    promote_every: int | None = None  # without fast_accum, chains of this length are added in float32
    split_tile: int = 128
    split_order: str = "contiguous"
    evidence: str = ""

    def __post_init__(self) -> None:
        vars(self).update(
            family=choose("unit family", self.family, FAMILIES),
            truncation=choose("truncation", self.truncation, UNIT_ROUNDINGS),
            rounding=choose("rounding", self.rounding, UNIT_ROUNDINGS),
            split_order=choose("split order", self.split_order, SPLIT_ORDERS),
            formats=tuple(get_format(fmt) for fmt in self.formats),
            block_scales=tuple((get_format(fmt), width) for fmt, width in self.block_scales),
        )
        # Within these limits float64 holds every aligned sum exactly.
        self._within(group=(1, 256), alignment_bits=(1, 35), sum_bits=(1, 23), term=(1, 256), min_exponent=(-300, 0))
        if not self.formats:
            raise ValueError(f"unit {self}: formats must name at least one format")
        self._within(split_tile=(1, 1 << 20), promote_every=(1, 1 << 20), min_exponent_float16=(-300, 0))
        multiple = {"fused": self.term, "widened": 4, "even-odd": 2}[self.family]
        if self.group % multiple:
            raise ValueError(f"unit {self}: group must be a multiple of {multiple}, got {self.group}")
        if self.split_tile % self.term:
            raise ValueError(f"unit {self}: split_tile must be a multiple of term, {self.term}")
        if self.promote_every is not None and self.promote_every % self.group:
            raise ValueError(f"unit {self}: promote_every must be a multiple of group, {self.group}")
        if self.family != "fused" and (self.term > 1 or self.block_scales):
            raise ValueError(f"unit {self}: only the fused family has term and block_scales")
        if self.family == "even-odd" and self.min_exponent_float16 is not None:
            raise ValueError(f"unit {self}: the even-odd family has no float16 accumulator")
        if self.term > 1 and (set(self.formats) - {E2M1, E2M3} or any(w % self.term for _, w in self.block_scales)):
            raise ValueError(f"unit {self}: a term of several products takes e2m1 or e2m3, and lies within one block")

    def _within(self, **limits: tuple[int, int]) -> None:
        for field, (low, high) in limits.items():
            value = getattr(self, field)
            optional = value is None and field in ("promote_every", "min_exponent_float16")
            if not optional and not (type(value) is int and low <= value <= high):
                raise ValueError(f"unit {self}: {field} must be an integer from {low} to {high}, got {value!r}")

    def __str__(self) -> str:
        return self.name

    def lacks(self, formats: tuple[Format, ...], scale_format: Format | None, block: int | None) -> str | None:
        """What keeps the unit from these operands, if anything. Float32 scales are applied outside it."""
        for fmt in formats:
            if fmt not in self.formats:
                return f"{fmt} (it takes {', '.join(map(str, self.formats))})"
        if scale_format is not None and (scale_format, block) not in self.block_scales:
            taken = ", ".join(f"{fmt} per {width}" for fmt, width in self.block_scales) or "float32 scales only"
            return f"{scale_format} scales per {block} elements (it takes {taken})"
        return None

    def require(self, formats: tuple[Format, ...], scale_format: Format | None, block: int | None) -> None:
        if missing := self.lacks(formats, scale_format, block):
            able = [name for name, unit in UNITS.items() if not unit.lacks(formats, scale_format, block)]
            raise UnitLacks(f"unit {self} lacks {missing}; these operands run on {', '.join([*able, 'exact'])}")


UnitLike: TypeAlias = str | Unit

HOPPER = Unit(
    "hopper",
    group=32,
    alignment_bits=13,
    sum_bits=13,
    min_exponent_float16=-21,
    promote_every=128,
    evidence="H100 instruction captures and hash-verified cuBLAS outputs; the float16 accumulator is from MMA-Sim",
)
ADA = replace(
    HOPPER,
    name="ada",
    group=16,
    min_exponent=-132,
    min_exponent_float16=-20,
    split_tile=64,
    split_order="interleaved",
    evidence="Ada and RTX 4060 instruction captures; promotion and split-K are from mmaemu",
)
MMA_SYNC = Unit(
    "mma-sync",
    family="widened",
    group=32,
    alignment_bits=25,
    min_exponent_float16=-21,
    evidence="B200 instruction captures, and H100 captures of the float16 accumulator",
)
BLACKWELL = Unit(
    "blackwell",
    group=32,
    alignment_bits=25,
    min_exponent_float16=-21,
    formats=(E4M3FN, E5M2, E3M2, E2M3, E2M1),
    block_scales=((E8M0, 32),),
    evidence="hash-verified RTX 5070 Ti outputs with MX scales; unscaled operands and sm_100 are from MMA-Sim",
)
BLACKWELL_FP4 = Unit(
    "blackwell-fp4",
    group=64,
    alignment_bits=35,
    term=16,
    min_exponent=-139,
    formats=(E2M1,),
    block_scales=((E4M3FN, 16), (E8M0, 32), (E8M0, 16)),
    evidence="hash-verified RTX 5070 Ti outputs for NVFP4 and MXFP4; e8m0 per 16 and sm_100 are from MMA-Sim",
)
CDNA3 = Unit(
    "cdna3",
    family="even-odd",
    group=16,
    alignment_bits=24,
    rounding="nearest-even",
    min_exponent=-300,
    formats=(E4M3FNUZ, E5M2FNUZ),
    evidence="no silicon data; the rules are from MMA-Sim",
)
UNITS = {unit.name: unit for unit in (ADA, HOPPER, MMA_SYNC, BLACKWELL, BLACKWELL_FP4, CDNA3)}


def defined_unit(definition: Definition) -> Unit:
    """Its formats may be those of its own file."""
    if definition.name in ("exact", *UNITS):
        raise definition.error("a built-in unit has that name")
    own = {other.name: other for other in read_definitions(definition.path) if other.kind == "format"}

    def format_in(field: str, name: object) -> Format:
        if sibling := own.get(str(name).lower()):
            return defined_format(sibling)
        try:
            return get_format(name)
        except ValueError as error:
            raise definition.error(f"in {field}: {error}") from error

    formats, scales = definition.table.get("formats", ["e4m3fn", "e5m2"]), definition.table.get("block_scales", [])
    if not isinstance(formats, list):
        raise definition.error('formats must be a list of names, such as ["e4m3fn", "e5m2"]')
    if not (isinstance(scales, list) and all(map(_is_block_scale, scales))):
        raise definition.error('block_scales must be a list of formats with their widths, such as [["e8m0", 32]]')
    if not isinstance(definition.table.get("evidence", ""), str):
        raise definition.error("evidence must be a quoted string")
    return definition.build(
        Unit,
        formats=[format_in("formats", name) for name in formats],
        block_scales=[(format_in("block_scales", name), width) for name, width in scales],
    )


def _is_block_scale(entry: object) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and type(entry[1]) is int and entry[1] > 0


def get_unit(unit: UnitLike) -> Unit | None:
    """The record for a unit given by name, record or TOML file. "exact" is no hardware, and gives None."""
    if isinstance(unit, Unit):
        return unit
    if (name := str(unit).strip().lower()) == "exact" or name in UNITS:
        return UNITS.get(name)
    if names_a_file(unit):
        return defined_unit(definition_in_file("unit", unit))
    defined = listed_definitions("unit")
    return defined_unit(defined[choose("unit", unit, ["exact", *UNITS, *defined])])


def unit_argument(unit: Unit | None) -> UnitLike:
    """A built-in unit's name, which any backend can read; the record of another."""
    if unit is None:
        return "exact"
    return unit.name if UNITS.get(unit.name) == unit else unit


def load_definitions(*paths: str | Path) -> list[Format | Unit]:
    """Makes the names in these TOML files usable, in this process and in those that it starts. Gives their records."""
    builders = {"format": defined_format, "unit": defined_unit}
    records: list[Any] = []
    for path in map(Path, paths):
        records += [builders[definition.kind](definition) for definition in read_definitions(path)]
        add_to_list(path)
    return records
