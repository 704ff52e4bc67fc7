"""blockwise_linear: the layer stores and multiplies in the FP8 type that it is given."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fpsim.golden.cases.summable import linear_inputs
from fpsim.golden.store import shipped
from fpsim.gradients import blockwise_linear
from fpsim.harness.core.bits import as_result, same, values_of
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.errors import BackendError, Raised
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.hypotheses.patterns import LOW_BITS, constant_ratio
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.training.sums import SumJudge
from fpsim.harness.sources.fitting import fit, require_dtype
from fpsim.harness.sources.live import LiveSource
from fpsim.records import get_format
from fpsim.records.formats import E4M3FN, LIBRARY_NAMES
from fpsim.records.operands import FP8_OUTPUTS
from fpsim.records.training import blockwise_recipes

# The factors that fn for fnuz, or the reverse, gives in one operand or in both.
BIAS_FACTORS = (0.25, 0.5, 2, 4)


def cases(check: Check) -> Iterator[Call]:
    inputs = linear_inputs(*blockwise_recipes(check.subject), (3, 256), 256, check.declared.plainest_dtype)
    del inputs["grad_output"]
    output, stored = blockwise_linear(dtype=check.subject, **inputs)
    yield check.case("tiles", inputs, expected={"weight": stored.view(np.uint8), "output": output})
    for case in shipped().cases("blockwise_linear", check.subject):
        yield check.golden(case, {}, {name: case.variants[0].outputs[name] for name in ("weight", "output")})


class BlockwiseLayer(LiveSource[Call]):
    """A layer that takes e4m3fn and raises on the subject has the output "refusal", and no others."""

    def __call__(self, case: Call) -> Call:
        try:
            return self._ask(case, self.subject)
        except Raised as error:
            if self.subject == E4M3FN.name:
                raise
            self._ask(case, E4M3FN.name)
            return Call.answering(case, {"refusal": str(error), "weight": None})

    def _ask(self, case: Call, dtype: str) -> Call:
        x, weight = case.inputs["x"], case.inputs["weight"]
        require_dtype(self.declared, x.dtype)
        fit(weight, blockwise_recipes(dtype)[1].scheme, self.declared, keep_shape=True)
        reply = self.backend.request("blockwise_linear", x, weight, dtype, bias=case.inputs["bias"])
        if not isinstance(reply.value, tuple | list) or len(reply.value) != 2:
            raise BackendError(f"returned {type(reply.value).__name__}, not the output and the stored weight")
        output, stored = as_result(reply.value[0], (len(x), len(weight)), x.dtype), np.asarray(reply.value[1])
        if stored.dtype.name == LIBRARY_NAMES[get_format(dtype)]:
            stored = stored.view(np.uint8)
        return Call.answering(case, {"output": output, "weight": stored}, reply.side_effect)


class BlockwiseJudge(SumJudge):
    def cause(self, violation: Violation[Call], rerun: Any) -> Cause:
        call, fmt = violation.call, self.result.subject
        if "refusal" in call.outputs:
            return Cause("wrong-format", f"The layer takes e4m3fn but refuses {fmt}: it {call.outputs['refusal']}")
        return _stored_cause(call, fmt) if violation.law == "weight" else _output_cause(call, fmt)


def _stored_cause(call: Call, fmt: str) -> Cause:
    stored, ignored = call.outputs["weight"], f"The FP8 dtype is ignored: asked for {fmt}, the layer stores"
    if stored.dtype != np.uint8:
        return Cause("wrong-format", f"{ignored} {stored.dtype}.")
    for other in FP8_OUTPUTS.values():
        if same(stored, blockwise_linear(dtype=other, **call.inputs)[1].view(np.uint8)):
            return Cause("wrong-format", f"{ignored} {other} codes.")
    return unclassified("The stored weight is not the 128x128 quantization")


def _output_cause(call: Call, fmt: str) -> Cause:
    got, right, bias = map(values_of, (call.outputs["output"], call.expected["output"], call.inputs["bias"]))
    if np.allclose(got, right - bias, rtol=LOW_BITS, atol=0.5):  # the bias is whole numbers
        return Cause("epilogue", "The layer's output lacks its bias.")
    ratio = constant_ratio((got - bias) / (right - bias), 4 * LOW_BITS)
    if ratio and np.isclose(ratio, BIAS_FACTORS, rtol=4 * LOW_BITS).any():
        return Cause(
            "wrong-format", f"Products are {ratio:.2g} times the right ones, as when {fmt} is read with another bias."
        )
    return unclassified("The weight is stored right but the output is wrong")
