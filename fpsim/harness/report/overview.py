"""A results document arranged for reading: a row for each backend, and one entry for each cause."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from fpsim.harness.core.severity import MAJOR, MINOR, SEVERITIES
from fpsim.harness.report.document import Record, Tested, by_backend
from fpsim.harness.report.policies import NAN, OVERFLOW, policy
from fpsim.records.dialect_notes import split_recipe

# These have a column each, and the rest share one.
_OPERATIONS = ("load", "encode", "decode", "quantize", "dequantize", "scaled_mm")
_WORST_FIRST = ("fail", "error", "lawful", "bounded", "exact", "unsupported")


@dataclass(frozen=True)
class Cell:
    """The worst verdict among an operation's subjects, and how many of those that ran have it."""

    verdict: str
    count: int
    total: int
    faults: tuple[str, ...]
    expected: bool
    severity: str = ""  # of the worst finding; results from before there were severities have none

    @property
    def share(self) -> str:
        return "" if self.count == self.total else f"{self.count} of {self.total}"


@dataclass(frozen=True)
class Cause:
    """Findings of one backend that say the same thing about several subjects."""

    anchor: str
    findings: list[Record]


def is_expected(verdict: Record) -> bool:
    problems = verdict["findings"] + verdict["errors"]
    return bool(problems) and all(problem.get("excused") for problem in problems)


def grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """The distinct second items of each first item, in order."""
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for key, item in pairs:
        groups[key][item] = None
    return {key: list(items) for key, items in groups.items()}


class Row:
    def __init__(self, tested: Tested, anchor: str) -> None:
        self.tested, self.anchor, self.name = tested, anchor, tested.name
        self.verdicts = sorted(tested.verdicts.values(), key=lambda verdict: _position(verdict["operation"]))
        operations = dict.fromkeys(verdict["operation"] for verdict in self.verdicts)
        self.cells = {name: _cell([v for v in self.verdicts if v["operation"] == name]) for name in operations}
        self.versions = ", ".join(f"{name} {version}" for name, version in tested.backend["versions"].items())
        self.errors = [error for verdict in self.verdicts for error in verdict["errors"]]
        self.notes = grouped((note, verdict["subject"]) for verdict in self.verdicts for note in verdict["notes"])

        alike = defaultdict(list)
        findings = [finding for verdict in self.verdicts for finding in verdict["findings"]]
        for finding in sorted(findings, key=lambda finding: SEVERITIES.index(finding.get("severity") or MAJOR)):
            # One reason in an expected-failure file is one bug, though the sentences quote different numbers.
            alike[finding["operation"], finding["fault"], finding.get("excused") or finding["sentence"]].append(finding)
        self.causes = [Cause(f"{anchor}-{number}", same) for number, same in enumerate(alike.values(), 1)]

    @property
    def others(self) -> list[tuple[Cell, list[str]]]:
        """The operations without a column, grouped by their verdict."""
        groups = defaultdict(list)
        for name, cell in self.cells.items():
            if name not in _OPERATIONS:
                groups[replace(cell, count=0, total=0)].append(name)
        return list(groups.items())

    @property
    def on_ordinary_data(self) -> tuple[str, str]:
        """A verdict to colour it by, and the answer in a word or two."""
        cells = [cell for cell in self.cells.values() if cell.verdict != "unsupported"]
        severities = {cell.severity for cell in cells if cell.faults}
        if MAJOR in severities:
            return "fail", "wrong"
        # A run may be narrowed to special cases. Older files do not say what was tested.
        tested = [verdict.get("tested") or {"ordinary": 1} for verdict in self.verdicts if verdict["checked"]]
        saw_none = tested and not any("ordinary" in tags for tags in tested)
        if not cells or "" in severities or self.errors or saw_none:
            return "unsupported", "not known"
        return ("known", "off by a code") if MINOR in severities else ("exact", "right")

    @property
    def dialects(self) -> dict[str, list[str]]:
        """By family of schemes."""
        quantizers = [v for v in self.verdicts if v["operation"] == "quantize" and v.get("dialect")]
        return grouped(split_recipe(verdict["dialect"])[:2] for verdict in quantizers)

    def policies(self, operation: str) -> dict[str, dict[str, list[str]]]:
        """For overflow and for NaN: each behaviour seen, with the subjects that show it."""
        seen = [(policy(v), v["subject"]) for v in self.verdicts if v["operation"] == operation]
        return {key: grouped((p[key], subject) for p, subject in seen if key in p) for key in (OVERFLOW, NAN)}


class Overview:
    def __init__(self, document: Record) -> None:
        self.created = document["created"]
        self.rows = [Row(tested, f"backend-{number}") for number, tested in enumerate(by_backend(document), 1)]
        self.operations = [name for name in _OPERATIONS if any(name in row.cells for row in self.rows)]
        self.has_others = any(row.others for row in self.rows)
        self.checked = sum(verdict["checked"] for verdict in document["verdicts"])
        self.causes = [cause for row in self.rows for cause in row.causes]
        self.errors = sum(len(row.errors) for row in self.rows)
        self.unexpected = sum(not cause.findings[0].get("excused") for cause in self.causes)
        self.runs = grouped((_run_in_words(row.tested.run), row.name) for row in self.rows)
        self.same_vectors = len({row.tested.run["vectors"]["sha256"] for row in self.rows}) <= 1

    def with_policies(self, operation: str) -> list[Row]:
        return [row for row in self.rows if any(row.policies(operation).values())]

    @property
    def dialect_notes(self) -> list[tuple[str, str, str, list[str]]]:
        """Each dialect that was met: its family, its name, what sets it apart, and who speaks it."""
        speakers: dict[tuple[str, str, str], dict[str, None]] = defaultdict(dict)
        for row in self.rows:
            for verdict in row.verdicts:
                if verdict["operation"] == "quantize" and verdict.get("dialect"):
                    speakers[split_recipe(verdict["dialect"])][row.name] = None
        return [(*dialect, list(names)) for dialect, names in sorted(speakers.items())]


def _position(operation: str) -> tuple[int, str]:
    return _OPERATIONS.index(operation) if operation in _OPERATIONS else len(_OPERATIONS), operation


def _cell(verdicts: list[Record]) -> Cell:
    ran = [verdict for verdict in verdicts if verdict["verdict"] != "unsupported"] or verdicts
    counts = Counter(verdict["verdict"] for verdict in ran)
    worst = min(counts, key=_WORST_FIRST.index)
    faults = dict.fromkeys(finding["fault"] for verdict in ran for finding in verdict["findings"])
    failing = [verdict for verdict in ran if verdict["findings"] or verdict["errors"]]
    severities = [finding.get("severity") for verdict in ran for finding in verdict["findings"]]
    severity = min(severities, key=SEVERITIES.index) if severities and all(severities) else ""
    return Cell(
        worst, counts[worst], len(ran), tuple(faults), bool(failing) and all(map(is_expected, failing)), severity
    )


def _run_in_words(run: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"{run['created'][:10]}, {run['device']}, {versions}, vectors {run['vectors']['sha256'][:12]}"
