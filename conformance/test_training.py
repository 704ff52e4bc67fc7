"""Quantized layers: their outputs, their gradients, and the steps of NVFP4 pretraining."""

import pytest

from fpsim.harness.plugin import problems


@pytest.mark.operation("linear_step")
def test_linear_step(result):
    assert result.passed, problems(result)


@pytest.mark.operation("fake_quantize")
def test_fake_quantize(result):
    assert result.passed, problems(result)


@pytest.mark.operation("blockwise_linear")
def test_blockwise_linear(result):
    assert result.passed, problems(result)


@pytest.mark.operation("quantize_stochastic")
def test_quantize_stochastic(result):
    assert result.passed, problems(result)


@pytest.mark.operation("hadamard")
def test_hadamard(result):
    assert result.passed, problems(result)
