"""Block quantization: the laws, and the bits of the dialect that the backend declares or turns out to speak."""

import pytest

from fpsim.harness.plugin import problems


@pytest.mark.operation("quantize")
def test_quantize(result):
    assert result.passed, problems(result)
