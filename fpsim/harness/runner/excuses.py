"""An implementer's expected failures. They are strict: an entry that excuses nothing fails the run."""

import tomllib
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fpsim.golden.rows.ids import SHAPES
from fpsim.harness.core.findings import FAULT_CLASSES, Finding
from fpsim.harness.core.results import Error, Result
from fpsim.harness.core.severity import MAJOR, SEVERITIES
from fpsim.harness.ops import operations
from fpsim.harness.ops.check import matches, may_match
from fpsim.harness.sources.declarations import Pins
from fpsim.records.names import choose, unknown_name

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
_KEYS = ("case", "fault", "severity", "backend", "reason")


@dataclass(frozen=True)
class Excuse:
    """Excuses each finding of class `fault` that `case` shows at its worst, and that is no worse than `severity`.

    Without `fault` it excuses errors too, in the cases that it names and no others.
    """

    source: str
    reason: str
    case: str = "*"
    fault: str | None = None
    severity: str = MAJOR
    backend: str = "*"

    @property
    def stale(self) -> str:
        what = " in ".join(filter(None, (self.fault, self.case if self.case != "*" else None)))
        return f"{self.source} expects {what}, which does not fail, or is part of something worse; remove the entry"

    def names(self, backend: str) -> bool:
        return backend == self.backend or fnmatchcase(backend, self.backend)

    def concerns(self, result: Result) -> bool:
        return self.names(result.backend) and may_match(self.case, result.operation, result.subject)

    def covers(self, backend: str, problem: Finding | Error) -> bool:
        cases, fault, enough = problem.cases, None, all
        if isinstance(problem, Finding):
            if SEVERITIES.index(problem.severity) < SEVERITIES.index(self.severity):
                return False
            cases, fault = [case for case in cases if case not in problem.lesser_cases], problem.fault
            enough = any
        return self.names(backend) and self.fault in (None, fault) and enough(matches(self.case, c) for c in cases)

    def used_by(self, result: Result) -> bool:
        """An entry for a lesser case of a finding still says something true, if another entry excuses the whole."""
        excused = [replace(finding, lesser_cases=[]) for finding in result.findings if finding.excused]
        errors = [part for error in result.errors for part in _by_case(error)]
        problems: list[Finding | Error] = [*result.findings, *errors, *excused]
        return any(self.covers(result.backend, problem) for problem in problems)


def _by_case(error: Error) -> list[Error]:
    return [Error(error.cause, [case]) for case in error.cases]


def apply_excuses(excuses: list[Excuse], result: Result) -> None:
    def reason_for(problem: Finding | Error) -> str | None:
        return next((excuse.reason for excuse in excuses if excuse.covers(result.backend, problem)), None)

    for finding in result.findings:
        finding.excused = reason_for(finding)
    for error in result.errors:  # it has no severity to tell a special case from a plain one, so each needs an entry
        reasons = list(map(reason_for, _by_case(error)))
        error.excused = reasons[0] if reasons and all(reasons) else None


def stale_entries(excuses: list[Excuse], results: list[Result], pins: Pins, described: dict[str, Any]) -> list[str]:
    """A complaint about each entry that excuses nothing in a whole run. `described` has each backend's record."""
    ran = [result for result in results if result.operation != "load" and result.verdict != "unsupported"]
    bare = [result for result in ran if described[result.backend]["bare"]]

    def applies(excuse: Excuse) -> bool:
        if pins.recipes or pins.formats:
            # With chosen subjects, an entry may be about the others, unless the backend has no others.
            return any(map(excuse.concerns, bare if excuse.case == "*" else ran))
        return any(excuse.names(result.backend) for result in ran)

    return [excuse.stale for excuse in excuses if applies(excuse) and not any(map(excuse.used_by, ran))]


def read_excuses(path: Path, backend: str = "*") -> list[Excuse]:
    """`backend` is whose they are, where an entry does not say."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError("it is larger than 1 MiB")
        document = {key.lower(): value for key, value in tomllib.loads(path.read_text("utf-8-sig")).items()}
        if (version := document.pop("format_version", None)) not in (None, FORMAT_VERSION):
            raise ValueError(f"its format_version is {version!r}, and this release reads {FORMAT_VERSION}")
        entries = document.pop("expected", [])
        if document:
            raise unknown_name("key", next(iter(document)), ("format_version", "expected"))
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise ValueError("each entry starts with [[expected]], in double brackets")
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read expected failures from {path}: {getattr(error, 'strerror', error)}") from error
    return [_excuse(entry, f"{path}, entry {number}", backend) for number, entry in enumerate(entries, 1)]


def _excuse(entry: dict[str, Any], source: str, backend: str) -> Excuse:
    try:
        if not all(isinstance(value, str) and value.strip() for value in entry.values()):
            raise ValueError("every value must be a quoted string, and not empty")
        fields = {choose("key", key, _KEYS): value.strip() for key, value in entry.items()}
        if "reason" not in fields or not fields.keys() & {"case", "fault"}:
            raise ValueError("an entry needs a reason, and a case or a fault")
        if "fault" in fields:
            fields["fault"] = choose("fault class", fields["fault"], FAULT_CLASSES)
        if "severity" in fields:
            fields["severity"] = choose("severity", fields["severity"], SEVERITIES)
        start = fields.get("case", "*").split("/")[0]
        if not any(matches(start, name) for name in (*operations(), *SHAPES)):
            raise unknown_name("operation", start, operations())
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error
    return Excuse(source, **{"backend": backend} | fields)
