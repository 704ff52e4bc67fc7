"""Dot products: exact on summable data, and bit for bit under each unit that a backend declares."""

import pytest

from fpsim.harness.plugin import problems


@pytest.mark.operation("dot")
def test_dot(result):
    assert result.passed, problems(result)
