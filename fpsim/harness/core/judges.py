"""A judge takes the calls of one operation and subject, from any source, and concludes from them all."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from math import prod
from typing import Any, Generic

import numpy as np

from fpsim.harness.core.bits import differing, is_alike, values_of
from fpsim.harness.core.calls import BULK, C, Call, Rerun, Violation, tags
from fpsim.harness.core.exhibits import Example, shown
from fpsim.harness.core.findings import Cause, Finding, finding, unclassified
from fpsim.harness.core.results import Result
from fpsim.harness.core.severity import EDGE, MAJOR, MINOR, SEVERITIES, worst

# Diagnosis needs a few large failures, not a whole checkpoint in memory.
KEPT_ELEMENTS = 1 << 21
SHOWN_ELEMENTS = 16
BFLOAT16_STEP = 2.0**-7

# The inputs that a statement of coverage names, each in its words.
_OPTIONS = dict.fromkeys(("rounding", "overflow", "unit"), "{}") | {
    "dtype": "{} output",
    "output_dtype": "{} output",
    "global_scale": "a caller's global scale",
    "view": "views",
    "swizzle": "swizzled scales",
    "padding": "dirty padding",
    "bias": "bias",
    "c": "an addend",
}

# A cause, with the violations that it accounts for.
Explained = tuple[Cause, list[Violation]]


class Judge(ABC, Generic[C]):
    """`total` holds the answers to the simulator's bits on edge cases too."""

    def __init__(self, result: Result, *, total: bool = False) -> None:
        self.result, self.total = result, total
        self.calls: list[C] = []
        self.violations: list[Violation[C]] = []
        self._room = KEPT_ELEMENTS

    @abstractmethod
    def broken_by(self, call: C) -> list[Violation[C]]:
        """The laws that one call breaks. It leaves no trace, so a diagnosis may use it on its experiments."""

    @abstractmethod
    def explain(self, violations: list[Violation[C]], rerun: Any) -> Iterable[Explained]:
        """The violations, sorted by cause. `rerun` is None if there are only the recorded calls."""

    @abstractmethod
    def example(self, cause: Cause, violation: Violation[C], rerun: Any) -> Example:
        """What to print of a violation."""

    def laws_tested_by(self, call: C) -> Iterable[str]:
        """Those that this call could have broken."""
        return ()

    def is_ordinary(self, call: C) -> bool:
        """Without one such call, a check has not passed."""
        return "edge" not in call.tags

    def coverage(self, call: C) -> dict[str, Any]:
        """For `Result.cover`: the dtype and the sizes of the first input, and the options."""
        first = next(iter(call.inputs.values()))
        shape, options = np.shape(getattr(first, "codes", first)) or (1,), call.inputs.keys() & _OPTIONS.keys()
        inputs = dict(call.inputs)
        if "dtype" in inputs and isinstance(values := call.outputs.get("values"), np.ndarray):
            inputs["dtype"] = values.dtype.name  # a bare function may answer in another than it was asked for
        return {
            "dtypes": [first.dtype.name] if isinstance(first, np.ndarray) and first.dtype != np.uint8 else [],
            "rows": prod(shape[:-1]),
            "columns": shape[-1],
            "options": [_OPTIONS[name].format(inputs[name]) for name in sorted(options) if inputs[name] is not None],
        }

    def severity(self, violation: Violation[C]) -> str:
        """The worst that it can be, unless the operation can measure it."""
        return EDGE if "edge" in violation.call.tags else MAJOR

    def is_everyday(self, violation: Violation[C]) -> bool:
        """Whether any user would meet it. If so, an excuse for a special case does not stretch to its cause."""
        return violation.call.is_plain

    def trigger(self, violations: list[Violation[C]], rerun: Any) -> Iterable[str]:
        """What the failing calls have in common, and others lack."""
        return ()

    def passing_verdict(self) -> str:
        return "exact"

    @np.errstate(all="ignore")  # wrong answers are full of NaN and infinity
    def add(self, call: C) -> list[Violation[C]]:
        found = self.broken_by(call)
        if call.side_effect:
            found.append(Violation("purity", call, detail=call.side_effect))
        self._grade(found)
        self.result.cover(self.coverage(call))
        for name in {*call.tags, *self.laws_tested_by(call), *tags(ordinary=self.is_ordinary(call))}:
            self.result.tested[name] = self.result.tested.get(name, 0) + 1
        if BULK not in call.tags or self._makes_room(call, found):
            self.calls.append(call)
            self.violations += found
        return found

    def _grade(self, violations: list[Violation[C]]) -> list[Violation[C]]:
        for violation in violations:
            violation.severity = violation.severity or self.severity(violation)
        return violations

    def _makes_room(self, call: C, found: list[Violation[C]]) -> bool:
        kept = {(v.law, v.severity) for v in self.violations if BULK in v.call.tags}
        if not ({(v.law, v.severity) for v in found} - kept or (found and call.size <= self._room)):
            return False
        self._room -= call.size
        return True

    @np.errstate(all="ignore")
    def conclude(self, rerun: Rerun[C] | None = None) -> Result:
        explained = list(self._causes(rerun))
        taken = {(violation.call, violation.law) for _, group in explained for violation in group}
        if left := [violation for violation in self.violations if (violation.call, violation.law) not in taken]:
            explained.append((unclassified("Answers are wrong"), left))
        for cause, violations in explained:
            self.result.add_finding(self._finding(cause, violations, rerun))
        self.result.settle(self.passing_verdict())
        return self.result

    def _finding(self, cause: Cause, violations: list[Violation[C]], rerun: Rerun[C] | None) -> Finding:
        """Shown on the worst of its violations, and among those on a plain one."""
        violations = worst_first(self._grade(violations))
        as_bad = [violation for violation in violations if violation.severity == violations[0].severity]
        foremost = {violation.call.case for violation in list(filter(self.is_everyday, as_bad)) or as_bad}
        return finding(
            cause,
            violations,
            self.example(cause, violations[0], rerun),
            severity=worst([violations[0].severity, cause.severity]),
            trigger=", ".join(self.trigger(violations, rerun)),
            lesser_cases=list(dict.fromkeys(v.call.case for v in violations if v.call.case not in foremost)),
        )

    def _causes(self, rerun: Rerun[C] | None) -> Iterable[Explained]:
        impure = [violation for violation in self.violations if violation.law == "purity"]
        others = [violation for violation in self.violations if violation.law != "purity"]
        state = Cause("state", f"{impure[0].detail}.") if impure else None
        if state and not all(violation.call.side_effect for violation in impure):
            # Once calls affect each other's answers, no other failure can be told apart from that.
            return [(state, impure + others)]
        explained = list(self.explain(others, rerun)) if others else []
        if state:  # arguments and answers are copied, so overwriting them spoils no evidence
            impure += [violation for cause, group in explained if cause.fault == "state" for violation in group]
            return [(state, impure), *(entry for entry in explained if entry[0].fault != "state")]
        return explained


def worst_first(violations: Iterable[Violation[C]]) -> list[Violation[C]]:
    """The first is the one that a finding shows, so its sentence must be true of that one."""
    return sorted(violations, key=lambda violation: violation.rank)


def by_class(explained: Iterable[Explained]) -> Iterable[Explained]:
    """One entry for each class, under the first cause of that class."""
    merged: dict[str, Explained] = {}
    for cause, violations in explained:
        merged.setdefault(cause.fault, (cause, []))[1].extend(violations)
    return merged.values()


class ArrayJudge(Judge[Call]):
    """For outputs that must be the `expected` arrays. A violation's law is the name of the first wrong output."""

    @abstractmethod
    def cause(self, violation: Violation[Call], rerun: Any) -> Cause: ...

    def wrong(self, call: Call, name: str) -> np.ndarray:
        """Of an output that has the right dtype and shape."""
        return differing(call.outputs[name], call.expected[name], zeros_intended=not call.expected[name].size)

    def laws_tested_by(self, call: Call) -> Iterable[str]:
        return call.expected

    def broken_by(self, call: Call) -> list[Violation[Call]]:
        for name, expected in call.expected.items():
            if not is_alike(call.outputs[name], expected):
                return [Violation(name, call)]
            if (wrong := self.wrong(call, name)).any():
                return [Violation(name, call, wrong)]
        return []

    def severity(self, violation: Violation[Call]) -> str:
        """Of the whole call, so that a slight error in the first output hides no worse one in a later."""
        call = violation.call
        if "edge" in call.tags or violation.law not in call.expected:
            return super().severity(violation)
        return MINOR if all(self.is_near(call, name) for name in call.expected) else MAJOR

    def is_near(self, call: Call, name: str) -> bool:
        """Whether each wrong number is within a step of bfloat16, or each wrong code within one."""
        if not is_alike(call.outputs[name], call.expected[name]):
            return False
        wrong = self.wrong(call, name)
        got, expected = (values_of(side[name])[wrong] for side in (call.outputs, call.expected))
        step = 1 if call.expected[name].dtype == np.uint8 else BFLOAT16_STEP * np.abs(expected)
        return bool((np.abs(got - expected) <= step).all())

    def explain(self, violations: list[Violation[Call]], rerun: Any) -> Iterable[Explained]:
        """The plainest cases come first, so the first failure names the cause, unless a later one is worse."""
        rank = SEVERITIES.index(violations[0].severity)
        worse = [violation for violation in violations if SEVERITIES.index(violation.severity) < rank]
        groups = filter(None, (worse, [violation for violation in violations if violation not in worse]))
        return by_class((self.cause(worst_first(group)[0], rerun), group) for group in groups)

    def example(self, cause: Cause, violation: Violation[Call], rerun: Any) -> Example:
        """The start of each input, and the output from its first wrong element on."""
        call, name, start = violation.call, violation.law, int(violation.wrong.argmax())
        given = {key: _part(value, 0) for key, value in call.inputs.items()}
        if name not in call.expected:
            return Example(given)
        got, expected = call.outputs[name], call.expected[name]
        if not is_alike(got, expected):
            return Example(given, {name: form_of(got)}, {name: form_of(expected)})
        return Example(given, {name: _part(got, start)}, {name: _part(expected, start)})


def _part(value: Any, start: int) -> Any:
    return shown(value.ravel()[start : start + SHOWN_ELEMENTS]) if isinstance(value, np.ndarray) else value


def form_of(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else str(value)
