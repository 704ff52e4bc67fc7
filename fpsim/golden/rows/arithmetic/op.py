"""The columns and the answers of an arithmetic unit."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from fpsim.arithmetic import Exact, dtype_of, exact_result, finished
from fpsim.golden.model import SHORT_NAMES
from fpsim.golden.rows.layout import Bits, Column, Table
from fpsim.records.formats import Format, WideFormat
from fpsim.records.policies import Policy

FLAGS = Column("flags", Bits("invalid,divide-by-zero,overflow,underflow,inexact", 5))


def _column(name: str, fmt: Format) -> Column:
    return Column(name, dtype_of(fmt) if isinstance(fmt, WideFormat) else fmt)


def _spelled(formats: Iterable[Format]) -> list[str]:
    return [SHORT_NAMES.get(fmt.name, fmt.name) for fmt in formats]


@dataclass(frozen=True)
class Arithmetic:
    """`formats` are the operands', and `out` the result's. With `flags` there is a column of exception flags."""

    name: ClassVar[str] = "arithmetic"
    operation: str
    formats: tuple[Format, ...]
    out: Format
    rules: Policy
    flags: bool = False

    def __str__(self) -> str:
        rules, formats = self.rules, [*self.formats, self.out]
        if len(set(formats)) == 1 and self.operation != "convert":
            formats = [self.out]
        flags = "flags-before" if rules.tininess == "before" else "flags"
        options = [rules.flush, "daz" if rules.daz else None, flags if self.flags else None]
        return "/".join([self.operation, *_spelled(formats), rules.rounding, rules.overflow, *filter(None, options)])

    @property
    def subject(self) -> str:
        return "-".join([self.operation, *dict.fromkeys(_spelled([*self.formats, self.out]))])

    @property
    def policy(self) -> str:
        rules = self.rules
        text = f"rounding={rules.rounding} overflow={rules.overflow}" + f" flush={rules.flush}" * bool(rules.flush)
        return text + " daz" * rules.daz + f" tininess={rules.tininess}" * self.flags

    @property
    def input_bits(self) -> int:
        return sum(fmt.bits for fmt in self.formats)

    @property
    def inputs(self) -> list[Column]:
        return list(map(_column, "abc", self.formats))

    @property
    def outputs(self) -> list[Column]:
        return [_column("out", self.out)] + [FLAGS] * self.flags

    def exact(self, table: Table) -> Exact:
        operands = [table[column.name].ravel() for column in self.inputs]
        return exact_result(self.operation, operands, self.formats, self.rules)

    def rounded(self, exact: Exact) -> Table:
        parts = finished(exact, self.out, self.rules)
        return {column.name: part[:, None] for column, part in zip(self.outputs, parts, strict=False)}

    def answer(self, table: Table) -> Table:
        return self.rounded(self.exact(table))
