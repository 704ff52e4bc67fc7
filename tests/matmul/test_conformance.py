"""The suite's checks of scaled_mm and dot: they name each fault, and leave correct backends alone."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.golden.cases.matmul import stored_problems
from fpsim.golden.cases.products import large
from fpsim.golden.problems import elements_of, scales_of
from fpsim.golden.store import shipped
from fpsim.harness.ops import run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.ops.matmul.mutants import LAWFUL, MUTANTS
from fpsim.harness.ops.matmul.mutants.kernel import Kernel
from fpsim.harness.sources.backend import Backend


def checked(module, subject, operation="scaled_mm", **settings):
    return run_check(Backend.of(lambda: module), operation, subject, Settings(**{"max_elements": 1} | settings))


@pytest.mark.long
@pytest.mark.parametrize("fault", MUTANTS, ids=lambda fault: fault.name)
def test_each_fault_is_named(fault):
    result = checked(fault.make(fault.subject), fault.subject, fault.operation)
    assert ([finding.fault for finding in result.findings], result.errors) == ([fault.fault], [])


@pytest.mark.parametrize("variant", LAWFUL, ids=lambda variant: variant.name)
def test_no_false_alarm(variant):
    assert checked(variant.make(variant.subject), variant.subject).verdict == "bounded"


@pytest.mark.parametrize("operation", ["scaled_mm", "dot"])
@pytest.mark.parametrize("unit", fpsim.UNITS)
def test_declared_units_are_checked_bit_for_bit(implementation, operation, unit):
    functions = {operation: getattr(implementation, operation)}
    result = checked(SimpleNamespace(RECIPES=fpsim.SCHEMES, MATRIX_UNITS=[unit], **functions), unit, operation)
    assert (result.verdict, result.unchecked) == ("exact", {})


@pytest.mark.parametrize("scheme", fpsim.SCHEMES)
def test_no_expected_output_is_zero(scheme):
    recipe = fpsim.get_recipe(scheme)
    stored = [problem for case in shipped().cases("scaled_mm", scheme) for problem in stored_problems(case)]
    for problem in (*stored, *large((recipe, recipe), (1, 1))):
        low, high = (bound.astype(np.float64) for bound in problem.interval())
        assert (problem.expected.astype(np.float64) != 0).all(), problem.label
        assert np.isfinite(high - low).all(), problem.label


def test_scales_have_distinct_prime_factors():
    (problem, *_) = stored_problems(shipped().cases("scaled_mm", "nvfp4")[0])
    groups = [x for q in (problem.a, problem.b) for x in (scales_of(q), q.global_scale)]
    odd_parts = [{n // (n & -n) for n, _ in map(float.as_integer_ratio, np.ravel(x).tolist())} for x in groups]
    assert odd_parts == [{3}, {7}, {5}, {11}]
    assert elements_of(problem.a).any()


def test_a_narrow_accumulator_is_measured_and_passes():
    backend = SimpleNamespace(RECIPES=["fp8-e5m2-row"], scaled_mm=partial(fpsim.scaled_mm, unit="ada"))
    result = checked(backend, "fp8-e5m2-row")
    assert (result.verdict, result.observed) == ("bounded", {"accumulator_bits": 14})


def test_a_fault_without_a_class_is_not_guessed():
    backend = Kernel(sums=lambda a, b, split_k: (a @ b.T)[::-1]).backend("fp8-e4m3fn-tensor")
    assert [finding.fault for finding in checked(backend, "fp8-e4m3fn-tensor").findings] == ["unclassified"]


def test_scales_cached_by_shape_are_a_fault_of_state():
    def make():
        seen = {}
        return Kernel(scales=lambda scales, side: seen.setdefault((side, scales.shape), scales)).backend("mxfp4")

    assert [finding.fault for finding in run_check(Backend.of(make), "scaled_mm", "mxfp4").findings] == ["state"]


def test_a_finding_replays_from_its_case():
    backend = Kernel(alpha=lambda a, b: a).backend("nvfp4")
    (finding,) = checked(backend, "nvfp4").findings
    assert "b's global scale is left out" in finding.sentence
    again = checked(backend, "nvfp4", cases=(finding.case,))
    assert (again.checked, again.findings[0].got) == (1, finding.got)


def test_the_global_scales_convention_follows_quantize():
    def divided(a, b, **options):
        return fpsim.scaled_mm(replace(a, recipe="nvfp4:te"), replace(b, recipe="nvfp4:te"), **options)

    backend = SimpleNamespace(RECIPES=["nvfp4"], scaled_mm=divided)
    assert checked(backend, "nvfp4").findings[0].fault == "scale-misapplied"
    backend.quantize = lambda x, recipe: fpsim.quantize(x, "nvfp4:te")
    assert checked(backend, "nvfp4").verdict == "bounded"


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4-2d"])
def test_a_backend_of_whole_blocks_gets_only_those(recipe):
    def aligned_only(a, b, **options):
        assert not any((np.array(q.shape) % q.recipe.scheme.block).any() for q in (a, b))
        return fpsim.scaled_mm(a, b, **options)

    result = checked(SimpleNamespace(RECIPES=[recipe], MULTIPLE_OF="block", scaled_mm=aligned_only), recipe)
    assert (result.verdict, [why for why in result.unchecked if "real models" not in why]) == ("bounded", [])


def test_a_wrong_shape_is_an_error():
    backend = SimpleNamespace(RECIPES=["mxfp4"], scaled_mm=lambda a, b: fpsim.scaled_mm(a, b).ravel())
    result = checked(backend, "mxfp4")
    assert result.verdict == "error"
    assert "wrong shape" in result.errors[0].cause
