"""`fpsim verify`: the verdict on the rows that a device wrote."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fpsim.golden.model import Case
from fpsim.golden.rows.ids import parse_op
from fpsim.golden.rows.layout import ROW_VERSION, Column, Table
from fpsim.golden.rows.ops import Op
from fpsim.golden.rows.reader import RowError, RowReader
from fpsim.golden.rows.stream import Stream
from fpsim.harness.core.bits import differing
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.exhibits import Example, shown
from fpsim.harness.core.findings import Cause, Finding, finding
from fpsim.harness.core.results import Result
from fpsim.harness.report import summary
from fpsim.harness.report.writing import describe, results_document, write_results
from fpsim.harness.runner.recorded.row_calls import calls_of, judge_for
from fpsim.harness.sources.rows.exchange import Answer, Exchange, chunks_of

SHOWN_MISMATCHES = 5
_ADVICE = ". If gen was given --count or --seed, give verify the same, or have the device copy the comments"


@dataclass
class Outcome:
    op: Op
    result: Result
    rows: int = 0
    wrong: int = 0
    first: list[str] = field(default_factory=list)

    @property
    def status(self) -> int:
        """0 if every row is right, 1 for mismatches, 2 for output that cannot be used."""
        return 2 if self.result.errors else int(bool(self.result.findings))

    def lines(self) -> Iterator[str]:
        result = self.result
        for found in result.findings:
            yield from (text for text, _ in summary.finding_lines(found))
            yield ""
        yield from self.first
        yield from (f"note: {note}" for note in result.notes)
        faults = f" ({', '.join(found.fault for found in result.findings)})" if result.findings else ""
        counted = f"{self.wrong} of {self.rows} rows wrong" if self.wrong else f"{self.rows} rows"
        identified = f", is {result.dialect}" if result.dialect not in (None, result.subject) else ""
        yield f"{self.op}: {result.verdict}{faults}, {counted}{identified}"

    def write(self, directory: Path) -> Path:
        self.result.observed |= {"op": str(self.op), "rows": self.rows, "wrong": self.wrong, "first": self.first}
        device = describe(self.result.backend, {"DEVICE": "external"})
        return write_results(directory, results_document([device], [self.result]))


def arriving(descriptor: int, timeout: float) -> Iterator[bytes]:
    """A timeout of 0 waits for ever."""
    if not 0 <= timeout < 1e9:
        raise ValueError(f"--timeout must be a number of seconds, or 0 to wait for ever; got {timeout}")
    complaint = f"timed out: the device hangs, or has written nothing for {timeout:g} s (--timeout sets this)"
    return chunks_of(descriptor, lambda: timeout or None, complaint)


def _stream(op: Op, fields: dict[str, str], count: int | None, seed: int | None) -> Stream:
    """What gen sent: by the options given, or else by the header, if the device copied it."""
    if (version := fields.get("fpsim-rows", str(ROW_VERSION))) != str(ROW_VERSION):
        raise RowError(f"the rows are of format version {version}, and this release reads {ROW_VERSION}")
    try:
        stated = parse_op(fields.get("op", str(op)))
        sizes = int(fields.get("count", 0)), int(fields.get("seed", 0))
    except ValueError as error:
        raise RowError(f"the header is damaged: {error}") from error
    if stated != op:
        raise RowError(f"the header says that these rows are for {stated}, not {op}")
    return Stream(op, sizes[0] if count is None else count, sizes[1] if seed is None else seed)


def _word(column: Column, table: Table, row: int, lane: int) -> str:
    word = shown(table[column.name][row, lane], column.format)
    return f"{word['hex'][-column.digits :]} ({word['values']})"


def _mismatch(op: Op, inputs: Table, answer: Answer, right: Table, row: int) -> str:
    """The row's scalar inputs, and its first word that is not the simulator's."""
    given = ", ".join(f"{c.name} {_word(c, inputs, row, 0)}" for c in op.inputs if c.lanes == 1)
    start = f"line {answer.lines[row]}: " + (f"{given} gives " if given else "")
    if answer.undefined[row]:
        return f"{start}x or z digits"
    for column in reversed(op.outputs):  # a wrong scale explains wrong codes
        unlike = differing(
            answer.outputs[column.name][row], right[column.name][row], column.format, zeros_intended=True
        )
        if unlike.any():
            lane = int(unlike.argmax())
            name = f"{column.name}[{lane}]" if column.lanes > 1 else column.name
            return f"{start}{name} {_word(column, answer.outputs, row, lane)}, not {_word(column, right, row, lane)}"
    return f"{start}a result that breaks a law"


def _undefined_finding(op: Op, piece: Case, answer: Answer, right: Table) -> Finding:
    row = int(answer.undefined.argmax())
    given, expected = (
        {column.name: shown(table[column.name][row], column.format) for column in columns}
        for table, columns in ((piece.inputs, op.inputs), (right, op.outputs))
    )
    sentence = f"Line {answer.lines[row]} has x or z digits: some bits are unknown, or not driven."
    violation = Violation("driven", Call(f"{op}/{piece.name}", piece.inputs), answer.undefined)
    return finding(Cause("unwritten", sentence), [violation], Example(given, {"digits": "x or z"}, expected))


class _Verification:
    def __init__(self, op: Op, name: str) -> None:
        self.op, self.result = op, Result(name, op.name, op.subject)
        self.judge, self.outcome = judge_for(op, self.result), Outcome(op, self.result)

    def add(self, piece: Case, answer: Answer) -> None:
        op, outcome, got, wrong = self.op, self.outcome, answer.outputs, answer.undefined.copy()
        if answer.undefined.any():
            right = op.answer(piece.inputs)
            if not self.result.findings:
                self.result.add_finding(_undefined_finding(op, piece, answer, right))
            # The judge is to see only what the device did say.
            got = {name: np.where(answer.undefined[:, None], right[name], got[name]) for name in got}
        for rows, call in calls_of(op, piece, got):
            for violation in self.judge.add(call):
                wrong[rows] |= violation.wrong.reshape(len(wrong[rows]), -1).any(axis=1)
        if (shown_rows := np.flatnonzero(wrong)[: SHOWN_MISMATCHES - len(outcome.first)]).size:
            right = op.answer(piece.inputs)
            outcome.first += [_mismatch(op, piece.inputs, answer, right, row) for row in shown_rows]
        outcome.rows += len(answer.lines)
        outcome.wrong += int(wrong.sum())
        self.result.checked += 1

    def conclude(self, options: list[str]) -> Outcome:
        words = shlex.join([str(self.op), *options])
        for found in self.judge.conclude().findings:
            found.replay = f"fpsim gen {words} | DEVICE | fpsim verify {words}"
        return self.outcome


def verify(
    op: Op, chunks: Iterable[bytes], name: str = "device", *, count: int | None = None, seed: int | None = None
) -> Outcome:
    """Checks that the text holds the rows of `Stream(op, count, seed)`, each with its result."""
    reader, verification, options = RowReader(chunks, [*op.inputs, *op.outputs]), _Verification(op, name), []
    try:
        reader.wait()
        stream = _stream(op, reader.fields, count, seed)
        options = [f"--count={stream.count}", f"--seed={stream.seed}"] if stream.count else []
        exchange = Exchange(op, reader, stream.rows, "" if "count" in reader.fields else _ADVICE)
        for piece in stream.pieces():
            verification.add(piece, exchange.receive(piece.inputs))
        exchange.finish()
    except RowError as error:
        verification.result.add_error(str(error), [str(op)])
    return verification.conclude(options)
