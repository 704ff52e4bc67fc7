"""What `fpsim verify` prints."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fpsim.golden.model import Case
from fpsim.golden.rows.arithmetic.op import FLAGS
from fpsim.golden.rows.layout import Bits, Column, Table
from fpsim.golden.rows.ops import Op
from fpsim.harness.core.bits import differing
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.exhibits import Example
from fpsim.harness.core.findings import Cause, Finding, finding
from fpsim.harness.core.results import Result
from fpsim.harness.core.severity import EDGE
from fpsim.harness.ops.tables import exhibit
from fpsim.harness.report import summary
from fpsim.harness.report.writing import describe, results_document, write_results
from fpsim.harness.sources.rows.exchange import Answer
from fpsim.records.policies import Flags


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


@dataclass
class Outcome:
    """`stale` are the expected failures that did not occur, and `missed` the corners that no row reached.

    `let_pass` counts the rows at the edges that are not the simulator's, and not wrong either.
    """

    op: Op
    result: Result
    rows: int = 0
    wrong: int = 0
    first: list[str] = field(default_factory=list)
    fail_on: str = EDGE
    stale: list[str] = field(default_factory=list)
    missed: dict[str, list[str]] | None = None
    let_pass: int = 0

    @property
    def status(self) -> int:
        """0 if every row is right or excused, 1 for mismatches, 2 for output that cannot be used."""
        return 2 if self.result.errors else int(self.result.fails(self.fail_on) or bool(self.stale))

    def lines(self) -> Iterator[str]:
        result = self.result
        for found in result.findings:
            if found.excused:
                yield summary.printable(f"expected {found.fault} ({found.severity}): {found.excused}")
            else:
                yield from (text for text, _ in summary.finding_lines(found))
            yield ""
        yield from self.first if not result.passed else ()
        yield from (f"note: {note}" for note in result.notes)
        yield from (f"unchecked, {count}: {why}" for why, count in result.unchecked.items())
        yield from (f"not reached in {place}: {', '.join(kinds)}" for place, kinds in (self.missed or {}).items())
        yield from self.stale
        yield f"{self.op}: {result.verdict}{self._faults()}, {self._extent()}"

    def _faults(self) -> str:
        findings = self.result.findings
        faults = dict.fromkeys(f"expected {found.fault}" if found.excused else found.fault for found in findings)
        return f" ({', '.join(faults)})" if faults else ""

    def _extent(self) -> str:
        rows = counted(self.rows, "row")
        parts = [f"{self.wrong} of {rows} wrong" if self.wrong else rows]
        if self.let_pass:
            parts.append(f"{self.let_pass} let pass at the edges")
        if self.result.dialect not in (None, self.result.subject):
            parts.append(f"is {self.result.dialect}")
        if self.missed is not None:
            count = sum(map(len, self.missed.values()))
            parts.append(f"{counted(count, 'corner')} not reached" if count else "every corner reached")
        return ", ".join(parts)

    def write(self, directory: Path) -> Path:
        self.result.observed |= {"op": str(self.op), "rows": self.rows, "wrong": self.wrong, "first": self.first}
        self.result.observed |= {} if self.missed is None else {"not_reached": self.missed}
        device = describe(self.result.backend, {"DEVICE": "external"})
        return write_results(directory, results_document([device], [self.result]))


def _word(op: Op, column: Column, table: Table, row: int, lane: int = 0) -> str:
    words = table[column.name][row]
    if column == FLAGS:
        return f"{words[0]:02x} ({', '.join(flag.words for flag in Flags(int(words[0]))) or 'none'})"
    word = exhibit(op, column, words if isinstance(column.kind, Bits) else words[lane])
    return f"{word['hex'][-((column.bits + 3) // 4) :]} ({word['values']})"


def mismatch(op: Op, inputs: Table, answer: Answer, right: Table, row: int) -> str:
    """The row's scalar inputs, and its first word that is not the simulator's."""
    given = ", ".join(f"{c.name} {_word(op, c, inputs, row)}" for c in op.inputs if c.lanes == 1)
    start = f"line {answer.lines[row]}: " + (f"{given} gives " if given else "")
    if answer.undefined[row]:
        return f"{start}x or z digits"
    for column in sorted(op.outputs, key=lambda column: column.name != "scale"):  # a wrong scale explains wrong codes
        got = answer.outputs
        if (
            unlike := differing(got[column.name][row], right[column.name][row], column.format, zeros_intended=True)
        ).any():
            lane = int(unlike.argmax())
            name = f"{column.name}[{lane}]" if column.lanes > 1 else column.name
            return f"{start}{name} {_word(op, column, got, row, lane)}, not {_word(op, column, right, row, lane)}"
    return f"{start}a result that breaks a law"


def undefined_finding(op: Op, piece: Case, answer: Answer, right: Table) -> Finding:
    row = int(np.argmax(answer.undefined))
    given, expected = (
        {column.name: exhibit(op, column, table[column.name][row]) for column in columns}
        for table, columns in ((piece.inputs, op.inputs), (right, op.outputs))
    )
    sentence = f"Line {answer.lines[row]} has x or z digits: some bits are unknown, or not driven."
    violation = Violation("driven", Call(f"{op}/{piece.name}", piece.inputs), answer.undefined)
    return finding(Cause("unwritten", sentence), [violation], Example(given, {"digits": "x or z"}, expected))
