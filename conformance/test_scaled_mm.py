"""Scaled products: exact where every order of summation agrees, and inside a derived bound elsewhere."""

import pytest

from fpsim.harness.plugin import problems


@pytest.mark.operation("scaled_mm")
def test_scaled_mm(result):
    assert result.passed, problems(result)
