"""No failure is lost: not behind a lesser one, an excuse, a choice of tests or a bug of another kind."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.harness.core.errors import NOT_RUN
from fpsim.harness.core.results import Error
from fpsim.harness.ops import checks_of, run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.runner.excuses import Excuse
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.declarations import Pins
from tests.suite.running import results, run, write


def examine(operation, subject, function, tensors=(), **declared):
    kind = "FORMATS" if operation in ("encode", "decode") else "RECIPES"
    module = SimpleNamespace(**{operation: function, kind: [subject]}, **declared)
    return run_check(Backend.of(lambda: module), operation, subject, Settings((), tensors, 2, max_elements=1))


def graded(result):
    return [(finding.fault, finding.severity) for finding in result.findings]


def negated(q):
    return replace(q, codes=q.codes ^ np.uint8(q.recipe.scheme.element.sign_mask))


def loses_nan(x, format, **options):
    return fpsim.encode(np.where(np.isnan(x), 0, x).astype(x.dtype), format, **options)


@pytest.mark.parametrize("subject", ["nvfp4", "nvfp4:torchao", "fp8-e4m3fn-row", "mxfp8-e4m3"])
def test_small_float16_weights_are_judged(subject):
    def quantize(x, recipe):
        q = fpsim.quantize(x, recipe)
        largest = np.abs(x).max(None if q.recipe.scheme.two_level else -1, keepdims=True, initial=0)
        small = (x.dtype == np.float16) & (largest > 2**-11) & (largest < 2**-6)
        return replace(q, codes=np.where(small, negated(q).codes, q.codes))

    assert examine("quantize", subject, quantize).findings[0].severity == "major"


def test_lost_nan_is_not_a_blank_tail_and_hides_no_other_mode():
    assert graded(examine("encode", "e4m3fn", loses_nan)) == [("special-value", "edge")]

    def encode(x, format, rounding="nearest-even"):
        return loses_nan(x, format, rounding="up" if rounding == "toward-zero" else rounding)

    assert {"rounding", "special-value"} == {finding.fault for finding in examine("encode", "e4m3fn", encode).findings}


def test_a_users_large_tensor_is_not_dropped_beside_an_edge_finding(tmp_path):
    np.save(tmp_path / "w.npy", np.ones((1100, 2048), np.float32))

    def encode(x, format):
        return loses_nan(x, format) ^ np.uint8(0x10 if x.shape == (1100, 2048) else 0)

    assert examine("encode", "e4m3fn", encode, (tmp_path / "w.npy",)).findings[0].severity == "major"


def test_a_mismatch_that_no_hypothesis_covers_is_a_finding():
    def encode(x, format, **options):
        return np.where((x > -1000) & (x < -0.001), np.uint8(3), fpsim.encode(x, format, **options))

    assert examine("encode", "e8m0", encode, TOTAL=True).verdict == "fail"


def test_overwriting_the_input_hides_no_other_bug():
    def quantize(x, recipe):
        q = negated(fpsim.quantize(x, recipe))
        x[np.isnan(x)] = 0
        return q

    faults = [finding.fault for finding in examine("quantize", "mxfp4", quantize).findings]
    assert "state" in faults
    assert len(faults) > 1


def test_experts_are_said_to_share_a_scale_only_if_equal_scales_mend_them():
    def quantize(x, recipe, global_scale=None):
        q = fpsim.quantize(x, recipe, global_scale=global_scale)
        return negated(q) if np.ndim(global_scale) else q

    (finding,) = examine("quantize", "nvfp4", quantize).findings
    assert finding.fault != "scale-shared"


def test_declining_all_ordinary_data_is_an_error():
    def quantize(x, recipe):
        if x.any():
            raise NotImplementedError
        return fpsim.quantize(x, recipe)

    result = examine("quantize", "mxfp4:ocp", quantize)
    assert (result.verdict, result.dialect) == ("error", None)


def test_cases_that_never_ran_are_not_excused_by_one_of_them():
    cases, excuse = ["quantize/mxfp4/zero-block", "quantize/mxfp4/ties"], Excuse("", "slow", "quantize/mxfp4/zero-*")
    assert excuse.covers("kernel", Error("timed out", cases[:1]))
    assert not excuse.covers("kernel", Error(f"{NOT_RUN} timed out", cases))


def test_a_bare_functions_first_answer_is_judged(tmp_path):
    source = """
        import fpsim
        calls = []
        def quantize(x):
            q = fpsim.quantize(x, "mxfp4")
            calls.append(1)
            return q.codes ^ (8 if len(calls) == 1 else 0), q.scales
    """
    backend = Backend.open(f"{write(tmp_path / 'first.py', source)}:quantize", Pins(("mxfp4",)), in_process=True)
    assert run_check(backend, "quantize", "mxfp4", Settings(examples=1, max_elements=1)).verdict == "fail"


def test_an_objects_own_attributes_are_no_misspelled_declarations():
    module = SimpleNamespace(device="cpu", layout="mine", VERSION="1", RECIPES=["mxfp4"], quantize=fpsim.quantize)
    assert checks_of(Backend.of(lambda: module).declared) == [("quantize", "mxfp4")]


def test_choosing_tests_hides_no_failure_to_load(tmp_path):
    good = write(tmp_path / "good.py", "from fpsim import decode\nFORMATS = ['e2m1']\n")
    broken = write(tmp_path / "broken.py", "raise RuntimeError('no driver')\n")
    status, _ = run("fpsim", "check", good, broken, "-k", "e2m1", "--report", tmp_path)
    assert (status, sorted(verdict["verdict"] for verdict in results(tmp_path)["verdicts"])) == (1, ["error", "exact"])


def test_a_lost_nan_and_a_truncated_output_are_two_findings():
    def dequantize(q, dtype="float32"):
        values = fpsim.dequantize(replace(q, codes=np.where(q.codes & 0x7F == 0x7F, q.codes - 1, q.codes)))
        if dtype == "bfloat16":
            values = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
        return values.astype(dtype)

    result = examine("dequantize", "fp8-e4m3fn-tensor", dequantize)
    assert graded(result) == [("rounding", "minor"), ("special-value", "edge")]


@pytest.mark.parametrize(("mixes", "verdict"), [(True, "error"), (False, "bounded")])
def test_raising_on_a_pairing_is_a_refusal_only_if_it_always_raises(mixes, verdict):
    def scaled_mm(a, b):
        if a.recipe != b.recipe and (not mixes or b.shape[0] > 3):
            raise IndexError
        return fpsim.scaled_mm(a, b)

    module = SimpleNamespace(RECIPES=["fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128"], scaled_mm=scaled_mm)
    result = run_check(Backend.of(lambda: module), "scaled_mm", "fp8-e4m3fn-128x128", Settings(max_elements=1))
    assert result.verdict == verdict


def test_raising_on_its_only_pairing_is_an_error():
    def scaled_mm(a, b):
        raise NotImplementedError if a.recipe == b.recipe else IndexError("off the end")

    module = SimpleNamespace(RECIPES=["fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128"], scaled_mm=scaled_mm)
    (error,) = run_check(Backend.of(lambda: module), "scaled_mm", "fp8-e4m3fn-128x128").errors
    assert "off the end" in error.cause
