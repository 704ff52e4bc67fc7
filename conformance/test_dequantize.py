"""Dequantization of hand-made codes and scales, apart from quantize, since a round trip hides paired faults."""

import pytest

from fpsim.harness.plugin import problems


@pytest.mark.operation("dequantize")
def test_dequantize(result):
    assert result.passed, problems(result)
