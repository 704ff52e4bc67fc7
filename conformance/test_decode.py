"""The value of every code of each format."""

import pytest

pytestmark = pytest.mark.operation("decode")


def test_every_call_is_answered(evidence):
    """The backend returns the right shapes and dtypes, or declines; it does not raise, crash or hang."""
    evidence.assert_answered()


def test_codes_are_read_in_the_format_asked_for(evidence):
    """No sibling's bias stands in, and an E8M0 byte is 2^(byte - 127) from 0 to 254."""
    evidence.assert_free_of("wrong-format", "e8m0-decode", on="bits")


def test_subnormal_codes_have_their_values(evidence):
    """They are not flushed, and have no implicit one."""
    evidence.assert_free_of("subnormal", on="bits")


def test_the_top_binade_holds_numbers(evidence):
    """Only the format's own special codes are NaN or infinite."""
    evidence.assert_free_of("overflow", on="bits")


def test_nan_and_the_sign_of_zero_are_kept(evidence):
    """A NaN code is never a number."""
    evidence.assert_free_of("special-value", on="bits")


def test_any_length_is_right(evidence):
    """The last codes are read too, whatever the kernel's step."""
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
