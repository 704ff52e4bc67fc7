"""The judge of dot products into a fixed-point accumulator."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from fpsim.golden.rows.dots.facts import DotFacts
from fpsim.golden.rows.layout import Table
from fpsim.golden.rows.ops import FixedDot
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.core.severity import MAJOR, MINOR
from fpsim.harness.hypotheses import Hypothesis, first_fit
from fpsim.harness.ops.matmul.diagnosis.dots import operand_faults
from fpsim.harness.ops.matmul.diagnosis.widths import width_causes
from fpsim.harness.ops.tables import Marked, Pool, TableJudge, trial_rows
from fpsim.records.fixed_point import FIXED_OVERFLOWS, FIXED_ROUNDINGS

# How many bits short of its declared width an accumulator is guessed to be, at most.
MOST_BITS_SHORT = 16


class FixedDotJudge(TableJudge):
    op: FixedDot

    def wrong(self, pool: Pool) -> np.ndarray:
        return (pool.got["out"] != pool.expected["out"]).any(axis=1) & self.op.has_answer(pool.inputs)

    def add(self, call: Call) -> list[Violation[Call]]:
        if count := int((~self.op.has_answer(call.inputs)).sum()):
            self.result.decline("rows with NaN or infinity, which a fixed-point sum lacks", count)
        return super().add(call)

    def _errors(self, pool: Pool) -> np.ndarray:
        return np.abs(self.op.steps(pool.got["out"]) - self.op.steps(pool.expected["out"]))

    def severity(self, violation: Violation[Call]) -> str:
        return MINOR if self._errors(Pool.of([violation.call])[violation.wrong]).max() <= 1 else MAJOR

    def causes(self, pool: Pool) -> Iterator[Marked]:
        wrong = self.wrong(pool)
        parts = pool[trial_rows(wrong)], pool
        cause = first_fit(
            self._hypotheses(pool.inputs),
            lambda predict: not any(self.wrong(replace(part, expected=predict(part.inputs))).any() for part in parts),
        )
        if cause:
            yield cause, wrong
            return
        if (error := self._errors(pool[wrong]).max()) <= self.op.lanes:
            yield Cause("accumulator", f"Sums are off by up to {error} steps, as when terms are cut one by one."), wrong
            return
        for cause, rows in width_causes(DotFacts(self.op.operands(pool.inputs)), wrong, np.ones_like(wrong)):
            yield cause, rows
            wrong = wrong & ~rows
        yield unclassified(f"{wrong.sum()} of {wrong.size} results are wrong"), wrong

    def _hypotheses(self, inputs: Table) -> Iterator[Hypothesis]:
        op, unit = self.op, self.op.unit
        for rounding, overflow in product(FIXED_ROUNDINGS, FIXED_OVERFLOWS):
            other = replace(unit, rounding=rounding, overflow=overflow)
            cause = Cause("overflow" if rounding == unit.rounding else "rounding", f"The bits are those of {other}.")
            yield Hypothesis(cause, replace(op, unit=other).answer)
        for bits in range(unit.bits - 1, max(unit.bits - MOST_BITS_SHORT, 2) - 1, -1):
            cause = Cause("overflow", f"The accumulator has {bits} bits, not {unit.bits}.")
            yield Hypothesis(cause, partial(self._narrower, bits))
        yield Hypothesis(Cause("epilogue", "The addend c is left out."), replace(op, addend=False).answer)
        for guess in operand_faults(op.operands(inputs)):
            yield Hypothesis(guess.cause, partial(self._misreading, guess))

    def _narrower(self, bits: int, table: Table) -> Table:
        narrow = replace(self.op.unit, bits=bits)
        return {"out": self.op.stored(map(narrow.fitted, self.op.steps(self.op.answer(table)["out"])))}

    def _misreading(self, guess: Hypothesis, table: Table) -> Table:
        changes = guess.predict(self.op.operands(table))
        formats = {name: value for name, value in changes.items() if name.endswith("_format")}
        return replace(self.op, **formats).answer(table | changes)
