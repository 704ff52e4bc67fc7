"""What is concluded about one backend, operation and subject."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fpsim.harness.core.findings import Finding
from fpsim.harness.core.severity import EDGE, SEVERITIES

VERDICTS = ("exact", "lawful", "bounded", "fail", "error", "unsupported")


@dataclass
class Error:
    cause: str
    cases: list[str]
    excused: str | None = None


@dataclass
class Result:
    """`unchecked` counts declined cases by the reason, and `tested` the calls that bear on each law and tag.

    `covered` has the "dtypes" and "options" of the calls that were answered, and the largest size of each axis.
    """

    backend: str
    operation: str
    subject: str
    verdict: str = "unsupported"
    dialect: str | None = None
    checked: int = 0
    unchecked: dict[str, int] = field(default_factory=dict)
    tested: dict[str, int] = field(default_factory=dict)
    covered: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    observed: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    errors: list[Error] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.fails(EDGE)

    def fails(self, fail_on: str) -> bool:
        return any(finding.counts(fail_on) for finding in self.findings) or not all(e.excused for e in self.errors)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def decline(self, reason: str, count: int = 1) -> None:
        self.unchecked[reason] = self.unchecked.get(reason, 0) + count

    def cover(self, facts: Mapping[str, Any]) -> None:
        """A number is a size, and anything else a list of names."""
        for name, value in facts.items():
            if isinstance(value, int):
                self.covered[name] = max(self.covered.get(name, 0), value)
            elif value:
                self.covered[name] = list(dict.fromkeys([*self.covered.get(name, ()), *value]))

    def add_finding(self, finding: Finding) -> None:
        self.findings.append(replace(finding, backend=self.backend, operation=self.operation, subject=self.subject))
        self.findings.sort(key=lambda known: SEVERITIES.index(known.severity))

    def add_error(self, cause: str, cases: Sequence[str]) -> None:
        """Errors that differ only in their numbers are one."""
        for known in self.errors:
            if _without_numbers(known.cause) == _without_numbers(cause):
                known.cases += [case for case in cases if case not in known.cases]
                return
        self.errors.append(Error(cause, list(cases)))

    def settle(self, passing: str) -> None:
        """`passing` is the verdict if something was checked and nothing found."""
        if self.findings or self.errors:
            self.verdict = "fail" if self.findings else "error"
        elif self.checked:
            self.verdict = passing

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Result":
        findings, errors = [Finding(**f) for f in record["findings"]], [Error(**e) for e in record["errors"]]
        return replace(cls(**record), findings=findings, errors=errors)


def _without_numbers(text: str) -> str:
    return re.sub(r"[\d, ()]+", "", text)
