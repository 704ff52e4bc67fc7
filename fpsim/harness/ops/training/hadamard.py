"""hadamard. Others may sum in another order, so they get only the cases in which nothing rounds."""

from collections.abc import Iterator
from math import lcm
from typing import Any

from fpsim.golden.store import shipped
from fpsim.golden.values import integers
from fpsim.gradients import hadamard
from fpsim.harness.core.bits import as_result
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.findings import Cause
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.training.sums import SumJudge, pattern
from fpsim.harness.sources.fitting import require_dtype
from fpsim.harness.sources.live import LiveSource

# Several blocks each way, of whole numbers so small that bfloat16 holds every partial sum.
BLOCKS_SHAPE, LARGEST_WHOLE = (96, 192), 7


def cases(check: Check) -> Iterator[Call]:
    for case in sorted(shipped().cases("hadamard", check.subject), key=lambda case: case.domain):
        if case.domain == "core" or check.declared.total:
            yield check.golden(case, {}, case.variants[0].outputs)
    shape = tuple(lcm(side, multiple) for side, multiple in zip(BLOCKS_SHAPE, check.declared.multiple_of, strict=True))
    x = integers("hadamard", -LARGEST_WHOLE, LARGEST_WHOLE, shape).astype(check.declared.plainest_dtype)
    yield check.case("blocks", {"x": x}, expected={"values": hadamard(x)})


class Transform(LiveSource[Call]):
    def __call__(self, case: Call) -> Call:
        require_dtype(self.declared, case.inputs["x"].dtype)
        reply, expected = self.backend.request("hadamard", case.inputs["x"]), case.expected["values"]
        return Call.answering(
            case, {"values": as_result(reply.value, expected.shape, expected.dtype)}, reply.side_effect
        )


class HadamardJudge(SumJudge):
    def cause(self, violation: Violation[Call], rerun: Any) -> Cause:
        if "edge" in violation.call.tags:
            return Cause("operation-order", "The matrix is right, but the transform's sums round otherwise.")
        got, expected = violation.call.outputs["values"], violation.call.expected["values"]
        otherwise = "has other signs or another order" if (abs(got) == abs(expected)).all() else "is wrong"
        return Cause("gradient", f"The Hadamard transform {pattern(got, expected) or otherwise}.")
