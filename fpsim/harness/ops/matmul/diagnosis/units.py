"""Why a backend misses the bits of the unit that it claims, or a dot product that every unit gets exactly."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from fpsim.golden.cases.products import with_distinct_scales
from fpsim.golden.problems import Problem
from fpsim.harness.core.bits import differing
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.findings import Cause
from fpsim.harness.ops.matmul.diagnosis import diagnose
from fpsim.harness.ops.matmul.diagnosis.dots import Sums, refitted_causes
from fpsim.harness.ops.matmul.diagnosis.experiments import neutral, without_epilogue
from fpsim.harness.ops.matmul.probe import Measurement, measure
from fpsim.harness.ops.matmul.probe.channels import Channel
from fpsim.harness.ops.matmul.source import Multiplier
from fpsim.harness.ops.tables import Marked
from fpsim.harness.sources.backend import Backend
from fpsim.records import SCHEMES, UNITS, Unit, UnitLike, get_format, get_recipe


def _measured(channel: Channel) -> Measurement | None:
    with suppress(*NO_ANSWER):
        return measure(channel)
    return None


def _other_adder(found: Measurement | None, unit: UnitLike) -> Cause | None:
    """A probe tells the built-in units apart; it does not measure every parameter of another."""
    if found is None or isinstance(unit, Unit) or found.unit == UNITS[unit]:
        return None
    like = "" if found.unit is None or str(found.unit) == "measured" else f", as {found.unit} does"
    return Cause("accumulator", f"These are not the bits of {unit}: the backend {found.summary()}{like}.")


def unit_cause(run: Multiplier, problem: Problem) -> Cause | None:
    unit, pair = problem.options["unit"], (problem.a.recipe, problem.b.recipe)
    with suppress(*NO_ANSWER):
        if not run.passes(summable := with_distinct_scales(pair).but(unit=unit)) and (cause := diagnose(run, summable)):
            return cause
        if cause := _other_adder(_measured(Channel(run.backend, "scaled_mm", pair[0], {"unit": unit})), unit):
            return cause
        bare, got = without_epilogue(problem), run(problem)
        lawful = not run.wrong(problem.but(unit=None), got).any()
        if run.passes(bare) or (pair[0].scheme.scale_format is None and run.passes(neutral(bare))):
            rounds = Cause("epilogue", f"The sums are {unit}'s, but scales and bias are rounded in another order.")
            return rounds if lawful else diagnose(run, problem)
        for change in ({"fast_accum": not problem.options.get("fast_accum")}, {"split_k": 1}):
            if not differing(got, problem.but(**change).expected).any():
                ((option, value),) = change.items()
                return Cause("accumulator", f"The adder is {unit}'s, but K is cut up as with {option}={value}.")
    return None


def dot_causes(backend: Backend | None, sums: Sums) -> Iterable[Marked]:
    arguments, got, wrong = sums.arguments, sums.got, sums.wrong

    def explained_without(*names: str) -> bool:
        rest = {key: value for key, value in arguments.items() if key not in names}
        if len(rest) == len(arguments):
            return False
        return np.array_equal(got[~sums.facts.special], sums.model(**rest)[~sums.facts.special], equal_nan=True)

    if wrong.sum() > 1 and not got[wrong.argmax() :].any():
        sentence = f"{wrong.sum()} of {wrong.size} results are zero, as if they were never written."
        return [(Cause("unwritten", sentence), wrong)]
    if (wrong & ~sums.facts.special).any():
        if explained_without("c"):
            return [(Cause("epilogue", "The addend c is left out."), wrong)]
        if explained_without("a_scales", "b_scales", "scale_format"):
            return [(Cause("scale-dropped", "The block scales are never applied.", "block-scale"), wrong)]
    if cause := backend and _probed_cause(backend, arguments):
        return [(cause, wrong)]
    return refitted_causes(sums)


def _probed_cause(backend: Backend, arguments: dict[str, Any]) -> Cause | None:
    fmt, unit = get_format(arguments["a_format"]), arguments.get("unit")
    schemes = [scheme for scheme in SCHEMES.values() if scheme.element == fmt]
    if not schemes or isinstance(unit, Unit):
        return None
    scheme = max(schemes, key=lambda s: (s.per_tensor, s.family == "mx"))
    options = {"unit": unit} if unit and backend.declared.accepts("dot", "unit") else {}
    found = _measured(Channel(backend, "dot", get_recipe(scheme), options))
    if unit and (cause := _other_adder(found, unit)):
        return cause
    if found and found.alignment_bits is not None and found.alignment_bits < UNITS["hopper"].alignment_bits:
        return Cause("accumulator", f"The accumulator is narrower than 14 bits: the backend {found.summary()}.")
    return None
