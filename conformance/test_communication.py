"""Quantized messages, and collectives over ranks of unequal amax."""

import pytest

pytestmark = pytest.mark.operation("wire_encode", "wire_decode", "run_collective")


def test_every_call_is_answered(evidence):
    """The backend returns the right shapes and dtypes, or declines; it does not raise, crash or hang."""
    evidence.assert_answered()


@pytest.mark.operation("wire_encode", "wire_decode")
def test_each_row_has_its_own_scale_applied_once(evidence):
    """It is neither shared, dropped nor inverted, and a row of zeros stays zero."""
    evidence.assert_free_of("scale-shared", "scale-dropped", "scale-misapplied", "zero-amax")


@pytest.mark.operation("wire_encode", "wire_decode")
def test_codes_have_the_codecs_format_and_order(evidence):
    """In the direction asked for, with NaN kept."""
    evidence.assert_free_of("wrong-format", "nibble-order", "subnormal", "special-value")


@pytest.mark.operation("wire_encode", "wire_decode")
def test_values_are_rounded_once_to_nearest(evidence):
    """With ties to even, and no narrow type on the way."""
    evidence.assert_free_of("rounding", "double-rounding", "operation-order")


@pytest.mark.operation("wire_encode", "wire_decode")
def test_a_message_has_any_length(evidence):
    """A short last row counts what it lacks, and padding is zero."""
    evidence.assert_free_of("ragged", "padding")


@pytest.mark.operation("wire_decode")
def test_a_truncated_message_is_refused(evidence):
    """It is never decoded in part."""
    evidence.assert_free_of("truncated", on="truncated")


@pytest.mark.operation("run_collective")
def test_each_shard_is_read_with_its_senders_scale(evidence):
    """So ranks of unequal amax all end with the same bits."""
    evidence.assert_free_of("rank-scale", on="rank-scale")


@pytest.mark.operation("run_collective")
def test_shards_may_be_uneven_or_empty(evidence):
    """And need not be whole rows."""
    evidence.assert_free_of("ragged", on="ragged")


@pytest.mark.operation("run_collective")
def test_sums_are_rounded_once(evidence):
    """They are taken in float32, in the order of the ranks, and then given in the dtype asked for."""
    evidence.assert_free_of("operation-order", "double-rounding", "wrong-format")


def test_nothing_else_is_wrong(evidence):
    """No answer is wrong in a way that the tests above do not name."""
    evidence.assert_nothing_else()
