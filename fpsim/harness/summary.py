"""The end of a run, for a terminal: findings first, then one table of verdicts."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from fpsim.harness.compare import abridged
from fpsim.harness.results import VERDICTS, Exhibit, Finding, Result

# A line of text, with the colour or weight to write it in.
Line = tuple[str, str]

_ORDER = ("encode", "decode", "amax", "quantize", "dequantize")
_COLOURS = {"fail": "red", "error": "red", "unsupported": "yellow"}


def listed(names: Iterable[str], most: int = 4) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most} more" if len(unique) > most else "")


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
    others = f" (and {len(finding.cases) - 1} more cases)" if len(finding.cases) > 1 else ""
    yield f"  case      {finding.case}{others}", ""
    yield f"  wrong     {finding.count} of {finding.total}, first at {finding.place}", ""
    for label in ("input", "got", "expected"):
        yield from ((line, "") for line in _exhibit(label, getattr(finding, label)))
    if subjects := listed(also):
        yield f"  also in   {subjects}", ""
    yield f"  replay    {finding.replay}", ""


def problem_lines(results: list[Result], width: int) -> Iterator[Line]:
    """One entry a cause, however many subjects show it."""
    findings: dict[tuple, list[Finding]] = defaultdict(list)
    errors: dict[tuple, list[str]] = defaultdict(list)
    for result in results:
        seen: Counter[str] = Counter()
        for finding in result.findings:
            seen[finding.fault] += 1
            findings[result.backend, result.operation, finding.fault, finding.excused, seen[finding.fault]].append(
                finding
            )
        for error in result.errors:
            errors[result.backend, error.cause, error.excused] += error.cases
    for (backend, operation, fault, excused, _), same in findings.items():
        if excused:
            heading = f"expected {fault}: {backend}, {operation} {listed(f.subject for f in same)}: {excused}"
            yield from ((line, "yellow") for line in _wrapped(heading, width, ""))
        else:
            yield from finding_lines(same[0], width, (finding.subject for finding in same[1:]))
        yield "", ""
    for (backend, cause, excused), cases in errors.items():
        yield f"{'expected ' if excused else ''}error: {backend}", "yellow" if excused else "red"
        yield from ((line, "bold") for line in _wrapped(cause + (f" (expected: {excused})" if excused else ""), width))
        yield from ((line, "") for line in _wrapped(listed(cases, 2), width, "  in        ", " " * 12))
        yield "", ""


def backend_lines(backend: dict[str, Any], results: list[Result], width: int) -> Iterator[Line]:
    versions = "".join(f", {name} {version}" for name, version in backend["versions"].items())
    heading = f"skipped, {backend['skipped']}" if "skipped" in backend else backend["device"] + versions
    yield f"{backend['name']}: {heading}", "bold"
    notes = defaultdict(list)
    unchecked: Counter[str] = Counter()
    for result in results:
        unchecked.update(result.unchecked)
        for note in result.notes:
            notes[note].append(result.subject)
    remarks = [*backend["conventions"], *(f"{listed(subjects, 2)}: {note}" for note, subjects in notes.items())]
    remarks += [f"unchecked, {count} case{'s' * (count > 1)}: {why}" for why, count in unchecked.most_common()]
    shown = remarks[:12] + [f"and {len(remarks) - 12} more remarks, which --report keeps"] * (len(remarks) > 12)
    for remark in shown:
        yield from ((line, "") for line in _wrapped(remark, width, "  ", "    "))


def _subject_label(result: Result) -> str:
    identified = result.dialect and result.dialect != result.subject
    return f"{result.subject} (is {result.dialect})" if identified else result.subject


def table_lines(results: list[Result], width: int) -> Iterator[Line]:
    """Subjects with the same verdict share a row. One that was identified, or did not pass, is always named."""
    groups = defaultdict(list)
    backends = list(dict.fromkeys(result.backend for result in results))

    def position(result: Result) -> tuple:
        operation = (_ORDER.index(result.operation), "") if result.operation in _ORDER else (9, result.operation)
        return backends.index(result.backend), operation, VERDICTS.index(result.verdict)

    for result in sorted(results, key=position):
        faults = ", ".join(dict.fromkeys(finding.fault for finding in result.findings))
        verdict = f"{result.verdict}: {faults}" if faults else result.verdict
        expected = result.passed and result.verdict in ("fail", "error")
        groups[result.backend, result.operation, verdict + " (expected)" * expected].append(result)
    rows = [("backend", "operation", "verdict", "cases", "subjects", "bold")]
    for (backend, operation, verdict), same in groups.items():
        labels = [_subject_label(result) for result in same]
        in_full = any(label != result.subject or result.findings for label, result in zip(labels, same, strict=True))
        colour = "yellow" if verdict.endswith("(expected)") else _COLOURS.get(same[0].verdict, "green")
        subjects = listed(labels, len(labels) if in_full else 2 if width >= 110 or len(labels) < 3 else 1)
        rows.append((backend, operation, verdict, str(sum(result.checked for result in same)), subjects, colour))
    sizes = [max(len(row[column]) for row in rows) for column in range(4)]
    for *cells, subjects, colour in rows:
        start = "".join(f"{cell:{align}{size}}  " for cell, align, size in zip(cells, "<<<>", sizes, strict=True))
        for line in _wrapped(subjects, max(width, len(start) + 40), start, " " * len(start)):
            yield line, colour
