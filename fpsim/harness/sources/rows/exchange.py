"""Matching a device's rows to the rows that it was given."""

import os
import select
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fpsim.golden.model import bits_of
from fpsim.golden.rows.layout import Table, length, row_text
from fpsim.golden.rows.ops import Op
from fpsim.golden.rows.reader import RowError, RowReader, Rows, quoted

CHUNK_BYTES = 1 << 18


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


class Exchange:
    """Reads the answers to `total` rows, a piece at a time. `advice` ends the errors about the number of rows."""

    def __init__(self, op: Op, reader: RowReader, total: int, advice: str = "") -> None:
        self.op, self.reader, self.total, self.advice = op, reader, total, advice

    def receive(self, inputs: Table) -> Answer:
        sent = np.concatenate([bits_of(inputs[column.name]) for column in self.op.inputs], axis=1)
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
        rows = Rows.joined(parts)
        results = Rows(rows.words[:, width:], rows.undefined, rows.lines)
        undefined = np.zeros(len(rows), bool)
        undefined[rows.undefined.nonzero()[0]] = True
        return Answer(results.table(self.op.outputs), rows.lines, undefined)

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
