"""Comparing, classifying and selecting."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fpsim.emulator.ieee import FLOATS, bits_of, value_of
from fpsim.emulator.instructions.bits import LOGIC
from fpsim.emulator.instructions.table import ANY, Run, elementwise, instruction
from fpsim.emulator.operands import PRED, join, several, split, storage
from fpsim.emulator.threads import Threads

_RELATION = r"(eq|ne|lt|le|gt|ge|lo|ls|hi|hs|num|nan)(u)?(?:\.(and|or|xor))?(\.ftz)?"
_COMPARED = r"([bsu](?:16|32|64)|f64|f32|b?f16(?:x2)?)"
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def _outcomes(name: str, unordered: str | None, flush: str | None, kind: str) -> Callable[..., list[np.ndarray]]:
    """A function that compares two operands, and gives an outcome for each half of a pair."""
    name, scalar, dtype = _UNSIGNED.get(name, name), kind.removesuffix("x2"), storage(kind)

    def compare(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if scalar not in FLOATS:
            return getattr(operator, name)(a, b)
        a, b = value_of(a, scalar, flush), value_of(b, scalar, flush)
        nan = np.isnan(a) | np.isnan(b)
        if name in ("nan", "num"):
            return nan if name == "nan" else ~nan
        holds = getattr(operator, name)(a, b)
        return holds | nan if unordered else holds & ~nan

    def outcomes(threads: Threads, left: Any, right: Any) -> list[np.ndarray]:
        a, b = threads.read(left, dtype), threads.read(right, dtype)
        return [compare(a, b)] if scalar == kind else list(map(compare, split(a, 2), split(b, 2)))

    return outcomes


@instruction(rf"setp\.{_RELATION}\.{_COMPARED}")
def _set_predicate(name: str, unordered: str | None, logic: str | None, flush: str | None, kind: str) -> Run:
    """A second result gets the upper half's outcome, or else the opposite of the first."""
    compare = _outcomes(name, unordered, flush, kind)

    def run(threads: Threads, results: Any, a: Any, b: Any, c: Any = None) -> None:
        outcomes = compare(threads, a, b)
        if len(outcomes) < len(several(results)):
            outcomes.append(~outcomes[0])
        if logic:
            outcomes = [LOGIC[logic](outcome, threads.read(c, PRED)) for outcome in outcomes]
        for register, outcome in zip(several(results), outcomes, strict=True):
            threads.write(register, outcome)

    return run


@instruction(rf"set\.{_RELATION}\.([su](?:16|32)|f32|b?f16(?:x2)?)\.{_COMPARED}")
def _set(name: str, unordered: str | None, logic: str | None, flush: str | None, to: str, kind: str) -> Run:
    """True is 1.0 in a float, and all ones in an integer."""
    compare, scalar = _outcomes(name, unordered, flush, kind), to.removesuffix("x2")
    if scalar in FLOATS:
        true = bits_of(np.ones(1), scalar)
    else:
        true = ~np.zeros(1, storage("b16" if kind.endswith("x2") else f"b{to[1:]}"))

    def run(threads: Threads, result: Any, a: Any, b: Any, c: Any = None) -> None:
        outcomes = compare(threads, a, b)
        if logic:
            outcomes = [LOGIC[logic](outcome, threads.read(c, PRED)) for outcome in outcomes]
        threads.write(result, join([true * outcome for outcome in outcomes]))

    return run


@instruction(r"testp\.(finite|infinite|number|notanumber|normal|subnormal)\.(f32|f64)")
def _classify(name: str, kind: str) -> Run:
    least = np.finfo(FLOATS[kind]).smallest_normal
    tests: dict[str, Callable[..., np.ndarray]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: ~np.isnan(x),
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ((np.abs(x) >= least) | (x == 0)),  # the ISA counts zeros as normal
        "subnormal": lambda x: (np.abs(x) < least) & (x != 0),
    }
    return elementwise(lambda a: tests[name](value_of(a, kind)), kind)


@instruction(rf"selp\.{ANY}")
def _select(kind: str) -> Run:
    # By arithmetic, since np.where mispredicts a branch for every other lane.
    return elementwise(lambda a, b, first: b ^ (a ^ b) * first, kind, kind, "pred")
