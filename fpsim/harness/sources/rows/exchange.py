"""Matching a device's rows to the rows that it was given."""

import os
import select
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fpsim.golden.rows.layout import Table, length, limb_count, limbs_of, row_text
from fpsim.golden.rows.ops import Op
from fpsim.golden.rows.reader import RowError, RowReader, Rows, quoted

CHUNK_BYTES = 1 << 18
# Rows that wait for their turn may fill about 2 GiB.
MOST_EARLY_LIMBS, _BOOKKEEPING_LIMBS = 1 << 28, 32


def chunks_of(descriptor: int, patience: Callable[[], float | None], complaint: str) -> Iterator[bytes]:
    """What arrives on a file or pipe. Each read waits `patience()` seconds at most, or for ever on None."""
    while True:
        if (seconds := patience()) is not None and (
            seconds <= 0 or not select.select([descriptor], [], [], seconds)[0]
        ):
            raise TimeoutError(complaint)
        if not (chunk := os.read(descriptor, CHUNK_BYTES)):
            return
        yield chunk


@dataclass(frozen=True)
class Answer:
    """A device's output columns, the line of each row, and the rows that held an x or z digit."""

    outputs: Table
    lines: np.ndarray
    undefined: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Answer":
        return Answer(
            {name: array[rows] for name, array in self.outputs.items()}, self.lines[rows], self.undefined[rows]
        )


def answer_in(op: Op, rows: Rows) -> Answer:
    results = Rows(rows.words[:, limb_count(op.inputs) :], rows.undefined, rows.lines)
    undefined = np.zeros(len(rows), bool)
    undefined[rows.undefined.nonzero()[0]] = True
    return Answer(results.table(op.outputs), rows.lines, undefined)


def own_rows(op: Op, reader: RowReader, size: int) -> Iterator[tuple[Table, Answer]]:
    """Whatever rows come, in pieces of this size: their inputs, and the device's answers."""
    while reader.wait():
        parts, count = [], 0
        while count < size and (more := reader.take(size - count)):
            parts.append(more)
            count += len(more)
        rows = Rows.joined(parts)
        given = Rows(rows.words[:, : limb_count(op.inputs)], rows.undefined, rows.lines)
        yield given.table(op.inputs), answer_in(op, rows)
    if not reader.rows_taken:
        raise RowError("there is no row to check" + (f"; {reader.banner}" if reader.banner else ""))


class Exchange:
    """Reads the answers to `total` rows, a piece at a time. `advice` ends the errors about the number of rows."""

    def __init__(self, op: Op, reader: RowReader, total: int, advice: str = "") -> None:
        self.op, self.reader, self.total, self.advice = op, reader, total, advice

    def receive(self, inputs: Table) -> Answer:
        sent = limbs_of(self.op.inputs, inputs)
        width, parts, done = sent.shape[1], [], 0
        while done < length(inputs):
            if (rows := self.reader.take(length(inputs) - done)) is None:
                raise self._short()
            echo = rows.words[:, :width] != sent[done : done + len(rows)]
            if (echo := echo & ~rows.undefined[:, :width]).any():
                row = int(echo.any(axis=1).argmax())
                raise self._out_of_step(rows, row, row_text(self.op.inputs, inputs, done + row))
            parts.append(rows)
            done += len(rows)
        return answer_in(self.op, Rows.joined(parts))

    def finish(self) -> None:
        if extra := self.reader.take(1):
            raise RowError(f"line {extra.lines[0]} is an extra row: only {self.total} were given{self.advice}")

    def _short(self) -> RowError:
        reader = self.reader
        ending = f"the output ends at line {reader.line}" if reader.line else "the output is empty"
        stray = reader.trailer if reader.rows_taken else reader.banner
        cause = f"; {stray}" if stray else f": the device crashed or stopped early{self.advice}"
        return RowError(f"short output: {ending}, with {reader.rows_taken} of {self.total} rows{cause}")

    def _out_of_step(self, rows: Rows, row: int, due: str) -> RowError:
        number = self.reader.rows_taken - len(rows) + row + 1
        stray = f"; before it, {self.reader.banner}" if number == 1 and self.reader.banner else self.advice
        return RowError(
            f"line {rows.lines[row]} does not repeat the input of row {number}, {quoted(due.encode())}: "
            f"a row is missing, extra or altered{stray}"
        )


class Reordering(Exchange):
    """For a device that answers in any order. Rows that come early wait here for their turn."""

    def __init__(self, op: Op, reader: RowReader, total: int, advice: str = "") -> None:
        super().__init__(op, reader, total, advice)
        self._early: dict[bytes, list[bytes]] = {}
        self._width, self._received = limb_count(op.inputs), 0

    def receive(self, inputs: Table) -> Answer:
        found = []
        for row, sent in enumerate(limbs_of(self.op.inputs, inputs).astype(np.uint64)):
            while (key := sent.tobytes()) not in self._early:
                self._read_on(inputs, row)
            found.append(self._early[key].pop())
            if not self._early[key]:
                del self._early[key]
        self._received += len(found)
        # Each holds its results, whether it had an x or z digit, and its line.
        held = np.frombuffer(b"".join(found), np.uint64).reshape(len(found), -1)
        undefined, lines = held[:, -2].astype(bool), held[:, -1].astype(np.int64)
        return Answer(Rows(held[:, :-2], undefined, lines).table(self.op.outputs), lines, undefined)

    def _read_on(self, inputs: Table, row: int) -> None:
        crowded = (self.reader.rows_taken - self._received) * (self._width + _BOOKKEEPING_LIMBS) > MOST_EARLY_LIMBS
        if crowded or (rows := self.reader.take(CHUNK_BYTES)) is None:
            due, read = quoted(row_text(self.op.inputs, inputs, row).encode()), self.reader.rows_taken
            limit = ", which is as far ahead as memory allows" if crowded else ""
            raise RowError(
                f"row {self._received + row + 1}, {due}, is not among the {read} that came{limit}{self.advice}"
            )
        notes = np.column_stack([rows.undefined.any(axis=1), rows.lines]).astype(np.uint64)
        for given, rest in zip(
            rows.words[:, : self._width], np.hstack([rows.words[:, self._width :], notes]), strict=True
        ):
            self._early.setdefault(given.tobytes(), []).append(rest.tobytes())

    def finish(self) -> None:
        if self._early:
            line = min(np.frombuffer(rest, np.uint64)[-1] for same in self._early.values() for rest in same)
            raise RowError(f"line {line} is an extra row: only {self.total} were given{self.advice}")
        super().finish()
