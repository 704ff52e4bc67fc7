"""The judge of operations whose calls are rows, each of which is right or wrong by itself."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.golden.rows.layout import Column, Table, join, length, select
from fpsim.golden.rows.ops import FixedDot, Op
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.exhibits import Example, shown
from fpsim.harness.core.findings import Cause
from fpsim.harness.core.judges import Explained, Judge
from fpsim.harness.core.results import Result

# Each hypothesis is tried on a few wrong rows before it faces them all.
TRIAL_ROWS = 16
# A cause, with the rows that it accounts for.
Marked = tuple[Cause, np.ndarray]


def trial_rows(wrong: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(wrong)
    return rows[:: -(-rows.size // TRIAL_ROWS)]


def shared_out(mask: np.ndarray, calls: list[Call], law: str) -> list[Violation[Call]]:
    """A mask over the pooled rows of these calls, as a violation for each call that it marks."""
    parts = np.split(mask, np.cumsum([length(call.outputs) for call in calls])[:-1])
    return [Violation(law, call, part) for call, part in zip(calls, parts, strict=True) if part.any()]


def exhibit(op: Op, column: Column, words: np.ndarray) -> Any:
    """One row of a column, for a finding."""
    if isinstance(op, FixedDot) and column.kind == op.accumulator:
        (steps,) = op.steps(words[None])
        bits = f"{steps % (1 << column.bits):0{column.digits}x}"
        return {"dtype": str(column.kind), "shape": [], "hex": bits, "values": f"{steps}/2^{op.unit.fraction_bits}"}
    return shown(words, column.format)


@dataclass(frozen=True)
class Pool:
    """Rows, with the device's answers and the simulator's."""

    inputs: Table
    got: Table
    expected: Table

    def __getitem__(self, rows: np.ndarray) -> "Pool":
        return Pool(*(select(table, rows) for table in (self.inputs, self.got, self.expected)))

    @classmethod
    def of(cls, calls: list[Call]) -> "Pool":
        return cls(*map(join, zip(*((call.inputs, call.outputs, call.expected) for call in calls), strict=True)))


class TableJudge(Judge[Call]):
    """A call's inputs, outputs and expected outputs are tables."""

    def __init__(self, result: Result, op: Op) -> None:
        super().__init__(result)
        self.op = op

    @abstractmethod
    def wrong(self, pool: Pool) -> np.ndarray:
        """For each row."""

    @abstractmethod
    def causes(self, pool: Pool) -> Iterator[Marked]: ...

    def laws_tested_by(self, call: Call) -> Iterable[str]:
        return call.expected

    def coverage(self, call: Call) -> dict[str, Any]:
        return {"options": [str(self.op)]}

    def broken_by(self, call: Call) -> list[Violation[Call]]:
        wrong = self.wrong(Pool.of([call]))
        return [Violation("out", call, wrong)] if wrong.any() else []

    def explain(self, violations: list[Violation[Call]], rerun: Any) -> Iterator[Explained]:
        for cause, mask in self.causes(Pool.of(self.calls)):
            if mask.any():
                yield cause, shared_out(mask, self.calls, "out")

    def example(self, cause: Cause, violation: Violation[Call], rerun: Any) -> Example:
        call, row, op = violation.call, violation.wrong.argmax(), self.op
        sides = ((call.inputs, op.inputs), (call.outputs, op.outputs), (call.expected, op.outputs))
        return Example(*({c.name: exhibit(op, c, table[c.name][row]) for c in columns} for table, columns in sides))
