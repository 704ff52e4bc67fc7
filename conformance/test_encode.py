"""Casts into each format: every code, midpoint and special value, under each rounding and overflow policy."""

import pytest

from fpsim.harness.plugin import problems


@pytest.mark.operation("encode")
def test_encode(result):
    assert result.passed, problems(result)
