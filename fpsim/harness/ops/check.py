"""One check of a live backend: which cases are wanted, and what became of each."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fpsim.golden.cases.sizes import elements_in
from fpsim.golden.model import Case
from fpsim.harness.core.calls import Call, Violation, tags
from fpsim.harness.core.errors import BackendError, Faulted, UndefinedBits, Unsupported
from fpsim.harness.core.exhibits import Example
from fpsim.harness.core.findings import Cause, Finding, finding
from fpsim.harness.core.judges import Judge, form_of
from fpsim.harness.core.results import Result
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.declarations import Declarations
from fpsim.harness.sources.live import LiveSource
from fpsim.tensor_files import Weights

# A whole checkpoint under each of a hundred recipes would take an hour in Triton's interpreter.
SUBJECTS_PER_ROW, UNSHARED_ELEMENTS = 4, 1 << 16
_SHARED_OUT = (
    "each checked a share of the rows of your large tensors; name up to four with --recipe or --format for all"
)
# The dialects of a scheme share its large shapes, and past so many schemes all subjects do.
SCHEMES_AT_EVERY_SIZE = 8
_SIZES_SHARED = "each took a share of the large shapes; name one with --recipe or --format for all of them"
_INDEXING_SHARED = (
    "only a scheme's first dialect took the cases on shapes, strides, state and the random search (SHARED_INDEXING); "
    "name another with --recipe for all of them"
)
Shape = TypeVar("Shape", bound=tuple[int, ...])
# Random examples are shared out among a backend's recipes, so that declaring many does not make a run long.
EXAMPLES_PER_BACKEND, FEWEST_EXAMPLES, MOST_EXAMPLES = 240, 4, 60


@dataclass(frozen=True)
class Settings:
    cases: tuple[str, ...] = ()
    tensors: tuple[Path, ...] = ()
    examples: int | None = None
    huge: bool = False
    report: bool = False
    max_elements: int | None = None
    # Like `cases`, but it chooses among the large shapes alone.
    large_cases: tuple[str, ...] = ()

    def flags(self) -> str:
        """The flags that a replay needs too."""
        words = [f"--tensors={path}" for path in self.tensors]
        if self.huge:
            words.append("--huge")
        if self.examples is not None:
            words.append(f"--examples={self.examples}")
        if self.max_elements is not None:
            words.append(f"--max-elements={self.max_elements}")
        return shlex.join(words)


def matches(pattern: str, case: str) -> bool:
    """Whether an id, a glob or a leading part of an id names this case. A bare scheme covers its dialects."""
    pattern, case = pattern.strip().lower().rstrip("/"), case.lower()
    spellings = (case, re.sub(r"^([^/]*/[^/:]*):[^/]*", r"\1", case))
    return any(name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*") for name in spellings)


def may_match(pattern: str, operation: str, subject: str) -> bool:
    """Whether a pattern can name a case of this operation and subject."""
    return matches("/".join(pattern.split("/")[:2]), f"{operation}/{subject}")


@dataclass(frozen=True)
class Operation:
    """`name` is the backend's function, and `declarations` the names that only this operation reads."""

    name: str
    subjects: Callable[[Declarations], Sequence[str]]
    examine: Callable[["Check"], None]
    declarations: tuple[str, ...] = ()

    def subjects_of(self, declared: Declarations) -> list[str]:
        return list(self.subjects(declared)) if self.name in declared.functions else []


def examination(
    cases: Callable[["Check"], Iterable[Call]], source: type[LiveSource], judge: type[Judge]
) -> Callable[["Check"], None]:
    """For an operation whose cases do not depend on what the backend answers."""

    def examine(check: Check) -> None:
        asked, judged = source(check.backend, check.subject), judge(check.result, total=check.declared.total)
        check.run(cases(check), asked, judged)
        judged.conclude(asked)

    return examine


class Check:
    def __init__(self, backend: Backend, operation: Operation, subject: str, settings: Settings) -> None:
        self.backend, self.declared, self.operation = backend, backend.declared, operation
        self.subject, self.settings = subject, settings
        self.result = Result(backend.name, operation.name, subject)
        self._undefined: dict[bool, Finding] = {}

    def case(self, name: str, inputs: dict[str, Any], *facts: str | None, **fields: Any) -> Call:
        return Call(f"{self.operation.name}/{self.subject}/{name}", inputs, tags(*facts), **fields)

    def golden(self, case: Case, options: dict[str, Any], expected: dict[str, Any], suffix: str = "") -> Call:
        """A golden case under one choice of options, tagged with the class that it catches and its domain."""
        return self.case(case.name + suffix, case.inputs | options, case.catches, case.domain, expected=expected)

    def wants(self, case: str) -> bool:
        return not self.settings.cases or any(matches(pattern, case) for pattern in self.settings.cases)

    def replay(self, case: str) -> str:
        flags = (self.backend.pins.flags(), self.settings.flags(), shlex.quote(f"--case={case}"))
        return " ".join(filter(None, ("fpsim check", shlex.quote(self.backend.name), *flags)))

    @property
    def example_count(self) -> int:
        share = EXAMPLES_PER_BACKEND // max(len(self.declared.recipes), 1)
        return self.settings.examples or max(FEWEST_EXAMPLES, min(MOST_EXAMPLES, share))

    def takes_every_case(self) -> bool:
        """Where dialects differ only in their arithmetic, the first of each scheme answers for the rest of the code."""
        if (
            not self.declared.constants.get("SHARED_INDEXING")
            or self.settings.cases
            or self.settings.large_cases
            or self.backend.pins.recipes
        ):
            return True
        scheme = self.subject.partition(":")[0]
        first = next(name for name in self.operation.subjects_of(self.declared) if name.partition(":")[0] == scheme)
        if first != self.subject:
            self.result.note(_INDEXING_SHARED)
        return first == self.subject

    def large_shapes(self, shapes: Sequence[Shape]) -> Iterator[tuple[str, Shape]]:
        """This subject's share of them, each with its case name. A case that is named is never left to another."""
        subjects = self.operation.subjects_of(self.declared)
        schemes = {subject: subject.partition(":")[0] for subject in (*subjects, self.subject)}
        if self.declared.constants.get("SHARED_INDEXING") and not self.backend.pins.recipes:  # producers share them too
            schemes = {subject: scheme.rpartition("@")[2] for subject, scheme in schemes.items()}
        if len(set(schemes.values())) <= SCHEMES_AT_EVERY_SIZE:
            subjects = [name for name in subjects if schemes[name] == schemes[self.subject]]
        named = self.settings.cases or self.settings.large_cases
        if len(subjects) > 1 and not named:
            parts = min(len(subjects), len(shapes))
            shapes = shapes[subjects.index(self.subject) % parts :: parts]
            self.result.note(_SIZES_SHARED)
        limit = self.settings.max_elements or self.declared.constants.get("MAX_ELEMENTS")
        for shape in shapes:
            name = "size-" + "x".join(map(str, shape))
            # A variant's id has more after the name, or before it.
            if named and not any(name in one.lower() or matches(one, self.case(name, {}).case) for one in named):
                continue
            if limit and elements_in(shape) > limit:
                self.result.decline(f"the shapes of real models that have over {limit} elements")
            else:
                yield name, shape

    def trials(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The inputs that showed a bare function's conventions, with their case names. It gives those same answers."""
        if "BARE" in self.declared.constants:
            for number, inputs in enumerate(self.backend.request("trials").value):
                yield f"trial-{number}" if number else "first-call", inputs

    def user_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each with its case name. With many subjects, they share out the rows of the large ones."""
        subjects = self.operation.subjects_of(self.declared)
        parts = -(-len(subjects) // SUBJECTS_PER_ROW)
        for path in self.settings.tensors:
            weights = Weights(path)
            for what in weights.passed_over:
                self.result.note(f"--tensors {what}")
            for name, x in weights:
                if parts > 1 and x.size > UNSHARED_ELEMENTS:
                    pieces = np.array_split(x, min(parts, len(x)))
                    x = pieces[subjects.index(self.subject) % len(pieces)]
                    self.result.note(_SHARED_OUT)
                if x.size:
                    yield f"tensors/{path.name}/{name}", np.atleast_1d(x)

    def run(self, cases: Iterable[Call], source: LiveSource, judge: Judge) -> None:
        """Asks each wanted case, after its twin, and gives every answer to the judge."""
        twins: dict[Call, Call] = {}
        for case in cases:
            if not self.wants(case.case):
                continue
            with self.attempt(case, hint=source.advice(case)):
                if case.twin is not None and case.twin not in twins:
                    twins[case.twin] = source(replace(case.twin, case=case.case))
                    judge.add(twins[case.twin])
                judge.add(source(replace(case, twin=case.twin and twins[case.twin])))

    @contextmanager
    def attempt(self, *cases: Call, hint: str = "") -> Iterator[None]:
        """Counts the cases as checked, unless the backend declines or errs, which ends the block and is recorded."""
        try:
            yield
        except Unsupported as declined:
            self.result.decline(str(declined), len(cases))
        except UndefinedBits as undefined:
            self._add_undefined(undefined, cases)
        except Faulted as fault:
            self._add_fault(fault, cases)
        except BackendError as error:
            first, newline, frames = str(error).partition("\n")
            self.result.add_error(first + hint + newline + frames, [case.case for case in cases])
        else:
            self.result.checked += len(cases)

    def _add_undefined(self, undefined: UndefinedBits, cases: Sequence[Call]) -> None:
        """One finding for plain cases and one for special ones, so that an excuse for those covers no more."""
        plain = any(case.is_plain for case in cases)
        if known := self._undefined.get(plain):
            known.cases += [case.case for case in cases]
        elif not self._undefined.get(True):
            violations = [Violation("driven", case) for case in cases]
            self._undefined[plain] = finding(Cause("unwritten", str(undefined)), violations, Example())
            self.result.add_finding(self._undefined[plain])

    def _add_fault(self, fault: Faulted, cases: Sequence[Call]) -> None:
        """One finding for each place in the kernel, however many cases reach it."""
        violations = [Violation(fault.fault, case) for case in cases]
        shapes = {name: form_of(x) for name, x in cases[0].inputs.items() if isinstance(x, np.ndarray)}
        found = finding(Cause(fault.fault, f"{fault}."), violations, Example(shapes))
        for known in self.result.findings:
            if (known.fault, known.sentence.partition(",")[0]) == (found.fault, found.sentence.partition(",")[0]):
                known.cases += [case for case in found.cases if case not in known.cases]
                known.touches = sorted({*known.touches, *found.touches})
                return
        self.result.add_finding(found)
