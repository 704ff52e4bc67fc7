"""The end of a run, for a terminal: findings first, then one table of verdicts."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from fpsim.harness.core.exhibits import Exhibit, abridged, listed
from fpsim.harness.core.findings import Finding
from fpsim.harness.core.results import VERDICTS, Result
from fpsim.harness.core.severity import EDGE, MAJOR, MINOR, SEVERITIES

# A line of text, with the colour or weight to write it in.
Line = tuple[str, str]

_ORDER = ("encode", "decode", "amax", "quantize", "dequantize")
_WHOM = {
    MAJOR: "ordinary input is badly wrong",
    MINOR: "ordinary input is off by one code at most",
    EDGE: "only non-finite or extreme input is affected",
}
SHOWN_REMARKS = 12
_NO_PASS = ("fail", "error", "unsupported")


def printable(text: object) -> str:
    """A backend's own text must not drive the terminal: control characters and lone surrogates are spelled out."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def one_line(text: object) -> str:
    return printable(text).replace("\n", "\\n")


def run_lines(
    backends: Iterable[dict[str, Any]], results: list[Result], width: int, fail_on: str = EDGE
) -> Iterator[Line]:
    yield from problem_lines(results, width)
    for backend in backends:
        yield from _backend_lines(backend, [result for result in results if result.backend == backend["name"]], width)
    if results:
        yield "", ""
        yield from _table_lines(results, width, fail_on)


def coverage_in_words(covered: dict[str, Any]) -> str:
    sizes = [
        f"{size} {axis}" if len(axis) > 1 else f"{axis} = {size}"
        for axis, size in covered.items()
        if isinstance(size, int)
    ]
    parts = [covered.get("dtypes", ()), [f"up to {', '.join(sizes)}"] if sizes else (), covered.get("options", ())]
    return "; ".join(", ".join(part) for part in parts if part)


def _wrapped(text: str, width: int, first: str = "  ", rest: str = "  ") -> list[str]:
    return textwrap.wrap(text, width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)


def _exhibit(label: str, exhibit: Exhibit) -> Iterator[str]:
    for name, item in exhibit.items():
        text = str(item)
        if isinstance(item, dict):
            text = f"{abridged(item['values'], 8)}  [{item['dtype']} {abridged(item['hex'], 8)}]"
        yield f"  {label:<9} {name} = {text}"
        label = ""


def finding_lines(finding: Finding, width: int = 100, also: Iterable[str] = ()) -> Iterator[Line]:
    yield f"{finding.fault}: {finding.backend}, {finding.operation} {finding.subject}", "red"
    yield from ((line, "bold") for line in _wrapped(finding.sentence, width))
    yield f"  severity  {finding.severity}: {_WHOM[finding.severity]}", ""
    if finding.trigger:
        yield from ((line, "") for line in _wrapped(finding.trigger, width, "  trigger   ", " " * 12))
    others = f" (and {len(finding.cases) - 1} more cases)" if len(finding.cases) > 1 else ""
    yield f"  case      {finding.case}{others}", ""
    if finding.place:
        yield f"  wrong     {finding.count} of {finding.total}, first at {finding.place}", ""
    for label in ("input", "got", "expected"):
        yield from ((line, "") for line in _exhibit(label, getattr(finding, label)))
    if subjects := listed(also):
        yield f"  also in   {subjects}", ""
    if finding.replay:
        yield f"  replay    {finding.replay}", ""


def problem_lines(results: list[Result], width: int) -> Iterator[Line]:
    """One entry a cause, however many subjects show it, and the worst first."""
    findings: dict[tuple, list[Finding]] = defaultdict(list)
    errors: dict[tuple, list[str]] = defaultdict(list)
    for result in results:
        seen: Counter[str] = Counter()
        for finding in result.findings:
            seen[finding.fault] += 1
            cause = (finding.severity, finding.fault, finding.excused, seen[finding.fault])
            findings[result.backend, result.operation, cause].append(finding)
        for error in result.errors:
            errors[result.backend, error.cause, error.excused] += error.cases
    for same in sorted(findings.values(), key=lambda same: (bool(same[0].excused), SEVERITIES.index(same[0].severity))):
        if (shown := same[0]).excused:
            where = f"{shown.backend}, {shown.operation} {listed(finding.subject for finding in same)}"
            heading = f"expected {shown.fault} ({shown.severity}): {where}: {shown.excused}"
            yield from ((line, "yellow") for line in _wrapped(heading, width, ""))
        else:
            yield from finding_lines(same[0], width, (finding.subject for finding in same[1:]))
        yield "", ""
    for (backend, cause, excused), cases in errors.items():
        yield f"{'expected ' if excused else ''}error: {backend}", "yellow" if excused else "red"
        first, *frames = cause.split("\n")
        yield from ((line, "bold") for line in _wrapped(first + (f" (expected: {excused})" if excused else ""), width))
        yield from ((f"  {line}".rstrip(), "") for line in frames)
        yield from ((line, "") for line in _wrapped(listed(cases, 2), width, "  in        ", " " * 12))
        yield "", ""


def _backend_lines(backend: dict[str, Any], results: list[Result], width: int) -> Iterator[Line]:
    versions = "".join(f", {name} {version}" for name, version in backend["versions"].items())
    heading = f"skipped, {backend['skipped']}" if "skipped" in backend else backend["device"] + versions
    yield f"{backend['name']}: {heading}", "bold"
    notes = defaultdict(list)
    unchecked: Counter[str] = Counter()
    for result in results:
        unchecked.update(result.unchecked)
        for note in result.notes:
            notes[note].append(result.subject)
    remarks = [f"{listed(subjects, 2)}: {note}" for note, subjects in notes.items()]
    remarks += [
        f"unchecked, {count} {'cases' if count > 1 else 'case'}: {why}" for why, count in unchecked.most_common()
    ]
    if len(remarks) > SHOWN_REMARKS:
        remarks[SHOWN_REMARKS:] = [f"and {len(remarks) - SHOWN_REMARKS} more remarks, which --report keeps"]
    for remark in [*_coverage_lines(results), *backend["conventions"], *remarks]:
        yield from ((line, "") for line in _wrapped(remark, width, "  ", "    "))


def _coverage_lines(results: list[Result]) -> Iterator[str]:
    """For each operation, over all its subjects."""
    pooled: dict[str, Result] = {}
    for result in results:
        if result.covered:
            pooled.setdefault(result.operation, Result("", "", "")).cover(result.covered)
    return (f"{operation} covered {coverage_in_words(whole.covered)}" for operation, whole in pooled.items())


def _subject_label(result: Result) -> str:
    identified = result.dialect and result.dialect != result.subject
    return f"{result.subject} (is {result.dialect})" if identified else result.subject


def _table_lines(results: list[Result], width: int, fail_on: str) -> Iterator[Line]:
    """Subjects with the same verdict share a row. One that was identified, failed or erred is always named."""
    groups = defaultdict(list)
    backends = list(dict.fromkeys(result.backend for result in results))

    def position(result: Result) -> tuple:
        operation = (
            (_ORDER.index(result.operation), "") if result.operation in _ORDER else (len(_ORDER), result.operation)
        )
        return backends.index(result.backend), operation, VERDICTS.index(result.verdict)

    for result in sorted(results, key=position):
        faults = ", ".join(dict.fromkeys(finding.fault for finding in result.findings))
        verdict = f"{result.verdict}: {faults}" if faults else result.verdict
        if result.passed and result.verdict in ("fail", "error"):
            verdict += " (expected)"
        elif faults:
            verdict += f" ({result.findings[0].severity})"
        groups[result.backend, result.operation, verdict].append(result)
    rows = [("backend", "operation", "verdict", "cases", "subjects", "bold")]
    for (backend, operation, verdict), same in groups.items():
        labels = [_subject_label(result) for result in same]
        in_full = same[0].verdict in ("fail", "error") or labels != [result.subject for result in same]
        colour = (
            "red"
            if any(result.fails(fail_on) for result in same)
            else "yellow"
            if same[0].verdict in _NO_PASS
            else "green"
        )
        subjects = listed(labels, len(labels) if in_full else 2 if width >= 110 or len(labels) < 3 else 1)
        rows.append((backend, operation, verdict, str(sum(result.checked for result in same)), subjects, colour))
    sizes = [max(len(row[column]) for row in rows) for column in range(4)]
    for *cells, subjects, colour in rows:
        start = "".join(f"{cell:{align}{size}}  " for cell, align, size in zip(cells, "<<<>", sizes, strict=True))
        for line in _wrapped(subjects, max(width, len(start) + 40), start, " " * len(start)):
            yield line, colour
