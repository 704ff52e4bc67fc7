"""amax: the largest finite magnitude, wherever it lies."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fpsim.golden.cases.amax import amax_cases
from fpsim.harness.core.bits import as_result
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.exhibits import Example, shown
from fpsim.harness.core.findings import Cause
from fpsim.harness.core.judges import ArrayJudge
from fpsim.harness.ops.check import Check, Operation, examination
from fpsim.harness.sources.fitting import fit
from fpsim.harness.sources.live import LiveSource
from fpsim.quantizer import amax
from fpsim.records import SCHEMES


def _cases(check: Check) -> Iterator[Call]:
    for case in amax_cases():
        yield check.golden(case, {"cause": Cause(case.catches, case.why)}, {"amax": amax(case.inputs["x"])})


class Maximum(LiveSource[Call]):
    def __call__(self, case: Call) -> Call:
        x = fit(case.inputs["x"], SCHEMES["fp8-e4m3fn-tensor"], self.declared, keep_shape="ragged" in case.tags)
        reply = self.backend.request("amax", x)
        return Call.answering(case, {"amax": as_result(reply.value, (), np.float32)}, reply.side_effect)


class AmaxJudge(ArrayJudge):
    def cause(self, violation: Violation[Call], rerun: Any) -> Cause:
        return violation.call.inputs["cause"]

    def example(self, cause: Cause, violation: Violation[Call], rerun: Any) -> Example:
        call, x = violation.call, violation.call.inputs["x"]
        ends = {"shape": str(x.shape), "first": shown(x.flat[:2]), "last": shown(x.flat[-2:])}
        return Example(ends, {"amax": shown(call.outputs["amax"])}, {"amax": shown(call.expected["amax"])})


OPERATIONS = [Operation("amax", lambda declared: ["tensor"], examination(_cases, Maximum, AmaxJudge))]
