"""dequantize: codes and scales that are made directly, so that a fault cannot hide behind its twin in quantize."""

from fpsim.harness.ops.check import Check, Operation
from fpsim.harness.ops.dequantize.cases import cases
from fpsim.harness.ops.dequantize.judge import DequantizeJudge
from fpsim.harness.ops.dequantize.source import Dequantizer
from fpsim.harness.ops.quantize.source import reading_of


def _examine(check: Check) -> None:
    recipe, known = reading_of(check.backend, check.subject)
    if not known:
        check.result.note("the global scale multiplies (assumed; --global-scale pins it)")
    source, judge = Dequantizer(check.backend, check.subject), DequantizeJudge(check.result, total=check.declared.total)
    check.run(cases(check, recipe), source, judge)
    judge.conclude(source)


OPERATIONS = [Operation("dequantize", lambda declared: declared.recipes, _examine)]
