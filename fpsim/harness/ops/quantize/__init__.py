"""quantize: the laws on every answer, and the bits of a dialect."""

from collections.abc import Callable, Iterable

from fpsim.harness.core.calls import Call
from fpsim.harness.ops.check import Check, Operation
from fpsim.harness.ops.quantize.cases import cases
from fpsim.harness.ops.quantize.judge import QuantizeJudge
from fpsim.harness.ops.quantize.observations import observe
from fpsim.harness.ops.quantize.source import Quantizer
from fpsim.records import Recipe

Cases = Callable[[Check, Recipe], Iterable[Call]]


def examine(check: Check, source: Quantizer, judge_type: type[QuantizeJudge], *more_cases: Cases) -> None:
    first_calls = source.learn_conventions()
    judge = judge_type(check.result, source.recipe, source.dialects(), total=check.declared.total)
    for call, error in first_calls:
        if check.wants(call.case):
            with check.attempt(call, hint=source.advice(call)):
                if error:
                    raise error
                judge.add(source.reread(call))
    for cases_of in (cases, *more_cases):
        check.run(cases_of(check, source.recipe), source, judge)
    if check.result.checked:
        check.result.notes += source.conventions
        observe(judge)
    judge.conclude(source)


def _examine(check: Check) -> None:
    examine(check, Quantizer(check.backend, check.subject), QuantizeJudge)


OPERATIONS = [Operation("quantize", lambda declared: declared.recipes, _examine)]
