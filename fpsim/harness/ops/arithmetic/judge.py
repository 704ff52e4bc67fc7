"""The judge of an arithmetic unit."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fpsim.arithmetic import values_in
from fpsim.golden.rows.ops import Arithmetic, Op
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.findings import Finding
from fpsim.harness.core.results import Result
from fpsim.harness.core.severity import is_ordinary, severity_of
from fpsim.harness.ops.arithmetic.diagnosis import FLAGS, causes, choice_cause, codes_apart, other_choices, wrong_rows
from fpsim.harness.ops.tables import Marked, Pool, TableJudge


class ArithmeticJudge(TableJudge):
    op: Arithmetic

    def __init__(self, result: Result, op: Op, *, total: bool = False) -> None:
        super().__init__(result, op)
        self.total = total

    def wrong(self, pool: Pool) -> np.ndarray:
        wrong = wrong_rows(self.op, pool)
        return wrong | other_choices(self.op, pool) if self.total else wrong

    def causes(self, pool: Pool) -> Iterator[Marked]:
        yield from causes(self.op, pool)
        if self.total and (rows := other_choices(self.op, pool)).any():
            yield choice_cause(self.op, pool, rows), rows

    def severity(self, violation: Violation[Call]) -> str:
        op, pool = self.op, Pool.of([violation.call])[violation.wrong]
        values = [values_in(pool.inputs[c.name].ravel(), fmt) for c, fmt in zip(op.inputs, op.formats, strict=True)]
        exact = op.exact(pool.inputs).values
        ordinary = np.logical_and.reduce(is_ordinary(np.abs([*values, exact])))
        return severity_of(ordinary, codes_apart(op, pool) <= 1)

    def conclude(self, rerun: Any = None) -> Result:
        for finding in super().conclude(rerun).findings:
            if finding.fault == FLAGS:
                _name_the_flag(finding)
        return self.result


def _name_the_flag(finding: Finding) -> None:
    """So that an expected failure can be about one flag, and leave the others checked."""
    finding.cases, finding.lesser_cases = (
        [f"{case}/{finding.topic}" for case in cases] for cases in (finding.cases, finding.lesser_cases)
    )
