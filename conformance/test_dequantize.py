"""Dequantization of codes and scales that are made directly, since a round trip hides faults that come in pairs."""

import pytest

from fpsim.harness.runner.evidence import four_bit, has_byte_scales, names_a_dialect, two_level

pytestmark = pytest.mark.operation("dequantize")


def test_every_call_is_answered(evidence):
    """The backend returns the right shapes and dtypes, or declines; it does not raise, crash or hang."""
    evidence.assert_answered()


def test_no_zero_collapse(evidence):
    """A product that the output type can hold is never zero, however small the scales are."""
    evidence.assert_free_of("zero-collapse", on="product")


@pytest.mark.operation("dequantize", when=two_level)
def test_the_global_scale_is_applied_once(evidence):
    """It multiplies or divides each value once, as its convention says."""
    evidence.assert_free_of("global-scale", on="product")


def test_the_block_scale_is_applied_once(evidence):
    """Each element is multiplied by its block's scale, with all of that scale's bits."""
    evidence.assert_free_of("block-scale", "unrounded-scale", on="product")


def test_codes_and_scales_are_decoded_in_their_formats(evidence):
    """Subnormals, the top binade, NaN the ends of E8M0 and those of the output type included."""
    evidence.assert_free_of("wrong-format", "e8m0-decode", "subnormal", "overflow", "special-value", on="product")


def test_the_product_is_rounded_to_nearest(evidence):
    """It is formed in float32, and rounded once to the output type."""
    evidence.assert_free_of("rounding", "operation-order", on="product")


@pytest.mark.operation("dequantize", when=names_a_dialect)
def test_the_bits_are_the_declared_dialects(evidence):
    """A recipe that names a dialect gets that order of applying the scales."""
    evidence.assert_free_of("dialect", on="dialect")


@pytest.mark.operation("dequantize", when=four_bit)
def test_the_even_element_is_the_low_nibble(evidence):
    """Each byte holds two adjacent FP4 codes, in that order."""
    evidence.assert_free_of("nibble-order", on="product")


def test_each_block_gets_its_own_scale(evidence):
    """Scales are read from the declared layout, and neither blocks nor experts share one."""
    evidence.assert_free_of("scale-index", "scale-shared", on="product")


def test_a_short_last_block_is_right(evidence):
    """The block size is the recipe's, whatever the number of scales."""
    evidence.assert_free_of("ragged", on="ragged")


@pytest.mark.operation("dequantize", when=has_byte_scales)
def test_padding_is_never_read(evidence):
    """The values do not change with the bytes in the padding of the scales."""
    evidence.assert_free_of("padding", on="padding")


def test_large_offsets_do_not_wrap(evidence):
    """Elements far into a tensor get what they would get at its start."""
    evidence.assert_free_of("index-overflow", on="product")


def test_every_output_is_written(evidence):
    """No part of the result is left as it was before the call."""
    evidence.assert_free_of("unwritten", on="product")


def test_views_give_the_same_bits(evidence):
    """A transposed, sliced or offset view gives what its contiguous copy gives. Refusing one is allowed."""
    evidence.assert_free_of("stride", on="stride")


def test_calls_do_not_affect_each_other(evidence):
    """The same input gives the same bits again, and a call changes neither its input nor an earlier result."""
    evidence.assert_free_of("state")


def test_nothing_else_is_wrong(evidence):
    """No answer is wrong in a way that the tests above do not name."""
    evidence.assert_nothing_else()
