"""The columns and the answers of dot products, into a floating-point or a fixed-point accumulator."""

from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from fractions import Fraction
from math import lcm
from typing import Any, ClassVar, TypeAlias

import numpy as np

from fpsim.codec import code_values
from fpsim.golden.model import canonical_nan
from fpsim.golden.rows.layout import F32, Bits, Column, Table
from fpsim.matmul import dot, fixed_dot
from fpsim.records import Format, Unit, UnitLike, get_format
from fpsim.records.fixed_point import FixedPoint
from fpsim.records.formats import as_argument
from fpsim.records.units import unit_argument


@dataclass(frozen=True)
class _Products:
    """Without a `scale_format` there are no scale columns, and `block` is 0. Without an `addend` there is no c."""

    name: ClassVar[str] = "dot"
    a_format: Format
    b_format: Format
    unit: Any
    lanes: int
    scale_format: Format | None = None
    block: int = 0
    _: KW_ONLY
    addend: bool = True
    packed: bool = False

    def __str__(self) -> str:
        scales = f"/{self.scale_format}-per-{self.block}" if self.scale_format else ""
        options = self._options() | {"no-c": not self.addend, "packed": self.packed}
        ending = "".join(f"/{option}" for option, chosen in options.items() if chosen)
        return f"dot/{self.a_format}/{self.b_format}/{self.unit}{scales}/k{self.lanes}{ending}"

    def _options(self) -> dict[str, bool]:
        return {}

    @property
    def subject(self) -> str:
        return str(self.unit)

    @property
    def blocks(self) -> int:
        return self.lanes // (self.block or self.lanes)

    @property
    def accumulator(self) -> np.dtype | Bits:
        raise NotImplementedError

    @property
    def factors(self) -> list[Column]:
        columns = [Column(side, fmt, self.lanes, self.packed) for side, fmt in zip("ab", self.formats, strict=True)]
        if self.scale_format:
            columns += [Column(f"{side}_scales", self.scale_format, self.blocks, self.packed) for side in "ab"]
        return columns

    @property
    def formats(self) -> tuple[Format, Format]:
        return self.a_format, self.b_format

    @property
    def inputs(self) -> list[Column]:
        return self.factors + [Column("c", self.accumulator)] * self.addend

    @property
    def outputs(self) -> list[Column]:
        return [Column("out", self.accumulator)]

    def operands(self, table: Table) -> dict[str, Any]:
        """The arguments that `fpsim.dot` and `fpsim.fixed_dot` share."""
        named = {"a_format": as_argument(self.a_format), "b_format": as_argument(self.b_format)}
        named |= {"scale_format": as_argument(self.scale_format)} if self.scale_format else {}
        return {column.name: table[column.name] for column in self.factors} | named


@dataclass(frozen=True)
class Dot(_Products):
    """`dtype` is the accumulator's, whose subnormals `ftz` flushes. `daz` reads subnormal elements as zero."""

    unit: UnitLike
    dtype: np.dtype = F32
    _: KW_ONLY
    ftz: bool = False
    daz: bool = False

    def _options(self) -> dict[str, bool]:
        return {"f16": self.dtype != F32, "ftz": self.ftz, "daz": self.daz}

    @property
    def accumulator(self) -> np.dtype:
        return self.dtype

    @property
    def policy(self) -> str:
        return f"unit={self.unit} accumulator={self.dtype}" + " ftz" * self.ftz + " daz" * self.daz

    @np.errstate(over="ignore")
    def addends(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self.dtype)[:, None]

    def arguments(self, table: Table) -> dict[str, Any]:
        """Those of `fpsim.dot`."""
        addend = {"c": table["c"].ravel()} if self.addend else {}
        return self.operands(table) | addend | {"accumulator": self.dtype.name, "unit": self.unit}

    def evaluate(self, **arguments: Any) -> np.ndarray:
        """`fpsim.dot`, with what this operation flushes."""
        for side in "ab" if self.daz else ():
            arguments[side] = without_subnormal_codes(arguments[side], get_format(arguments[f"{side}_format"]))
        if self.ftz and "c" in arguments:
            arguments["c"] = without_subnormals(arguments["c"])
        return without_subnormals(dot(**arguments)) if self.ftz else dot(**arguments)

    def answer(self, table: Table) -> Table:
        return {"out": canonical_nan(self.evaluate(**self.arguments(table)))[:, None]}


@dataclass(frozen=True)
class FixedDot(_Products):
    unit: FixedPoint

    @property
    def accumulator(self) -> Bits:
        return Bits(f"fixed{self.unit.bits}.{self.unit.fraction_bits}", self.unit.bits)

    @property
    def policy(self) -> str:
        return f"rounding={self.unit.rounding} overflow={self.unit.overflow}"

    def stored(self, steps: Iterable[int]) -> np.ndarray:
        """Integers, as a table holds them."""
        size, modulus = -(-self.unit.bits // 8), 1 << self.unit.bits
        octets = b"".join((one % modulus).to_bytes(size, "little") for one in steps)
        return np.frombuffer(octets, np.uint8).reshape(-1, size)

    def steps(self, octets: np.ndarray) -> np.ndarray:
        sign = 1 << (self.unit.bits - 1)
        return np.array([(int.from_bytes(row.tobytes(), "little") ^ sign) - sign for row in octets], object)

    def addends(self, values: np.ndarray) -> np.ndarray:
        """The nearest that the accumulator holds."""
        largest, scale = self.unit.largest, 1 << self.unit.fraction_bits
        steps = (round(Fraction(value) * scale) for value in np.nan_to_num(values).tolist())
        return self.stored(min(max(one, -largest - 1), largest) for one in steps)

    def has_answer(self, table: Table) -> np.ndarray:
        """For each row, whether it is free of NaN and infinity, which a fixed-point sum lacks."""
        finite = [np.isfinite(code_values(c.format)[table[c.name]]).all(axis=1) for c in self.factors]
        return np.logical_and.reduce(finite)

    def answer(self, table: Table) -> Table:
        usable = self.has_answer(table)[:, None]
        factors = self.operands({column.name: table[column.name] * usable for column in self.factors})
        c = self.steps(table["c"]) if self.addend else 0
        return {"out": self.stored(fixed_dot(**factors, accumulator=self.unit, c=c))}


AnyDot: TypeAlias = Dot | FixedDot


def instructions(unit: Unit) -> Iterator[Dot]:
    """Each accumulator and kind of scale: on one pair of formats for a built-in unit, and on all for another."""
    argument = unit_argument(unit)
    for scale_format, block in ((None, 0), *unit.block_scales):
        pairs = [(unit.formats[-1 if block else 0], unit.formats[:2][-1])]
        if isinstance(argument, Unit):
            pairs += [(fmt, fmt) for fmt in unit.formats]
        for pair in dict.fromkeys(pairs):
            yield (op := Dot(*pair, argument, lcm(unit.group, block or 1), scale_format, block))
            if unit.min_exponent_float16 is not None and not block:
                yield replace(op, dtype=np.dtype(np.float16))


def without_subnormals(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, np.copysign(0, values), values)


def without_subnormal_codes(codes: np.ndarray, fmt: Format) -> np.ndarray:
    return np.where(np.abs(code_values(fmt)[codes]) < 2.0**fmt.min_exponent, 0, codes)
