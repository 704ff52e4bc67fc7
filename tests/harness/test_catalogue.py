"""`fpsim faults` scores the whole catalogue; these tests pin what the score cannot show."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.harness.core.findings import FAULT_CLASSES
from fpsim.harness.ops import run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.report import scoring
from fpsim.harness.report.scoring import catalogue
from fpsim.harness.sources.backend import Backend

FAULTS = {fault.name: fault for fault in catalogue()}


def examine(operation, subject, **backend):
    return run_check(
        Backend.of(lambda: SimpleNamespace(**backend)), operation, subject, Settings(max_elements=1, examples=2)
    )


def test_every_class_is_planted():
    assert len(FAULTS) == len(catalogue()) >= 60
    assert {fault.fault for fault in catalogue()} == set(FAULT_CLASSES) - {"unclassified", "out-of-bounds", "race"}


def test_the_score_fails_when_a_fault_survives_or_a_correct_kernel_is_accused():
    buggy = FAULTS["quantize-ties-away"]
    (correct,) = [variant for variant in scoring.correct_variants() if variant.name == "nvfp4:torchao"]
    assert scoring.score(buggy).as_it_should and scoring.score(correct).as_it_should
    survivor, accused = (
        scoring.score(replace(buggy, make=correct.make)),
        scoring.score(replace(correct, make=buggy.make)),
    )
    assert not survivor.as_it_should and not accused.as_it_should
    assert [line[:8] for line in scoring.scoreboard([survivor, accused])][:2] == ["SURVIVED", "FALSE AL"]


def test_two_independent_bugs_are_two_findings():
    jax_bug = FAULTS["quantize-global-not-on-elements"].make("nvfp4").quantize

    def quantize(x, recipe, *, global_scale=None):
        return jax_bug(np.where(np.isnan(x), np.zeros_like(x), x), recipe, global_scale=global_scale)

    result = examine("quantize", "nvfp4", RECIPES=["nvfp4"], quantize=quantize)
    assert [finding.fault for finding in result.findings] == ["zero-collapse", "special-value"]


def test_a_pair_of_faults_that_a_round_trip_hides_is_found_twice():
    pair = {op: getattr(FAULTS[f"{op}-nibbles-swapped"].make("mxfp4"), op) for op in ("quantize", "dequantize")}
    x = np.resize(np.array([6, 1, -2, 0.5], np.float32), 32)
    assert np.array_equal(pair["dequantize"](pair["quantize"](x, "mxfp4")), x)
    for operation in pair:
        result = examine(operation, "mxfp4", RECIPES=["mxfp4"], LAYOUT="packed", **pair)
        assert [finding.fault for finding in result.findings] == ["nibble-order"]


def test_noise_is_not_given_a_class():
    def encode(x, format, **policy):
        return fpsim.encode(x, format, **policy) ^ (np.arange(x.size, dtype=np.uint8).reshape(x.shape) * 37 & 0x1C)

    assert [f.fault for f in examine("encode", "e4m3fn", FORMATS=["e4m3fn"], encode=encode).findings] == [
        "unclassified"
    ]


@pytest.mark.parametrize(("slack", "verdict"), [(0, "fail"), (2**-8, "lawful")])
def test_a_narrow_multiplier_needs_declared_slack(slack, verdict):
    quantize = FAULTS["quantize-bfloat16-multiplier"].make("nvfp4").quantize
    assert examine("quantize", "nvfp4", RECIPES=["nvfp4"], SLACK=slack, quantize=quantize).verdict == verdict


def test_lawful_differences_in_casts_are_noted_not_failed():
    def encode(x, format, **policy):
        return np.where(np.isnan(x), np.uint8(8), fpsim.encode(x, format, **policy))

    result = examine("encode", "e2m1", FORMATS=["e2m1"], encode=encode)
    assert (result.verdict, result.notes) == ("exact", ["nan input gives 0x08 (-0), a lawful choice"])
    assert examine("encode", "e2m1", FORMATS=["e2m1"], TOTAL=True, encode=encode).verdict == "fail"


@pytest.mark.slow
def test_huge_finds_an_offset_that_wraps_at_32_bits():
    import fastpath

    def quantize(x, recipe, wraps):
        packed = fastpath.quantize(x, recipe)
        if wraps and x.size > 2**31:
            packed.data[2**31 // x.shape[1] :] = packed.data[: len(x) - 2**31 // x.shape[1]]
        return packed

    for wraps, faults in ((False, []), (True, ["index-overflow"])):
        module = SimpleNamespace(RECIPES=["mxfp4"], quantize=lambda x, recipe, wraps=wraps: quantize(x, recipe, wraps))
        result = run_check(
            Backend.of(lambda m=module: m), "quantize", "mxfp4", Settings(max_elements=1, huge=True, examples=1)
        )
        assert [finding.fault for finding in result.findings] == faults
