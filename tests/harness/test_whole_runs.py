"""Declarations, flags and expected failures mean what they say, from Python as from the command."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim import testing
from fpsim.harness.core.errors import BackendError
from fpsim.harness.core.results import Error, Result
from fpsim.harness.report.summary import run_lines
from fpsim.harness.runner import launch
from fpsim.harness.sources.bare import adapt
from fpsim.harness.sources.declarations import Pins, read_declarations

conforms = partial(testing.assert_conforms, max_elements=1, examples=1)


def test_an_error_needs_an_entry_for_each_of_its_cases(tmp_path):
    def quantize(x, recipe):
        if not np.isfinite(x).all():
            raise ValueError
        return fpsim.quantize(x, recipe)

    def check(*cases):
        entries = (f'[[expected]]\ncase = "quantize/mxfp4/{case}"\nreason = "known"\n' for case in cases)
        (known := tmp_path / "known.toml").write_text("".join(entries))
        module = SimpleNamespace(RECIPES=["mxfp4"], quantize=quantize)
        return conforms(module, expected_failures=known, case=["quantize/*/nan.f32", "quantize/*/inf*.f32"])

    with pytest.raises(AssertionError, match="ValueError"):
        check("nan.f32")
    check("nan.f32", "inf*")


def test_the_first_call_of_quantize_is_judged_beside_a_dequantize():
    calls = []

    def quantize(x, recipe):
        calls.append(q := fpsim.quantize(x, recipe))
        q.codes[...] ^= 8 if len(calls) == 1 else 0
        return q

    with pytest.raises(AssertionError, match="state"):
        conforms(SimpleNamespace(RECIPES=["nvfp4"], quantize=quantize, dequantize=fpsim.dequantize))


def test_a_slight_error_in_one_output_hides_no_worse_one():
    def linear_step(x, weight, grad_output, recipe, bias=None):
        step = fpsim.linear_step(x, weight, grad_output, recipe, bias=bias)
        return step._replace(output=step.output * np.float32(1 + 2**-10), grad_weight=0 * step.grad_weight)

    with pytest.raises(AssertionError, match="severity  major"):
        conforms(SimpleNamespace(RECIPES=["mxfp4"], linear_step=linear_step), dtype="float32", fail_on="major")


def test_a_recipe_that_nothing_takes_is_no_pass():
    module = SimpleNamespace(FORMATS=["e2m1"], decode=fpsim.decode, quantize_fp4=fpsim.quantize)
    with pytest.raises(AssertionError, match="nothing was checked under mxfp4"):
        conforms(module, recipe="mxfp4")


def test_a_case_that_matches_nothing_is_named():
    with pytest.raises(testing.VacuousComparison, match="no case matches decode/e2m1/typo"):
        conforms(SimpleNamespace(FORMATS=["e2m1"], decode=fpsim.decode), case="decode/e2m1/typo")


def test_a_helper_named_close_is_left_alone():
    conforms(SimpleNamespace(FORMATS=["e2m1"], decode=fpsim.decode, close=np.allclose))


def test_no_slack_overrides_a_declared_one():
    assert read_declarations(SimpleNamespace(SLACK=2**-8), Pins(slack=0.0)).slack == 0


def test_declarations_need_not_be_builtin_types():
    declared = {"EXPECTED_FAILURES": Path("k.toml"), "MAX_ELEMENTS": np.int64(9), "DEVICE": np.str_("cuda")}
    module = SimpleNamespace(**declared, VERSIONS={"torch": np.str_("2")}, CONVENTIONS="mine")
    constants = read_declarations(module, Pins()).constants
    assert constants == declared | {"EXPECTED_FAILURES": "k.toml", "VERSIONS": {"torch": "2"}, "CONVENTIONS": ["mine"]}
    assert "mine" in adapt(module, "quantize", Pins(("mxfp4",)), lambda x: fpsim.quantize(x, "mxfp4")).CONVENTIONS


def test_the_projects_own_pytest_options_do_not_reach_the_suite(monkeypatch):
    monkeypatch.setattr(launch.os, "environ", {"PYTEST_ADDOPTS": "-k unit"})
    monkeypatch.setattr(launch.pytest, "main", lambda _: "PYTEST_ADDOPTS" in launch.os.environ)
    assert not launch.run_suite([])


def test_every_subject_with_an_error_is_named():
    results = [Result("b", "decode", name, "error", errors=[Error("raised", ["x"])]) for name in ("p1", "p2", "p3")]
    assert list(run_lines([], results, 80))[-1][0].endswith("p1, p2, p3")


def test_an_argument_for_a_whole_module_is_refused(tmp_path):
    (module := tmp_path / "casts.py").write_text("from fpsim import encode\nFORMATS = ['e2m1']\n")
    with pytest.raises(BackendError, match="--arg is for a single function"):
        conforms(str(module), arg=["block=32"], in_process=True)
