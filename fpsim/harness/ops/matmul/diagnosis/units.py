"""Why a backend misses the bits of the unit that it claims, or a dot product that every unit gets exactly."""

from contextlib import suppress
from typing import Any

import numpy as np

from fpsim.golden.cases.products import with_distinct_scales
from fpsim.golden.problems import Problem
from fpsim.harness.core.bits import differing
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.ops.matmul.diagnosis import diagnose
from fpsim.harness.ops.matmul.diagnosis.dots import refitted_cause
from fpsim.harness.ops.matmul.diagnosis.experiments import neutral, without_epilogue
from fpsim.harness.ops.matmul.probe import Measurement, measure
from fpsim.harness.ops.matmul.probe.channels import Channel
from fpsim.harness.ops.matmul.source import Multiplier
from fpsim.harness.sources.backend import Backend
from fpsim.matmul import dot
from fpsim.records import SCHEMES, UNITS, get_format, get_recipe


def _measured(channel: Channel) -> Measurement | None:
    with suppress(*NO_ANSWER):
        return measure(channel)
    return None


def _other_adder(found: Measurement | None, unit: str) -> Cause | None:
    if found is None or found.unit == UNITS[unit]:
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


def dot_cause(backend: Backend | None, arguments: dict[str, Any], got: np.ndarray, wrong: np.ndarray) -> Cause:
    def explained_without(*names: str) -> bool:
        rest = {key: value for key, value in arguments.items() if key not in names}
        return len(rest) < len(arguments) and np.array_equal(got, dot(**rest), equal_nan=True)

    if wrong.sum() > 1 and not got[wrong.argmax() :].any():
        return Cause("unwritten", f"{wrong.sum()} of {wrong.size} results are zero, as if they were never written.")
    if explained_without("c"):
        return Cause("epilogue", "The addend c is left out.")
    if explained_without("a_scales", "b_scales", "scale_format"):
        return Cause("scale-dropped", "The block scales are never applied.", "block-scale")
    fmt, unit = get_format(arguments["a_format"]), arguments.get("unit")
    scheme = max((s for s in SCHEMES.values() if s.element == fmt), key=lambda s: (s.per_tensor, s.family == "mx"))
    options = {"unit": unit} if unit and backend and backend.declared.accepts("dot", "unit") else {}
    found = _measured(Channel(backend, "dot", get_recipe(scheme), options)) if backend else None
    if unit and (cause := _other_adder(found, unit)):
        return cause
    if found and found.alignment_bits is not None and found.alignment_bits < UNITS["hopper"].alignment_bits:
        return Cause("accumulator", f"The accumulator is narrower than 14 bits: the backend {found.summary()}.")
    if cause := refitted_cause(arguments, got, wrong):
        return cause
    return unclassified(f"{wrong.sum()} of {wrong.size} results are {'wrong' if got[wrong].any() else 'wrongly zero'}")
