"""Wrong arithmetic units."""

from collections.abc import Callable

import numpy as np

from fpsim.golden.rows.ids import parse_op
from fpsim.golden.rows.layout import Table
from fpsim.harness.ops.mutants import Mutant
from fpsim.harness.sources.rows.device import row_backend
from fpsim.records.policies import Flags

ADD, DIVIDE, FMA, CAST = "add/e3m2/flags", "div/e2m3/flags", "fma/e2m1", "convert/f32/e5m2/flags"


def _mutant(name: str, fault: str, listed: str, bug: str, answer: Callable[[Table], Table]) -> Mutant:
    op = parse_op(listed)
    return Mutant(name, fault, op.name, op.subject, bug, lambda _: row_backend([op], lambda _, table: answer(table)))


def _like(other: str) -> Callable[[Table], Table]:
    return parse_op(other).answer


def _unfused(table: Table) -> Table:
    return _like("add/e2m1")({"a": _like("mul/e2m1")(table)["out"], "b": table["c"]})


def _underflow_from_the_result(table: Table) -> Table:
    right = _like(CAST)(table)
    normal = right["out"] & 0x7C > 0
    return right | {"flags": np.where(normal, right["flags"] & (~Flags.UNDERFLOW).value, right["flags"])}


def _positive_zeros(table: Table) -> Table:
    right = _like(ADD)(table)
    return right | {"out": np.where(right["out"] == 0x20, 0, right["out"])}


MUTANTS = [
    _mutant("add-ties-away", "rounding", ADD, "Ties go away from zero.", _like(f"{ADD}/nearest-away")),
    _mutant("add-positive-zeros", "special-value", ADD, "-0 + -0 is +0.", _positive_zeros),
    _mutant("div-flushes", "subnormal", DIVIDE, "Subnormal results become zero.", _like(f"{DIVIDE}/ftz")),
    _mutant("fma-unfused", "double-rounding", FMA, "The product is rounded first.", _unfused),
    _mutant("convert-tiny-before", "flags", CAST, "Tininess is detected early.", _like(f"{CAST}-before")),
    _mutant("convert-misses-underflow", "flags", CAST, "A normal result never underflows.", _underflow_from_the_result),
]
LAWFUL = [_mutant("add-exact", "", ADD, "The reference, as a device.", _like(ADD))]
