"""grouped_mm: each group is its own expert's product, whatever lies around it."""

from fpsim.harness.ops.check import Check, Operation
from fpsim.harness.ops.grouped.cases import grouped_products, subjects
from fpsim.harness.ops.grouped.conventions import DECLARATIONS
from fpsim.harness.ops.grouped.judge import GroupedJudge
from fpsim.harness.ops.grouped.source import GroupedProducts


def _examine(check: Check) -> None:
    source, judge = GroupedProducts(check.backend, check.subject), GroupedJudge(check.result, check.declared)
    check.run(grouped_products(check), source, judge)
    for cause, case in source.false_refusals():
        check.result.add_error(cause, [case])
    judge.conclude(source)


OPERATIONS = [Operation("grouped_mm", subjects, _examine, (*DECLARATIONS, "ACCUMULATOR_BITS"))]
