"""The suite's checks of training and communication, on wrong backends and on right ones."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import fpsim
from fpsim.harness.ops import operations, run_check
from fpsim.harness.ops.training import mutants as training
from fpsim.harness.ops.wire import mutants as wire
from fpsim.harness.sources.backend import Backend
from tests.training.support import need_torch

OPERATIONS = list(dict.fromkeys(fault.operation for fault in training.MUTANTS + wire.MUTANTS))
SENTENCES = {
    "no-bias-gradient": "The bias gets no gradient",
    "wide-weight-backward": "unquantized weight",
    "noise-too-low": "Biased",
    "noise-slightly-low": "Biased",
    "carry-masked": "Not a neighbour",
    "stuck-seed": "Same noise",
    "fp8-dtype-ignored": "FP8 dtype is ignored",
    "output-dtype-ignored": "output dtype is ignored",
    "owner-keeps-sum": "different bits",
}


def result_of(variant):
    backend = Backend.of(lambda: variant.make(variant.subject))
    return run_check(backend, variant.operation, variant.subject)


@pytest.mark.parametrize("fault", training.MUTANTS + wire.MUTANTS, ids=lambda fault: fault.name)
def test_each_fault_is_named_by_the_evidence_alone(fault):
    result = result_of(fault)
    assert [finding.fault for finding in result.findings] == [fault.fault] and not result.errors
    assert SENTENCES.get(fault.name, "") in result.findings[0].sentence


@pytest.mark.parametrize("variant", training.LAWFUL + wire.LAWFUL, ids=lambda variant: variant.name)
def test_a_lawful_variant_raises_no_alarm(variant):
    assert result_of(variant).verdict in ("exact", "lawful")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_real_layers_and_codecs_conform(operation):
    need_torch()
    backend = Backend.open("fastpath-cpu", in_process=True)
    subjects = operations()[operation].subjects_of(backend.declared)
    for subject in {subjects[0], subjects[-1]}:
        result = run_check(backend, operation, subject)
        assert result.verdict in ("exact", "bounded") and not result.unchecked, result


def test_a_layer_that_takes_only_aligned_bfloat16_is_checked_on_that():
    def step(x, weight, grad_output, recipe, *, bias=None):
        assert x.dtype.name == "bfloat16" and not any(size % 128 for size in (*x.shape, *weight.shape))
        return fpsim.linear_step(x, weight, grad_output, recipe, bias=bias)

    layer = SimpleNamespace(RECIPES=["nvfp4"], DTYPES=["bfloat16"], MULTIPLE_OF=128, linear_step=step)
    result = run_check(Backend.of(lambda: layer), "linear_step", "nvfp4")
    assert (result.verdict, result.checked, sum(result.unchecked.values())) == ("exact", 1, 2)


WITHOUT_TORCH = """
import sys
from fpsim.harness.sources.backend import Backend
from fpsim.harness.ops import run_check

backend = Backend.open("fastpath-cpu", in_process=True)
assert run_check(backend, "hadamard", "16").verdict == "exact" and "torch" not in sys.modules
sys.modules["torch"] = None
result = run_check(backend, "linear_step", "nvfp4")
print(result.verdict, *result.unchecked)
"""


def test_without_torch_the_layers_are_unsupported():
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH], text=True, timeout=120)
    assert printed.startswith("unsupported") and "pip install" in printed
