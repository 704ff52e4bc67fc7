"""The judge of dot products into a floating-point accumulator."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fpsim.golden.rows.dots.facts import DotFacts
from fpsim.golden.rows.ops import Dot
from fpsim.harness.core.bits import differing, values_of
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.exhibits import Example, shown
from fpsim.harness.core.findings import Cause
from fpsim.harness.core.judges import BFLOAT16_STEP, Explained, Judge, by_class, worst_first
from fpsim.harness.core.results import Result
from fpsim.harness.core.severity import LARGEST_ORDINARY, severity_of
from fpsim.harness.ops.matmul.diagnosis.dots import Sums
from fpsim.harness.ops.matmul.diagnosis.units import dot_causes
from fpsim.harness.ops.tables import shared_out
from fpsim.matmul import dot
from fpsim.records import get_format

# A scale's share of an ordinary block's size lies within the same bounds.
_ORDINARY_EXPONENTS = 2 * np.log2(LARGEST_ORDINARY)


def _options(call: Call) -> tuple:
    return tuple((name, v.shape[1:] if isinstance(v, np.ndarray) else v) for name, v in call.inputs.items())


class DotJudge(Judge[Call]):
    """A call's inputs are the arguments of `dot`, with a row of each array for each result."""

    def __init__(self, result: Result, op: Dot | None = None, *, total: bool = False) -> None:
        super().__init__(result, total=total)
        self.model: Callable[..., np.ndarray] = op.evaluate if op else dot
        self.flushes, self.pinned = bool(op and op.ftz), bool(op)

    def wrong(self, call: Call) -> np.ndarray:
        # A device's rows may all cancel, or all hold NaN.
        got, expected = call.outputs["out"], call.expected["out"]
        wrong = differing(got, expected, zeros_intended=True)
        if self.flushes and wrong.any():  # a flushed result may keep its sign, or lose it
            return wrong & ((got != 0) | (expected != 0) | ~DotFacts(call.inputs).tiny)
        return wrong

    def laws_tested_by(self, call: Call) -> Iterable[str]:
        return ["out"]

    def broken_by(self, call: Call) -> list[Violation[Call]]:
        return [Violation("out", call, wrong)] if (wrong := self.wrong(call)).any() else []

    def passing_verdict(self) -> str:
        return "exact" if self.pinned or any("unit" in call.inputs for call in self.calls) else "bounded"

    def severity(self, violation: Violation[Call]) -> str:
        call, wrong = violation.call, violation.wrong
        if not wrong.ndim:
            return super().severity(violation)
        facts, got, expected = DotFacts(call.inputs), values_of(call.outputs["out"]), values_of(call.expected["out"])
        extreme = facts.special | facts.huge | facts.tiny | (np.abs(facts.exponents) > _ORDINARY_EXPONENTS).any(axis=1)
        return severity_of(~extreme[wrong], (np.abs(got - expected) <= BFLOAT16_STEP * np.abs(expected))[wrong])

    def explain(self, violations: list[Violation[Call]], rerun: Any) -> Iterable[Explained]:
        """The plainest calls come first, so their options name the causes, unless later ones fail worse."""
        groups = defaultdict(list)
        for violation in violations:
            groups[_options(violation.call)].append(violation)
        explained: list[Explained] = []
        for options, group in groups.items():
            as_bad = [entry for entry in explained if worst_first(entry[1])[0].rank[0] <= worst_first(group)[0].rank[0]]
            if as_bad:
                as_bad[0][1].extend(group)
            else:
                explained += self._causes_in([call for call in self.calls if _options(call) == options], rerun)
        return by_class(explained)

    def _causes_in(self, calls: list[Call], rerun: Any) -> Iterator[Explained]:
        """From all the calls with the same options: rows that are right rule guesses out too."""
        arrays = [name for name, value in calls[0].inputs.items() if isinstance(value, np.ndarray)]
        arguments = calls[0].inputs | {name: np.concatenate([c.inputs[name] for c in calls]) for name in arrays}
        got, wrong = np.concatenate([c.outputs["out"] for c in calls]), np.concatenate(list(map(self.wrong, calls)))
        for cause, rows in dot_causes(rerun and rerun.backend, Sums(arguments, got, wrong, self.model)):
            if rows.any():
                yield cause, self._grade(shared_out(rows, calls, "out"))

    def example(self, cause: Cause, violation: Violation[Call], rerun: Any) -> Example:
        call, row = violation.call, violation.wrong.argmax()
        formats = {side: call.inputs[f"{side}_format"] for side in "ab"}
        formats |= {f"{side}_scales": call.inputs.get("scale_format") for side in "ab"}

        def part(name: str, value: Any) -> Any:
            fmt = formats.get(name)
            return shown(value[row], fmt and get_format(fmt)) if isinstance(value, np.ndarray) else str(value)

        got, expected = ({"out": shown(side["out"][row])} for side in (call.outputs, call.expected))
        return Example({name: part(name, value) for name, value in call.inputs.items()}, got, expected)
