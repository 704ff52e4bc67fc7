"""A backend that does not start is reported once, here: skipped if a library is missing, an error otherwise."""

import pytest


@pytest.mark.operation("load")
def test_the_backend_loads_and_declares_something(evidence):
    """It can be imported, it spells its names right, and it has a function with a subject to check it on."""
    evidence.assert_answered()


@pytest.mark.operation("load")
def test_an_emulated_kernel_survives_its_first_calls(evidence):
    """It stays inside its buffers, and has the barriers that it needs."""
    evidence.assert_nothing_else()
