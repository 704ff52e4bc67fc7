"""One check: a backend, an operation and a subject, with the bookkeeping that every operation needs."""

import pkgutil
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np

from fpsim.harness.backend import Backend, BackendError, Declarations, Unsupported
from fpsim.harness.backend.protocol import UndefinedBits
from fpsim.harness.results import Error, Finding, Result
from fpsim.harness.user_tensors import read_tensors

# A whole checkpoint under each of a hundred recipes would take an hour in Triton's interpreter.
SUBJECTS_PER_ROW, UNSHARED_ELEMENTS = 4, 1 << 16
_SHARED_OUT = (
    "each checked a share of the rows of your large tensors; name up to four with --recipe or --format for all"
)


@dataclass(frozen=True)
class Settings:
    cases: tuple[str, ...] = ()
    tensors: tuple[Path, ...] = ()
    examples: int | None = None
    huge: bool = False
    report: bool = False
    # For scoring the suite itself: whether diagnosis may consult the fault catalogue.
    catalogue: bool = True

    def flags(self) -> str:
        """The flags that a replay needs too."""
        words = [f"--tensors={path}" for path in self.tensors] + ["--huge"] * self.huge
        return shlex.join(words + [f"--examples={self.examples}"] * (self.examples is not None))


def matches(pattern: str, case: str) -> bool:
    """Whether an id, a glob or a leading part of an id names this case. A bare scheme covers its dialects."""
    pattern, case = pattern.strip().lower().rstrip("/"), case.lower()
    spellings = (case, re.sub(r"^([^/]*/[^/:]*):[^/]*", r"\1", case))
    return any(name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*") for name in spellings)


def may_match(pattern: str, operation: str, subject: str) -> bool:
    """Whether a pattern can name a case of this operation and subject."""
    return matches("/".join(pattern.split("/")[:2]), f"{operation}/{subject}")


class Check:
    """An operation's `run` makes its calls under `attempt`, then sets `verdict` or adds findings."""

    def __init__(self, backend: Backend, operation: str, subject: str, settings: Settings) -> None:
        self.backend, self.declared, self.subject, self.settings = backend, backend.declared, subject, settings
        self.result = Result(backend.name, operation, subject)
        self.verdict = "exact"  # if something was checked and nothing found

    def case_id(self, name: str) -> str:
        """From a name, or from the id of a golden case, whose subject has no dialect."""
        if name.startswith(f"{self.result.operation}/"):
            name = name.split("/", 2)[2]
        return f"{self.result.operation}/{self.subject}/{name}"

    def wants(self, case: str) -> bool:
        return not self.settings.cases or any(matches(pattern, case) for pattern in self.settings.cases)

    def user_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each with its case name. With many subjects, they share out the rows of the large ones."""
        subjects = list(operations()[self.result.operation].subjects(self.declared))
        parts = -(-len(subjects) // SUBJECTS_PER_ROW)
        for path in self.settings.tensors:
            for name, x in read_tensors(path):
                if parts > 1 and x.size > UNSHARED_ELEMENTS:
                    pieces = np.array_split(x, min(parts, len(x)))
                    x = pieces[subjects.index(self.subject) % len(pieces)]
                    if _SHARED_OUT not in self.result.notes:
                        self.result.notes.append(_SHARED_OUT)
                if x.size:
                    yield f"tensors/{path.name}/{name}", np.atleast_1d(x)

    def decline(self, reason: str, count: int = 1) -> None:
        self.result.unchecked[reason] = self.result.unchecked.get(reason, 0) + count

    @contextmanager
    def attempt(self, *cases: str, hint: str = "") -> Iterator[None]:
        """Counts the cases as checked, unless the backend declines or errs, which ends the block and is recorded."""
        try:
            yield
        except Unsupported as declined:
            self.decline(str(declined), len(cases))
        except UndefinedBits as undefined:
            self.report(Finding("unwritten", str(undefined), cases[0], {}, {}, {}, cases=list(cases)))
        except BackendError as error:
            self._record(f"{error}{hint}", cases)
        else:
            self.result.checked += len(cases)

    def _record(self, cause: str, cases: Sequence[str]) -> None:
        def gist(text: str) -> str:
            return re.sub(r"[\d, ()]+", "", text)

        for known in self.result.errors:
            if gist(known.cause) == gist(cause):
                known.cases += [case for case in cases if case not in known.cases]
                return
        self.result.errors.append(Error(cause, list(cases)))

    def report(self, finding: Finding, *, distinct: bool = False) -> None:
        """Adds a finding. A second one of the same class joins the first, unless its cause is known to be distinct."""
        cases = list(dict.fromkeys([finding.case, *finding.cases]))
        for known in self.result.findings:
            if known.fault == finding.fault and not distinct:
                known.cases = list(dict.fromkeys(known.cases + cases))
                return
        flags = (self.backend.pins.flags(), self.settings.flags(), shlex.quote(f"--case={finding.case}"))
        replay = " ".join(filter(None, ("fpsim check", shlex.quote(self.backend.name), *flags)))
        where = {"backend": self.backend.name, "operation": self.result.operation, "subject": self.subject}
        self.result.findings.append(replace(finding, cases=cases, replay=replay, **where))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Operation:
    """`subjects` gives what a backend is to be checked on: nothing, if it lacks the function."""

    name: str
    subjects: Callable[[Declarations], Sequence[str]]
    run: Callable[[Check], None]


@cache
def operations() -> dict[str, Operation]:
    """The OPERATIONS of every module in `checks`."""
    package = import_module("fpsim.harness.checks")
    modules = [import_module(f"{package.__name__}.{found.name}") for found in pkgutil.iter_modules(package.__path__)]
    return {operation.name: operation for module in modules for operation in getattr(module, "OPERATIONS", ())}


def run_check(backend: Backend, operation: str, subject: str, settings: Settings | None = None) -> Result:
    settings = settings or Settings()
    check = Check(backend, operation, subject, settings)
    with np.errstate(all="ignore"):  # wrong answers are full of NaN and infinity
        operations()[operation].run(check)
    result = check.result
    if result.findings and not check.wants(f"{operation}/{subject}"):
        # A diagnosis needs the cases that pass and fail around the chosen ones.
        whole = run_check(backend, operation, subject, replace(settings, cases=()))
        result.findings = [f for f in whole.findings if any(map(check.wants, f.cases))] or result.findings
        result.dialect = whole.dialect
    if result.findings or result.errors:
        result.verdict = "fail" if result.findings else "error"
    elif result.checked:
        result.verdict = check.verdict
    return result
