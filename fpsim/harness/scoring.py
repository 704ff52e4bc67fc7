"""Scoring the suite itself: what it kills, what it names, and whether it cries wolf."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.harness.backend import Backend
from fpsim.harness.check import Settings, run_check
from fpsim.harness.compare import values_of
from fpsim.harness.faults import Fault, catalogue, lawful_variants, usual_trials
from fpsim.harness.results import Result
from fpsim.quantizer import quantize
from fpsim.records import RECIPES

USUAL_CHECKS = ("cosine >= 0.99", "SQNR >= 20 dB", "allclose at 0.1")
SETTINGS = Settings(examples=12)


@dataclass(frozen=True)
class Score:
    variant: Fault
    result: Result
    usual: tuple[bool, ...] | None = None  # which of the usual checks fail

    @property
    def classes(self) -> list[str]:
        return [finding.fault for finding in self.result.findings]

    @property
    def killed(self) -> bool:
        return self.result.verdict == "fail"

    @property
    def named(self) -> bool:
        """Its class, and no other."""
        return self.classes == [self.variant.fault]

    @property
    def false_alarm(self) -> bool:
        return not self.variant.fault and self.result.verdict not in ("exact", "lawful", "bounded")


def _speaking(recipe: str, subject: str) -> Any:
    def speak(x: np.ndarray, _: str, *, global_scale: Any = None) -> Any:
        return quantize(x, recipe, global_scale=global_scale)

    return SimpleNamespace(RECIPES=[subject], quantize=speak)


def innocents() -> list[Fault]:
    """Every dialect, declared by its bare scheme, and the lawful variants."""
    dialects = [Fault(name, "", "quantize", r.scheme.name, "", partial(_speaking, name)) for name, r in RECIPES.items()]
    return dialects + lawful_variants()


def variants(operations: tuple[str, ...] = ()) -> list[Fault]:
    return [variant for variant in (*catalogue(), *innocents()) if not operations or variant.operation in operations]


@np.errstate(all="ignore")
def _usual(variant: Fault) -> tuple[bool, ...] | None:
    """Against the reference's own output, which is stricter than the usual comparison with the unquantized input."""
    if not variant.fault or (trial := usual_trials().get(variant.operation)) is None:
        return None
    try:
        got, due = (values_of(np.asarray(a)).ravel() for a in trial(variant.make(variant.subject), variant.subject))
    except ValueError:  # a result that cannot even be read fails any check
        return (True,) * len(USUAL_CHECKS)
    cosine = got @ due / np.sqrt((got @ got) * (due @ due))
    sqnr = 10 * np.log10((due @ due) / ((got - due) @ (got - due)))
    return not cosine >= 0.99, not sqnr >= 20, not np.allclose(got, due, rtol=0.1, atol=0.1 * due.std())


def score(variant: Fault, settings: Settings = SETTINGS) -> Score:
    backend = Backend.of(lambda: variant.make(variant.subject), variant.name)
    return Score(variant, run_check(backend, variant.operation, variant.subject, settings), _usual(variant))


def all_well(scores: list[Score]) -> bool:
    faulty = [s for s in scores if s.variant.fault]
    withheld = [s.named for s in faulty if s.variant.withheld]
    known_named = all(s.named for s in faulty if not s.variant.withheld)
    quiet = not any(s.false_alarm for s in scores)
    return all(s.killed for s in faulty) and known_named and sum(withheld) >= 0.9 * len(withheld) and quiet


def scoreboard(scores: list[Score], *, each: bool = False) -> Iterator[str]:
    faulty, correct = [s for s in scores if s.variant.fault], [s for s in scores if not s.variant.fault]
    for s in scores:
        if s.false_alarm or (s.variant.fault and (each or not s.named)):
            found = ", ".join(s.classes) or "; ".join(error.cause for error in s.result.errors) or s.result.verdict
            mark = "FALSE ALARM" if s.false_alarm else "named" if s.named else "MISNAMED" if s.killed else "SURVIVED"
            due = f" (is {s.variant.fault})" if s.variant.fault and not s.named else ""
            yield f"{mark:<12}{s.variant.name}{' [withheld]' * s.variant.withheld}: {found}{due}"

    def row(label: str, group: list[Score]) -> str:
        usual = [s.usual for s in group if s.usual is not None]
        kills = [sum(column) for column in zip(*usual, strict=True)] + [sum(map(any, usual))]
        cells = [len(group), sum(s.killed for s in group), sum(s.named for s in group), *(kills if usual else "----")]
        return f"{label:<22}" + "".join(f"{cell:>9}" for cell in cells)

    yield " " * 40 + "fpsim" + " " * 15 + "the usual checks kill"
    yield " " * 22 + "".join(f"{h:>9}" for h in ("faults", "killed", "named", "cosine", "SQNR", "allclose", "any"))
    for operation in dict.fromkeys(s.variant.operation for s in faulty):
        yield row(operation, [s for s in faulty if s.variant.operation == operation])
    yield ""
    yield row("known to diagnosis", [s for s in faulty if not s.variant.withheld])
    yield row("withheld", [s for s in faulty if s.variant.withheld])
    yield row("all", faulty)
    yield ""
    yield f"false alarms: {sum(s.false_alarm for s in correct)} on {len(correct)} correct implementations"
    yield f"the usual checks: {', '.join(USUAL_CHECKS)}, against the reference's output on Gaussian data"
