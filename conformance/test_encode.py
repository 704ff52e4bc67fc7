"""Casts into each format: every code, midpoint and special value, under each rounding and overflow policy."""

import pytest

pytestmark = pytest.mark.operation("encode")


def test_every_call_is_answered(evidence):
    """The backend returns the right shapes and dtypes, or declines; it does not raise, crash or hang."""
    evidence.assert_answered()


def test_values_round_as_asked(evidence):
    """Each value goes to the neighbour that the rounding mode names, with the carry into the exponent."""
    evidence.assert_free_of("rounding", "e8m0-rule", on="rounding")


def test_ties_go_to_even(evidence):
    """Under nearest-even a midpoint gets the even code, and under nearest-away the larger magnitude."""
    evidence.assert_free_of("ties", on="rounding")


def test_values_are_rounded_once(evidence):
    """No narrower type comes before the cast, so every low bit of the input counts."""
    evidence.assert_free_of("double-rounding", on="double-rounding")


def test_subnormals_are_kept(evidence):
    """Values below the least normal are rounded like any others, not flushed."""
    evidence.assert_free_of("subnormal", on="subnormal")


def test_overflow_follows_the_policy(evidence):
    """A value beyond the range saturates or becomes non-finite, as asked, and no value inside it does."""
    evidence.assert_free_of("overflow", on="overflow")


def test_nan_and_the_sign_of_zero_are_kept(evidence):
    """NaN is neither lost nor made, and a format with one zero never gets the sign bit alone."""
    evidence.assert_free_of("special-value", on="special-value")


def test_the_codes_are_of_the_format_asked_for(evidence):
    """No sibling's bias or maximum stands in."""
    evidence.assert_free_of("wrong-format", on="wrong-format")


def test_stochastic_rounding_follows_its_random_bits(evidence):
    """A value goes up exactly when its fraction plus the random bits carries."""
    evidence.assert_free_of("stochastic", on="stochastic")


def test_any_length_is_right(evidence):
    """The last elements are cast too, whatever the kernel's step."""
    evidence.assert_free_of("ragged", on="bits")


def test_large_offsets_do_not_wrap(evidence):
    """Elements far into a tensor get what they would get at its start."""
    evidence.assert_free_of("index-overflow", on="bits")


def test_every_output_is_written(evidence):
    """No part of the result is left as it was before the call."""
    evidence.assert_free_of("unwritten", on="bits")


def test_views_give_the_same_bits(evidence):
    """A transposed, sliced or offset view gives what its contiguous copy gives. Refusing one is allowed."""
    evidence.assert_free_of("stride", on="stride")


def test_calls_do_not_affect_each_other(evidence):
    """The same input gives the same bits again, and a call changes neither its input nor an earlier result."""
    evidence.assert_free_of("state")


def test_nothing_else_is_wrong(evidence):
    """No answer is wrong in a way that the tests above do not name."""
    evidence.assert_nothing_else()
