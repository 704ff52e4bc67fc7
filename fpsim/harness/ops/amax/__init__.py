"""amax: the largest finite magnitude, wherever it lies."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from fpsim.golden.cases.amax import LARGEST, amax_cases
from fpsim.golden.cases.sizes import CAST_SHAPES, repeated
from fpsim.golden.values import bell
from fpsim.harness.core.bits import as_result, values_of
from fpsim.harness.core.calls import LARGE, Call, Violation
from fpsim.harness.core.exhibits import Example, shown
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.core.judges import ArrayJudge
from fpsim.harness.ops.check import Check, Operation, examination
from fpsim.harness.sources.fitting import fit
from fpsim.harness.sources.live import LiveSource
from fpsim.quantizer import amax
from fpsim.records import SCHEMES


def _cases(check: Check) -> Iterator[Call]:
    for case in amax_cases():
        yield check.golden(case, {"cause": Cause(case.catches, case.why)}, {"amax": amax(case.inputs["x"])})
    for name, shape in check.large_shapes(CAST_SHAPES):
        for where, place in (("first", 0), ("middle", prod(shape) * 5 // 9), ("last", -1)):
            x = repeated(bell("amax", (1021,)), shape).astype(check.declared.plainest_dtype)
            x.flat[place] = -LARGEST
            missed = Cause("amax-window", f"In shape {list(shape)}, a maximum among the {where} elements is missed.")
            inputs = {"x": x, "cause": missed}
            yield check.case(f"{name}-{where}", inputs, LARGE, expected={"amax": amax(x)})


class Maximum(LiveSource[Call]):
    def __call__(self, case: Call) -> Call:
        x = fit(case.inputs["x"], SCHEMES["fp8-e4m3fn-tensor"], self.declared, keep_shape="ragged" in case.tags)
        reply = self.backend.request("amax", x)
        return Call.answering(case, {"amax": as_result(reply.value, (), np.float32)}, reply.side_effect)


class AmaxJudge(ArrayJudge):
    def cause(self, violation: Violation[Call], rerun: Any) -> Cause:
        """A case's cause holds only if the answer is the magnitude of some other element, NaN included."""
        call = violation.call
        got, magnitudes = np.abs(values_of(call.outputs["amax"])), np.abs(values_of(call.inputs["x"]))
        among = np.isnan(magnitudes).any() if np.isnan(got) else np.isin(got, magnitudes)
        is_another = among and got != call.expected["amax"]
        return call.inputs["cause"] if is_another else unclassified("The result is not the largest finite magnitude")

    def example(self, cause: Cause, violation: Violation[Call], rerun: Any) -> Example:
        call, x = violation.call, violation.call.inputs["x"]
        ends = {"shape": str(x.shape), "first": shown(x.flat[:2]), "last": shown(x.flat[-2:])}
        return Example(ends, {"amax": shown(call.outputs["amax"])}, {"amax": shown(call.expected["amax"])})


OPERATIONS = [Operation("amax", lambda declared: ["tensor"], examination(_cases, Maximum, AmaxJudge))]
