"""An implementer's expected failures. They are strict: an entry that excuses nothing fails the run."""

import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fpsim.harness.check import matches, may_match, operations
from fpsim.harness.results import FAULT_CLASSES, Result
from fpsim.records.names import choose, unknown_name

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
_KEYS = ("case", "fault", "backend", "reason")


@dataclass(frozen=True)
class Excuse:
    """Excuses each finding of class `fault` that `case` shows. Without `fault` it excuses errors too."""

    source: str
    reason: str
    case: str = "*"
    fault: str | None = None
    backend: str = "*"

    def names(self, backend: str) -> bool:
        return backend == self.backend or fnmatchcase(backend, self.backend)

    def concerns(self, result: Result) -> bool:
        return self.names(result.backend) and may_match(self.case, result.operation, result.subject)

    def covers(self, backend: str, fault: str | None, cases: list[str]) -> bool:
        return self.names(backend) and self.fault in (None, fault) and any(matches(self.case, c) for c in cases)

    def used_by(self, result: Result) -> bool:
        problems = [(f.fault, f.cases) for f in result.findings] + [(None, e.cases) for e in result.errors]  # type: ignore[operator]
        return any(self.covers(result.backend, fault, cases) for fault, cases in problems)


def apply_excuses(excuses: list[Excuse], result: Result) -> None:
    def reason(fault: str | None, cases: list[str]) -> str | None:
        return next((excuse.reason for excuse in excuses if excuse.covers(result.backend, fault, cases)), None)

    for finding in result.findings:
        finding.excused = reason(finding.fault, finding.cases)
    for error in result.errors:
        error.excused = reason(None, error.cases)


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
        start = fields.get("case", "*").split("/")[0]
        if not any(matches(start, name) for name in operations()):
            raise unknown_name("operation", start, operations())
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error
    return Excuse(source, **{"backend": backend} | fields)
