"""Scoring the suite on its own mutants: what it kills, what it names, and whether it cries wolf."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from fpsim.harness.core.bits import values_of
from fpsim.harness.core.results import Result
from fpsim.harness.ops import folders, run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.ops.mutants import Mutant
from fpsim.harness.sources.backend import Backend

USUAL_CHECKS = ("cosine >= 0.99", "SQNR >= 20 dB", "allclose at 0.1")
# No catalogued fault needs a large shape; `make mutants` has those that do.
SETTINGS = Settings(examples=12, max_elements=1)


@dataclass(frozen=True)
class Score:
    mutant: Mutant
    result: Result
    usual: tuple[bool, ...] | None = None  # which of the usual checks fail

    @property
    def classes(self) -> list[str]:
        return [finding.fault for finding in self.result.findings]

    @property
    def killed(self) -> bool:
        return self.result.verdict == "fail"

    @property
    def as_it_should(self) -> bool:
        """A wrong variant gets its class and no other, and a correct one passes."""
        if self.mutant.fault:
            return self.classes == [self.mutant.fault]
        return self.result.verdict in ("exact", "lawful", "bounded")

    def __str__(self) -> str:
        found = ", ".join(self.classes) or "; ".join(error.cause for error in self.result.errors) or self.result.verdict
        if self.as_it_should:
            return f"{'named':<12}{self.mutant.name}: {found}"
        if not self.mutant.fault:
            return f"FALSE ALARM {self.mutant.name}: {found}"
        return f"{'MISNAMED' if self.killed else 'SURVIVED':<12}{self.mutant.name}: {found} (is {self.mutant.fault})"


def _listed(name: str) -> list[Any]:
    return [getattr(import_module(f"{folder.__name__}.mutants"), name, ()) for folder in folders()]


def catalogue() -> list[Mutant]:
    return [mutant for mutants in _listed("MUTANTS") for mutant in mutants]


def correct_variants() -> list[Mutant]:
    return [variant for variants in _listed("LAWFUL") for variant in variants]


@np.errstate(all="ignore")
def _usual(mutant: Mutant) -> tuple[bool, ...] | None:
    """Against the reference's own output, which is stricter than the usual comparison with the unquantized input."""
    trial = next((trials[mutant.operation] for trials in _listed("USUAL") if mutant.operation in trials), None)
    if not mutant.fault or trial is None:
        return None
    try:
        got, right = (values_of(np.asarray(a)).ravel() for a in trial(mutant.make(mutant.subject), mutant.subject))
    except ValueError:  # a result that cannot even be read fails any check
        return (True,) * len(USUAL_CHECKS)
    cosine = got @ right / np.sqrt((got @ got) * (right @ right))
    sqnr = 10 * np.log10((right @ right) / ((got - right) @ (got - right)))
    return not cosine >= 0.99, not sqnr >= 20, not np.allclose(got, right, rtol=0.1, atol=0.1 * right.std())


def score(mutant: Mutant, settings: Settings = SETTINGS) -> Score:
    backend = Backend.of(lambda: mutant.make(mutant.subject), mutant.name)
    return Score(mutant, run_check(backend, mutant.operation, mutant.subject, settings), _usual(mutant))


def scoreboard(scores: list[Score], *, each: bool = False) -> Iterator[str]:
    wrong, correct = [s for s in scores if s.mutant.fault], [s for s in scores if not s.mutant.fault]
    yield from (str(s) for s in scores if not s.as_it_should or (each and s.mutant.fault))

    def row(label: str, group: list[Score]) -> str:
        usual = [s.usual for s in group if s.usual is not None]
        kills = [sum(column) for column in zip(*usual, strict=True)] + [sum(map(any, usual))]
        cells = [
            len(group),
            sum(s.killed for s in group),
            sum(s.as_it_should for s in group),
            *(kills if usual else "----"),
        ]
        return f"{label:<22}" + "".join(f"{cell:>9}" for cell in cells)

    yield " " * 40 + "fpsim" + " " * 15 + "the usual checks kill"
    yield " " * 22 + "".join(f"{h:>9}" for h in ("faults", "killed", "named", "cosine", "SQNR", "allclose", "any"))
    for operation in dict.fromkeys(s.mutant.operation for s in wrong):
        yield row(operation, [s for s in wrong if s.mutant.operation == operation])
    yield from ("", row("all", wrong), "")
    yield f"false alarms: {sum(not s.as_it_should for s in correct)} on {len(correct)} correct implementations"
    yield f"the usual checks: {', '.join(USUAL_CHECKS)}, against the reference's output on Gaussian data"
