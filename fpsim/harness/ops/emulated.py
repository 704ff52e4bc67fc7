"""What may be concluded from emulated kernels, when the ISA does not fix all their bits."""

from collections.abc import Callable
from dataclasses import replace

from fpsim.emulator import ROUNDINGS
from fpsim.emulator.errors import OUT_OF_BOUNDS, RACE
from fpsim.harness.core.exhibits import listed
from fpsim.harness.core.findings import Finding
from fpsim.harness.core.results import Result
from fpsim.harness.ops.check import Settings
from fpsim.harness.ops.quantize.laws import LAWS
from fpsim.harness.sources.backend import Backend

Examine = Callable[[Settings], Result]


def examine_emulated(backend: Backend, examine: Examine, settings: Settings) -> Result:
    """Approximate results are first rounded correctly. A finding must then hold at the ends of their bounds too."""
    backend.emulations.clear()
    result = examine(settings)
    seen = backend.emulations
    if result.checked and not any(emulation.launched for emulation in seen):
        if "BARE" in backend.declared.constants:
            result.add_error(
                "it launched no kernel, so there was nothing to emulate", [f"{result.operation}/{result.subject}"]
            )
        else:
            result.note("no kernel was launched, so this was not emulated")
    if any(emulation.autotuned for emulation in seen):
        result.note("each autotuner took its first configuration")
    passing = "exact" if result.verdict in ("fail", "error") else result.verdict
    if approximate := sorted({name for emulation in seen for name in emulation.approximate}):
        result.note(f"approximate, so at best lawful: {listed(approximate)}")
        result.notes = [note for note in result.notes if not note.startswith("the cases that ran fit")]
        _keep_certain_findings(backend, examine, settings, result)
        passing, result.dialect = passing.replace("exact", "lawful"), None
    result.settle(passing)
    return result


def _keep_certain_findings(backend: Backend, examine: Examine, settings: Settings, result: Result) -> None:
    doubtful = [finding for finding in result.findings if finding.fault not in (OUT_OF_BOUNDS, RACE)]
    certain = [finding for finding in doubtful if not _is_about_last_places(finding)]
    try:
        for backend.rounding in ROUNDINGS[1:]:
            certain = _recurring(certain, examine, settings)
    finally:
        backend.rounding = ROUNDINGS[0]
    for finding in doubtful:
        if finding not in certain:
            result.findings.remove(finding)
            result.note(f"not counted, as it depends on how approximations round: {finding.fault}: {finding.sentence}")


def _is_about_last_places(finding: Finding) -> bool:
    """Lawful answers with other bits than the dialect's. Some rounding between those that are tried may give them."""
    lawful = "dialect" in finding.touches and not LAWS.keys() & finding.touches
    return finding.fault == "operation-order" or (lawful and finding.fault not in ("e8m0-rule", "rounding"))


def _recurring(findings: list[Finding], examine: Examine, settings: Settings) -> list[Finding]:
    """Those with a case that fails again, under whatever name: a diagnosis may need bits that have now changed."""
    if not findings:
        return []
    foremost = tuple(finding.case for finding in findings)
    # Most show on their case alone, but some only beside others.
    for wanted in (foremost, ()):
        again = examine(replace(settings, cases=wanted, large_cases=foremost))
        failing = {case for problem in (*again.findings, *again.errors) for case in problem.cases}  # type: ignore[attr-defined]
        if failing >= set(foremost):
            return findings
    return [finding for finding in findings if failing & set(finding.cases) - set(finding.lesser_cases)]
