"""The suite on fused kernels. `fpsim faults` scores the whole catalogue; these pin what its score cannot show."""

from dataclasses import replace

import numpy as np
import pytest

import fpsim
from fpsim.harness.core.errors import BackendError
from fpsim.harness.ops import checks_of, run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.ops.fused.mutants import MUTANTS, NORM, SILU
from fpsim.harness.ops.fused.mutants.kernels import Kernel, mean
from fpsim.harness.ops.fused.mutants.lawful import FP8, VARIANTS
from fpsim.harness.report.scoring import score
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.declarations import Pins, read_declarations


def examine(subject, kernel, max_elements=1, **declarations):
    backend = Backend.of(lambda: kernel.backend(**declarations)(subject))
    return run_check(backend, "fused_quantize", subject, Settings(max_elements=max_elements))


@pytest.mark.parametrize("name", VARIANTS)
def test_a_lawful_kernel_passes_and_has_its_chain_named(name):
    producer, kernel = VARIANTS[name]
    result = examine(f"{producer}@{FP8}", kernel)
    assert result.verdict == "bounded"
    assert result.observed.get("chain") == (None if name == "sglang-silu" else kernel.rounds or "none")


@pytest.mark.parametrize("mutant", [m for m in MUTANTS if "#" in m.bug], ids=lambda mutant: mutant.name)
def test_a_public_report_is_named_and_blamed_on_the_right_half(mutant):
    (finding,) = score(mutant).result.findings
    half = "producer" if mutant.fault in ("clamp", "activation", "rounding-chain") else "quantizer"
    assert finding.fault == mutant.fault and finding.sentence.startswith(f"The {half} is at fault")


def test_an_unknown_activation_is_blamed_on_the_producer():
    (finding,) = examine(SILU, Kernel(sigmoid=lambda gate: np.clip(gate / 6 + 0.5, 0, 1))).findings
    assert finding.sentence.startswith("The producer is at fault")


def test_an_unknown_rms_is_blamed_on_the_producer():
    (finding,) = examine(NORM, Kernel(mean_square=lambda h, _: mean(np.square(h[..., ::2])))).findings
    assert finding.fault == "normalization" and "its RMS is wrong" in finding.sentence


def test_wrong_scales_over_right_values_are_blamed_on_the_quantizer():
    def quantizer(y, recipe, _, **__):
        return fpsim.quantize(y, recipe, scales=fpsim.quantize(y, recipe).scales * np.float32(1.1))

    (finding,) = examine(SILU, Kernel(quantizer=quantizer)).findings
    assert finding.sentence.startswith("The quantizer is at fault")


def test_a_kernel_that_returns_zeros_fails():
    def quantizer(y, recipe, _, **__):
        return replace(q := fpsim.quantize(y, recipe), codes=np.zeros_like(q.codes))

    assert [finding.severity for finding in examine(NORM, Kernel(quantizer=quantizer)).findings] == ["major"]


def test_a_sum_that_stops_short_in_wide_rows_needs_a_large_shape():
    kernel = Kernel(mean_square=lambda h, _: np.square(h[..., :8192]).sum(-1, keepdims=True) / h.shape[-1])
    assert examine(NORM, kernel).verdict == "bounded"
    assert [finding.fault for finding in examine(NORM, kernel, 50_000).findings] == ["normalization"]


def test_a_producer_with_no_fused_function_is_an_error():
    backend = type("Backend", (), {"RECIPES": [FP8], "quantize": staticmethod(fpsim.quantize)})()
    with pytest.raises(BackendError, match="no fused_quantize"):
        checks_of(read_declarations(backend, Pins(producers=("rmsnorm",))))


def test_a_tall_tensor_is_judged_to_its_last_row():
    def quantizer(y, recipe, _, **__):
        return fpsim.quantize(y[np.arange(len(y)) % 65536], recipe)

    backend = Backend.of(lambda: Kernel(quantizer=quantizer).backend()("silu-mul@mxfp4"))
    result = run_check(backend, "fused_quantize", "silu-mul@mxfp4", Settings(large_cases=("size-65539x32",)))
    assert [finding.trigger for finding in result.findings] == ["shape [65661, 64], with rows counted from 65152"]


def test_right_scales_are_never_called_misplaced():
    def quantizer(y, recipe, _, **__):
        q = fpsim.quantize(y, recipe)
        q.codes[..., len(y) // 4 * 4 :, :] = 0
        return q

    assert [finding.fault for finding in examine(SILU, Kernel(quantizer=quantizer)).findings] == ["unwritten"]


def test_a_chain_of_unknown_steps_is_refused():
    with pytest.raises(ValueError, match="unknown rmsnorm step 'sigmoid'"):
        checks_of(read_declarations(Kernel().backend()(NORM), Pins(chain="sigmoid")))


def test_outputs_that_are_left_at_zero_are_not_called_inverted():
    def quantizer(y, recipe, _, **__):
        q = fpsim.quantize(y, recipe)
        return replace(q, codes=np.zeros_like(q.codes), scales=np.zeros_like(q.scales))

    assert [finding.fault for finding in examine(NORM, Kernel(quantizer=quantizer)).findings] == ["unwritten"]
