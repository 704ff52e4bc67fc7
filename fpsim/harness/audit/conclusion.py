"""The evidence of all parts as one result, with one finding a cause."""

import shlex
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from fpsim.checkpoints.flaws import Flaw
from fpsim.checkpoints.names import fused_name, natural, patterns
from fpsim.harness.audit.auditor import Auditor
from fpsim.harness.audit.causes import CAUSES
from fpsim.harness.audit.description import against_reference, counted, describe, dialects_in
from fpsim.harness.audit.evidence import Evidence
from fpsim.harness.core.findings import Finding
from fpsim.harness.core.results import Result

SHOWN_LAYERS = 3
_NEVER_SHOWN = "a finite but wrong input or KV scale, or a loader's bug"
_NEED_A_REFERENCE = "swapped nibbles, a constant factor, or exchanged or missing layers, for which add --reference"


@dataclass(frozen=True)
class Audit:
    """`backend` and `result` are what a results file holds."""

    backend: dict[str, Any]
    result: Result

    def lines(self, width: int = 100) -> Iterator[str]:
        result = self.result
        yield result.backend
        for label, text in result.observed["model"]:
            yield from _labelled(label, text, width)
        for finding in result.findings:
            yield ""
            heading = f"{finding.fault} ({finding.severity}): {finding.sentence}"
            yield from textwrap.wrap(heading, width, subsequent_indent="  ", break_on_hyphens=False)
            for name, detail in finding.got.items():
                yield from _wrapped(f"{name}: {detail}", width, "  ", "    ")
            names = dict.fromkeys(_as_shown(finding.topic, case) for case in finding.cases)
            if others := [name for name in names if name not in finding.got]:
                yield from _wrapped(f"and {len(others):,} more: {patterns(others, counts=False)}", width, "  ", "    ")
        yield ""
        for note in result.notes:
            label, _, text = note.partition(": ")
            yield from _labelled(label, text, width)
        yield from (f"error: {error.cause}" for error in result.errors)
        found = counted(len(result.findings), "finding") if result.findings else "no findings"
        yield f"{found} in {result.checked:,} quantized {'matrix' if result.checked == 1 else 'matrices'}"

    def table(self) -> Iterator[str]:
        layers = self.result.observed["layers"]
        width = max((len(layer["name"]) for layer in layers), default=0)
        yield f"{'matrix':<{width}}  {'SQNR dB':>7}  {'scales':<20}  recipe"
        for layer in layers:
            sqnr = "" if layer["sqnr_db"] is None else f"{layer['sqnr_db']:.2f}"
            scales = "{:.2e} to {:.2e}".format(*layer["scales"]) if layer["scales"] else "none"
            yield f"{layer['name']:<{width}}  {sqnr:>7}  {scales:<20}  {(layer['dialects'] or [layer['scheme']])[0]}"


def _wrapped(text: str, width: int, first: str, rest: str) -> list[str]:
    options: dict[str, Any] = {"break_on_hyphens": False, "break_long_words": False}
    return textwrap.wrap(text, width, initial_indent=first, subsequent_indent=rest, **options)


def _labelled(label: str, text: str, width: int) -> list[str]:
    return _wrapped(text, width, f"  {label:<10} ", " " * 13)


def _as_shown(cause: str, name: str) -> str:
    """A fused group is shown once, as the layer that loaders make of it."""
    return fused_name(name) if cause == "fused-scales" else name


def findings_in(flaws: Iterable[Flaw]) -> Iterator[Finding]:
    details: dict[str, dict[str, str]] = {}
    for flaw in flaws:
        details.setdefault(flaw.cause, {}).setdefault(flaw.name, flaw.detail)
    mislabelled = set(map(fused_name, details.get("fn-as-fnuz", ())))  # which is why their groups are mixed
    mixed = details.get("mixed-group", {})
    details["mixed-group"] = {name: detail for name, detail in mixed.items() if fused_name(name) not in mislabelled}
    for cause, meaning in CAUSES.items():
        if names := sorted(details.get(cause, ()), key=natural):
            shown: dict[str, Any] = dict(
                list({_as_shown(cause, name): details[cause][name] for name in names}.items())[:SHOWN_LAYERS]
            )
            ranking: dict[str, Any] = {"severity": meaning.severity, "topic": cause, "count": len(names)}
            yield Finding(meaning.fault, meaning.sentence, names[0], {}, shown, {}, cases=names, **ranking)


def conclude(auditor: Auditor, parts: Iterable[Evidence]) -> Audit:
    whole, checkpoint = Evidence(), auditor.checkpoint
    for part in parts:
        whole.absorb(part)
    layers, source = sorted(whole.layers, key=lambda layer: natural(layer["name"])), checkpoint.files.source
    result = Result(source, "audit", "checkpoint", checked=len(layers))
    lines = describe(checkpoint) + (against_reference(layers) if auditor.reference else [])
    result.observed = {"model": [list(line) for line in lines], "layers": layers}

    command = ["fpsim", "audit", source, *(["--reference", auditor.reference] if auditor.reference else [])]
    for finding in findings_in(whole.flaws):
        finding.total, finding.replay = max(len(layers), finding.count), shlex.join(command)
        result.add_finding(finding)
    for label, sentences in (("note", whole.remarks), ("unchecked", whole.unchecked)):
        for sentence, names in sentences.items():
            result.note(
                f"{label}: {sentence}: {patterns(sorted(names, key=natural), 2, counts=False)} ({len(names):,})"
            )
    result.unchecked = {reason: len(names) for reason, names in whole.unchecked.items()}
    result.note(f"not shown: {_NEVER_SHOWN}" + ("" if auditor.reference else f"; {_NEED_A_REFERENCE}"))

    dialects = dialects_in(layers)
    is_exact = bool(layers) and sum(dialects.values()) == len(layers)
    result.dialect = next(iter(dialects)) if is_exact and len(dialects) == 1 else None
    result.settle("exact" if is_exact else "lawful")
    versions = {checkpoint.exporter.name: str(checkpoint.exporter.version)} if checkpoint.exporter.version else {}
    return Audit({"name": source, "device": "files", "versions": versions, "conventions": []}, result)
