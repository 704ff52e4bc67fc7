"""The quantize judge, with a law that only a fake quantizer can break: its values are codes times scales."""

import numpy as np

from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.hypotheses import first_fit
from fpsim.harness.ops.fake_quantize.call import FakeQuantization
from fpsim.harness.ops.fake_quantize.diagnosis import reproduces, wrong_formulas
from fpsim.harness.ops.quantize.call import Quantization, dialects_like
from fpsim.harness.ops.quantize.diagnosis import Diagnosis, Violations
from fpsim.harness.ops.quantize.judge import QuantizeJudge
from fpsim.harness.ops.quantize.laws import LAWS

REPRESENTABLE = "representable"


class FakeDiagnosis(Diagnosis):
    def by_stage(self, core: Violations, evidence: list[Quantization]) -> Cause:
        calls = [call for call in evidence if isinstance(call, FakeQuantization)]
        if not any(violation.law in (*LAWS, REPRESENTABLE) for violation in core):
            return super().by_stage(core, evidence)
        if all(np.array_equal(call.returned, call.x) for call in calls):
            return Cause("rounding", "Nothing is rounded: the input is returned as it is.")
        for dialect in dict.fromkeys([self.dialect, *dialects_like(calls[0].recipe)]):
            if cause := first_fit(wrong_formulas(dialect), lambda formula: reproduces(formula, calls)):
                return cause
        if any((call.off_grid & call.spread(call.judged)).any() for call in calls):
            return unclassified("The values are not codes times a scale that the recipe can store")
        cause = super().by_stage(core, evidence)
        if cause.topic == "ties":
            return cause
        return Cause(cause.fault, f"Read back as codes and scales, the values show this. {cause.sentence}", cause.topic)


class FakeJudge(QuantizeJudge):
    diagnosis = FakeDiagnosis

    def broken_alone(self, call: Quantization) -> dict[str, np.ndarray]:
        assert isinstance(call, FakeQuantization)
        return super().broken_alone(call) | {REPRESENTABLE: call.off_grid & call.spread(call.judged)}
