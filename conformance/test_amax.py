"""The largest finite magnitude of a tensor, wherever it lies."""

import pytest

from fpsim.harness.plugin import problems


@pytest.mark.operation("amax")
def test_amax(result):
    assert result.passed, problems(result)
