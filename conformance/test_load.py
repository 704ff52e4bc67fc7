"""A backend that does not start is reported once, here: skipped if a library is missing, an error otherwise."""

import pytest

from fpsim.harness.plugin import problems


@pytest.mark.operation("load")
def test_load(result):
    assert result.passed, problems(result)
