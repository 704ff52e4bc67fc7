"""Quantized messages, and collectives over ranks of unequal amax."""

import pytest

from fpsim.harness.plugin import problems


@pytest.mark.operation("wire_encode")
def test_wire_encode(result):
    assert result.passed, problems(result)


@pytest.mark.operation("wire_decode")
def test_wire_decode(result):
    assert result.passed, problems(result)


@pytest.mark.operation("run_collective")
def test_run_collective(result):
    assert result.passed, problems(result)
