"""A folder for each operation or family of them. Each gives OPERATIONS, and has a `mutants` module."""

import pkgutil
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cache, partial
from importlib import import_module
from types import ModuleType

import numpy as np

from fpsim.harness.core.errors import BackendError
from fpsim.harness.core.results import Result
from fpsim.harness.ops import rows
from fpsim.harness.ops.check import Check, Operation, Settings
from fpsim.harness.ops.emulated import examine_emulated
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.declarations import DECLARATIONS, Declarations

# Names as short as `dot` and `amax` are one letter away from too many others.
SHORTEST_MISSPELLABLE = 5


def folders() -> list[ModuleType]:
    return [import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__) if found.ispkg]


@cache
def operations() -> dict[str, Operation]:
    return {operation.name: operation for folder in folders() for operation in folder.OPERATIONS}


def checks_of(declared: Declarations) -> list[tuple[str, str]]:
    """Each operation and subject that a backend is to be checked on. A misspelled name would skip some in silence."""
    known = {*DECLARATIONS, *operations(), *(name for op in operations().values() for name in op.declarations)}
    absent = sorted(known - {*declared.constants, *declared.functions, *declared.unread})
    for name in declared.unread:
        alike = [one for one in absent if (name.isupper() if one.isupper() else name in declared.functions)]
        if name not in (*known, "VERSION") and (meant := next((o for o in alike if _is_near_miss(name, o)), None)):
            raise BackendError(
                f"it defines {name}, which nothing reads; did you mean {meant}? If not, start the name with _"
            )
    if declared.producers and "fused_quantize" not in declared.functions:
        raise BackendError(f"it has no fused_quantize function to check after {declared.producers[0]}")
    for name in {name for op in operations().values() for name in op.declarations} & set(declared.unread):
        if name not in declared.constants:
            raise BackendError(f"{name} must be plain data, such as a list of names; as it is, it cannot be read")
    live = [(op.name, subject) for op in operations().values() for subject in op.subjects_of(declared)]
    return list(dict.fromkeys([*live, *rows.further_checks(declared)]))


def _is_near_miss(name: str, known: str) -> bool:
    """Equal but for letter case, underscores and one slip of the keyboard."""
    name, known = (text.lower().replace("_", "") for text in (name, known))
    matched = sum(block.size for block in SequenceMatcher(None, name, known).get_matching_blocks())
    return max(len(name), len(known)) - matched <= (len(known) >= SHORTEST_MISSPELLABLE)


def _examined(backend: Backend, operation: str, subject: str, settings: Settings) -> Result:
    check = Check(backend, operations()[operation], subject, settings)
    with np.errstate(all="ignore"):  # wrong answers are full of NaN and infinity
        if not rows.is_rows_alone(check):
            check.operation.examine(check)
        rows.examine(check)
    return check.result


def run_check(backend: Backend, operation: str, subject: str, settings: Settings | None = None) -> Result:
    settings = settings or Settings()
    check = Check(backend, operations()[operation], subject, settings)
    examine = partial(_examined, backend, operation, subject)
    result = examine_emulated(backend, examine, settings) if backend.pins.emulate else examine(settings)
    if result.findings and not check.wants(f"{operation}/{subject}"):
        # A diagnosis needs the cases that pass and fail around the chosen ones.
        whole = run_check(backend, operation, subject, replace(settings, cases=(), large_cases=settings.cases))
        result.findings = [f for f in whole.findings if any(map(check.wants, f.cases))] or result.findings
        result.dialect = whole.dialect
    if result.checked and not ("ordinary" in result.tested or result.errors or settings.cases or operation == "sweep"):
        result.add_error("it declined every case with ordinary data, so it has not passed", [f"{operation}/{subject}"])
        result.settle(result.verdict)
        result.dialect = None
    if backend.declared.constants.get("FIRST_ANSWER_DIFFERS") and check.wants(f"{operation}/{subject}/first-call"):
        result.add_error(
            "its first answer differs from later ones to the same input", [f"{operation}/{subject}/first-call"]
        )
        result.settle(result.verdict)
    for finding in result.findings:
        finding.replay = check.replay(finding.case)
    return result
