"""Arithmetic units that speak rows: the exact result, rounded once, with IEEE 754's exceptions."""

import pytest

from fpsim import Flags

pytestmark = pytest.mark.operation("arithmetic")


def test_every_row_is_answered(evidence):
    """The device repeats each row with its result; it does not crash or hang."""
    evidence.assert_answered()


def test_the_exact_result_is_rounded_once(evidence):
    """In the declared mode, with no narrower step on the way."""
    evidence.assert_free_of("rounding", "ties", "double-rounding", on="out")


def test_both_ends_of_the_range_follow_the_policy(evidence):
    """Subnormals are kept unless a flush is declared, and overflow saturates only if that is."""
    evidence.assert_free_of("subnormal", "overflow", on="out")


def test_zeros_infinities_and_nan_follow_ieee_754(evidence):
    """Any NaN will do for another."""
    evidence.assert_free_of("special-value", on="out")


def test_each_flag_is_raised_exactly_when_it_should_be(evidence):
    """Underflow goes by the declared tininess."""
    evidence.assert_free_of(*(f"{flag.words}-flag" for flag in Flags), on="flags")


def test_nothing_else_is_wrong(evidence):
    """No answer is wrong in a way that the tests above do not name."""
    evidence.assert_nothing_else()
