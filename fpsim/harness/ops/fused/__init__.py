"""fused_quantize: a norm or an activation, then a quantizer. It is judged as a quantizer whose input is an interval."""

from fpsim.harness.ops.check import Check, Operation
from fpsim.harness.ops.fused.cases import cases
from fpsim.harness.ops.fused.judge import FusedJudge
from fpsim.harness.ops.fused.source import FusedKernel, subjects


def _examine(check: Check) -> None:
    source = FusedKernel(check.backend, check.subject)
    source.learn_conventions()
    judge = FusedJudge(check.result, source.chain)
    check.run(cases(check, source), source, judge)
    if check.result.checked:
        check.result.notes += source.conventions
    judge.conclude(source)


OPERATIONS = [Operation(FusedKernel.function, subjects, _examine, ("PRODUCERS", "FUSED_RECIPES", "CHAIN", "NORM_EPS"))]
