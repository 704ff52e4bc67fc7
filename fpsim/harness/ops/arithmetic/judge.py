"""The judge of an arithmetic unit."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fpsim.arithmetic import values_in
from fpsim.golden.rows.ops import Arithmetic
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.findings import Finding
from fpsim.harness.core.results import Result
from fpsim.harness.core.severity import is_ordinary, severity_of
from fpsim.harness.ops.arithmetic.diagnosis import FLAGS, causes, codes_apart, wrong_rows
from fpsim.harness.ops.tables import Marked, Pool, TableJudge


class ArithmeticJudge(TableJudge):
    op: Arithmetic

    def wrong(self, pool: Pool) -> np.ndarray:
        return wrong_rows(self.op, pool)

    def causes(self, pool: Pool) -> Iterator[Marked]:
        return causes(self.op, pool)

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
