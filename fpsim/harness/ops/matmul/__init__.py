"""scaled_mm and dot: exact where every order of summation agrees, and inside a derived bound elsewhere."""

from fpsim.harness.ops.check import Check, Operation, examination
from fpsim.harness.ops.matmul import cases
from fpsim.harness.ops.matmul.dot_judge import DotJudge
from fpsim.harness.ops.matmul.judge import ProductJudge
from fpsim.harness.ops.matmul.source import Dots, Products, declared_bits


def _examine_products(check: Check) -> None:
    source, judge = Products(check.backend, check.subject), ProductJudge(check.result, declared_bits(check.declared))
    check.run(cases.products(check), source, judge)
    for cause, case in source.false_refusals():
        check.result.add_error(cause, [case])
    judge.conclude(source)


_DECLARATIONS = ("MATRIX_UNITS", "ACCUMULATOR_BITS")
OPERATIONS = [
    Operation("scaled_mm", cases.product_subjects, _examine_products, (*_DECLARATIONS, "MIXED_WIDTHS")),
    Operation("dot", cases.dot_subjects, examination(cases.dots, Dots, DotJudge), _DECLARATIONS),
]
