"""The checks of scaled_mm and dot."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from fpsim.golden.cases.matmul import DIVIDING, DOT_FORMATS, stored_problems
from fpsim.golden.problems import FLOAT32_BITS, LEAST_BITS, Problem
from fpsim.golden.products import (
    Pair,
    coded,
    dense,
    epilogues,
    every_code,
    ladder,
    large,
    planted,
    with_distinct_scales,
)
from fpsim.golden.store import shipped
from fpsim.harness.backend import BackendError, Declarations, Unsupported
from fpsim.harness.check import Check, Operation
from fpsim.harness.compare import as_result, differing, locate, shown
from fpsim.harness.diagnosis.causes import unclassified
from fpsim.harness.matmul.calls import Multiplier, accepts, declared_bits, multiples, recipe_of
from fpsim.harness.matmul.diagnosis import diagnose
from fpsim.harness.matmul.experiments import kept_bits
from fpsim.harness.matmul.unit_faults import dot_cause, unit_cause
from fpsim.harness.results import Finding
from fpsim.records import UNITS, Quantized, Recipe, get_recipe
from fpsim.records.names import choose

POISONS = (0x7F, 0xFF)
# Failing cases whose cause is looked for, before the finding stays unclassified.
MOST_DIAGNOSES = 4


@dataclass(frozen=True)
class Failure:
    case: str
    run: Multiplier
    problem: Problem
    got: np.ndarray
    wrong: np.ndarray


def _units(declared: Declarations) -> list[str]:
    """The units whose exact bits a backend promises."""
    names = declared.constants.get("MATRIX_UNITS", ())
    return [choose("unit in MATRIX_UNITS", name, UNITS) for name in ([names] if isinstance(names, str) else names)]


def _recipes(declared: Declarations) -> list[str]:
    """One declared recipe for each scheme and each convention of its global scale."""
    first: dict[tuple[str, bool], str] = {}
    for name in declared.recipes:
        recipe = get_recipe(name)
        first.setdefault((recipe.scheme.name, recipe.global_divides), name)
    return list(first.values())


def _product_subjects(declared: Declarations) -> list[str]:
    return [*_recipes(declared), *_units(declared)] if "scaled_mm" in declared.functions else []


def _golden(recipe: Recipe) -> list[Problem]:
    scheme = recipe.scheme
    if scheme.name != "nvfp4" and recipe.global_divides != get_recipe(scheme).global_divides:
        return list(planted((recipe, recipe)))
    problems = [p for case in shipped().cases("scaled_mm", scheme) for p in stored_problems(case)]
    return [_under(p, recipe, recipe) for p in problems if p.a.recipe.global_divides == recipe.global_divides]


def _under(problem: Problem, left: Recipe, right: Recipe) -> Problem:
    """With the dialects that the backend declared, which change nothing in a product."""
    a, b = replace(problem.a, recipe=left), replace(problem.b, recipe=right)
    return replace(problem, name=problem.name.removeprefix(DIVIDING), a=a, b=b, recorded=problem.expected)


def _partner(subject: str, declared: Declarations) -> str | None:
    """Another declared recipe to multiply by: the usual pairing of 1x128 with 128x128, or another element format."""
    scheme = get_recipe(subject).scheme
    others = [n for n in _recipes(declared) if get_recipe(n).scheme.block[1] == scheme.block[1] and n != subject]

    def unlikeness(name: str) -> tuple[bool, ...]:
        other = get_recipe(name)
        element = other.scheme.element
        usual = scheme.tiled and not other.scheme.tiled and element == scheme.element
        same_vendor = (element.specials == "fnuz") == (scheme.element.specials == "fnuz")
        return usual, same_vendor, element != scheme.element, (element.bits == 4) != (scheme.element.bits == 4)

    return max(others, key=unlikeness, default=None)


def _trials(check: Check, recipe: Recipe) -> Iterator[tuple[str, Multiplier, Problem]]:
    declared, run, pair = check.declared, Multiplier(check.backend), (recipe, recipe)
    for problem in (*_golden(recipe), *large(pair, multiples(declared, pair))):
        yield problem.label, run, problem
    if (bits := declared_bits(declared)) > LEAST_BITS:
        yield (widest := ladder(pair, bits)).label, run, widest
    if declared.total:
        yield "specials", run, every_code(pair, specials=True)
    ragged = coded(pair, "ragged", "padding", "", (3, 2, 2 * (recipe.scheme.block[1] or 16) + 8), sparse=False)
    yield "view", replace(run, view="sliced"), ragged
    for byte in POISONS if declared.layout == "swizzled" and recipe.scheme.scale_format else ():
        yield f"padding-{byte:02x}", replace(run, padding=byte), ragged
    if partner := _partner(check.subject, declared):
        for problem in _mixed((recipe_of(check.backend, partner), recipe), declared):
            yield f"mixed.{problem.label}", run, problem


def _mixed(pair: Pair, declared: Declarations) -> Iterator[Problem]:
    yield dense(pair, "dense", "nibble-order", "", (2, 3, 128))
    if pair[0].scheme.block != pair[1].scheme.block or pair[0].scheme.two_level or pair[1].scheme.two_level:
        yield (scales := with_distinct_scales(pair))
        if pair[1].scheme.tiled:  # kernels for blockwise FP8 often take no other pairing
            yield next(large(pair, multiples(declared, pair)))
            yield from islice(epilogues(scales), 3)


def _unit_trials(check: Check) -> Iterator[tuple[str, Multiplier, Problem]]:
    recipes = (recipe_of(check.backend, name) for name in _recipes(check.declared))
    taken = {(recipe.scheme, recipe.global_divides): recipe for recipe in recipes}
    for case in shipped().cases("scaled_mm", check.subject):
        for problem in stored_problems(case):
            left, right = (taken.get((q.recipe.scheme, q.recipe.global_divides)) for q in (problem.a, problem.b))
            if left and right:
                yield problem.label, Multiplier(check.backend), _under(problem, left, right)
            else:
                check.decline(f"{problem.name} needs recipes that are not declared")


def _check_products(check: Check) -> None:
    recipe = None if check.subject in UNITS else recipe_of(check.backend, check.subject)
    failures = []
    for name, run, problem in _trials(check, recipe) if recipe else _unit_trials(check):
        if check.wants(case := check.case_id(name)):
            with check.attempt(case):
                got = _result(run, problem)
                if (wrong := run.wrong(problem, got)).any():
                    failures.append(Failure(case, run, problem, got, wrong))
    if failures:
        check.report(_finding(failures))
    elif recipe and check.result.checked:
        check.verdict = "bounded"
        with suppress(Unsupported, BackendError):
            bits = kept_bits(Multiplier(check.backend), with_distinct_scales((recipe, recipe)))
            check.result.observed["accumulator_bits"] = bits
            if bits is not None and bits < FLOAT32_BITS:
                check.result.notes.append(f"sums keep {bits} significant bits")


def _result(run: Multiplier, problem: Problem) -> np.ndarray:
    try:
        return run(problem)
    except BackendError as error:
        if error.refusal and run.view:
            raise Unsupported("views, on which it raises") from error
        if error.refusal and problem.a.recipe != problem.b.recipe:  # declaring two is no promise to mix them
            raise Unsupported("operands of two recipes, on which it raises") from error
        raise


def _finding(failures: list[Failure]) -> Finding:
    """One finding for all failures, from the first whose cause can be told."""
    failures = sorted(failures, key=lambda f: f.problem.a.shape[1] % 16 != 0)  # a ragged K shows many faults obliquely
    causes = (
        (f, (unit_cause if "unit" in f.problem.options else diagnose)(f.run, f.problem))
        for f in failures[:MOST_DIAGNOSES]
    )
    unknown = unclassified("The product is wrong")
    failure, cause = next(((f, cause) for f, cause in causes if cause), (failures[0], unknown))
    problem, where = failure.problem, locate(failure.wrong)
    row, column = where["place"]
    given = _row("a", problem.a, row) | _row("b", problem.b, column)
    for name, value in problem.options.items():
        given[name] = shown(value[column] if name == "bias" else value) if isinstance(value, np.ndarray) else value
    got, expected = ({"out": shown(out[row, column])} for out in (failure.got, problem.expected))
    return Finding(
        cause.fault, cause.sentence, failure.case, given, got, expected, cases=[f.case for f in failures], **where
    )


def _row(name: str, q: Quantized, row: int) -> dict[str, Any]:
    scheme = q.recipe.scheme
    scales = q.scales if scheme.per_tensor else q.scales[row // (scheme.block[0] or 1)]
    exhibit = {name: shown(q.codes[row], scheme.element), f"{name}_scales": shown(scales, scheme.scale_format)}
    return exhibit | ({} if q.global_scale is None else {f"{name}_global_scale": shown(q.global_scale)})


def _dot_subjects(declared: Declarations) -> list[str]:
    formats = [fmt.name for fmt in declared.formats if fmt in DOT_FORMATS]
    return [*formats, *_units(declared)] if "dot" in declared.functions else []


def _check_dots(check: Check) -> None:
    for case in shipped().cases("dot", check.subject):
        for variant in case.variants:
            if check.wants(name := ".".join([case.id, *(key for key in variant.options if key != "unit")])):
                with check.attempt(name):
                    _check_dot(check, name, case.inputs | variant.options, variant.outputs["out"])
    check.verdict = "exact" if check.subject in UNITS else "bounded"


def _check_dot(check: Check, case: str, arguments: dict[str, Any], expected: np.ndarray) -> None:
    options = {k: v for k, v in arguments.items() if k != "unit" or accepts(check.declared, "dot", "unit")}
    operands = [options.pop(key) for key in ("a", "b", "a_format", "b_format")]
    got = as_result(check.backend.call("dot", *operands, **options), expected.shape, expected.dtype)
    if (wrong := differing(got, expected)).any():
        cause, where = dot_cause(check.backend, arguments, got, wrong), locate(wrong)
        (row,) = where["place"]
        given = {k: shown(v[row]) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
        got_row, expected_row = ({"out": shown(out[row])} for out in (got, expected))
        check.report(Finding(cause.fault, cause.sentence, case, given, got_row, expected_row, **where))


OPERATIONS = (Operation("scaled_mm", _product_subjects, _check_products), Operation("dot", _dot_subjects, _check_dots))
