"""The largest finite magnitude of a tensor, wherever it lies."""

import pytest

pytestmark = pytest.mark.operation("amax")


def test_every_call_is_answered(evidence):
    """The backend returns the right shapes and dtypes, or declines; it does not raise, crash or hang."""
    evidence.assert_answered()


def test_the_last_elements_count(evidence):
    """Whatever the tensor's size."""
    evidence.assert_free_of("ragged", on="ragged")


def test_nan_and_infinity_are_ignored(evidence):
    """They would spoil the global scale, and with it every block."""
    evidence.assert_free_of("special-value", on="special-value")


def test_nothing_else_is_wrong(evidence):
    """No answer is wrong in a way that the tests above do not name."""
    evidence.assert_nothing_else()
