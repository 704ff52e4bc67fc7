"""The value of every code of each format."""

import pytest

from fpsim.harness.plugin import problems


@pytest.mark.operation("decode")
def test_decode(result):
    assert result.passed, problems(result)
