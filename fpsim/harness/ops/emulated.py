"""What may be concluded from emulated kernels, when the ISA does not fix all their bits."""

import shlex
from collections.abc import Callable
from dataclasses import replace

from fpsim.emulator import ROUNDINGS
from fpsim.emulator.errors import OUT_OF_BOUNDS, RACE
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.errors import Faulted, Unsupported
from fpsim.harness.core.exhibits import Example, listed
from fpsim.harness.core.findings import Cause, Finding, finding
from fpsim.harness.core.results import Result
from fpsim.harness.ops.check import Settings
from fpsim.harness.ops.quantize.laws import LAWS
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.declarations import Pins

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


def stopped_at_once(result: Result, error: Faulted | Unsupported, pins: Pins) -> Result:
    """For a bare function whose kernel finished none of the trial calls that would show its conventions."""
    if isinstance(error, Unsupported):
        result.decline(str(error))
        return result
    cause = Cause(error.fault, f"{error}. No trial call ran to its end, so nothing else was checked.")
    found = finding(cause, [Violation(error.fault, Call(f"{result.operation}/{result.subject}", {}))], Example())
    result.add_finding(replace(found, replay=f"fpsim check {shlex.quote(result.backend)} {pins.flags()}"))
    result.settle(result.verdict)
    return result


def _keep_certain_findings(backend: Backend, examine: Examine, settings: Settings, result: Result) -> None:
    doubtful = [found for found in result.findings if found.fault not in (OUT_OF_BOUNDS, RACE)]
    certain = [found for found in doubtful if not _is_about_last_places(found)]
    try:
        for backend.rounding in ROUNDINGS[1:]:
            certain = _recurring(certain, examine, settings)
    finally:
        backend.rounding = ROUNDINGS[0]
    for found in doubtful:
        if found not in certain:
            result.findings.remove(found)
            result.note(f"not counted, as it depends on how approximations round: {found.fault}: {found.sentence}")


def _is_about_last_places(found: Finding) -> bool:
    """Lawful answers with other bits than the dialect's. Some rounding between those that are tried may give them."""
    lawful = "dialect" in found.touches and not LAWS.keys() & found.touches
    return found.fault == "operation-order" or (lawful and found.fault not in ("e8m0-rule", "rounding"))


def _recurring(findings: list[Finding], examine: Examine, settings: Settings) -> list[Finding]:
    """Those with a case that fails again, under whatever name: a diagnosis may need bits that have now changed."""
    if not findings:
        return []
    foremost = tuple(found.case for found in findings)
    # Most show on their case alone, but some only beside others.
    for wanted in (foremost, ()):
        again = examine(replace(settings, cases=wanted, large_cases=foremost))
        failing = {case for problem in (*again.findings, *again.errors) for case in problem.cases}  # type: ignore[attr-defined]
        if failing >= set(foremost):
            return findings
    return [found for found in findings if failing & set(found.cases) - set(found.lesser_cases)]
