"""Block quantization: the laws, and the bits of the dialect that the backend declares or turns out to speak.

A fake quantizer, which returns values in place of codes and scales, is held to the same.
"""

import pytest

from fpsim.harness.runner.evidence import four_bit, has_byte_scales, names_a_dialect, two_level

pytestmark = pytest.mark.operation("quantize", "fake_quantize")


def test_every_call_is_answered(evidence):
    """The backend returns the right shapes and dtypes, or declines; it does not raise, crash or hang."""
    evidence.assert_answered()


def test_no_zero_collapse(evidence):
    """A block whose scale can be stored keeps its largest element, however small the tensor is."""
    evidence.assert_free_of("zero-collapse", on="no-collapse")


@pytest.mark.operation("quantize", "fake_quantize", when=two_level)
def test_the_global_scale_is_applied_once(evidence):
    """It is amax/2688 or the caller's, and goes once each into the block scales and the elements."""
    evidence.assert_free_of("global-scale", on="global-scale")


def test_each_block_scale_follows_its_amax(evidence):
    """A block's scale is amax/Q as nearly as its format allows, and is applied once."""
    evidence.assert_free_of("block-scale", "e8m0-rule", "e8m0-decode", on="block-scale")


def test_the_amax_is_taken_over_the_whole_block(evidence):
    """Every element of a block counts, by its magnitude, and no element of another."""
    evidence.assert_free_of("amax-window", on="block-scale")


def test_elements_are_divided_by_the_stored_scale(evidence):
    """Codes are made under the scale as it is stored, not as it was before rounding."""
    evidence.assert_free_of("unrounded-scale", on="nearest-codes")


def test_elements_are_rounded_once_to_the_nearest_code(evidence):
    """With no narrow type on the way, and with subnormal codes in use."""
    evidence.assert_free_of("rounding", "double-rounding", "operation-order", "subnormal", on="nearest-codes")


def test_ties_go_to_even(evidence):
    """An element halfway between two codes gets the even one. MX may send all ties away from zero, or toward it."""
    evidence.assert_free_of("ties", on="ties")


def test_negating_the_input_negates_the_result(evidence):
    """Rounding has no bias toward one sign."""
    evidence.assert_free_of("sign", on="sign")


def test_zeros_and_tiny_blocks_stay_finite(evidence):
    """An amax of zero, or one whose reciprocal overflows, is not divided by; zeros stay zeros."""
    evidence.assert_free_of("zero-amax", on="zero-amax")


def test_large_values_saturate(evidence):
    """Finite input never gives NaN or infinity, in an element or in a scale."""
    evidence.assert_free_of("overflow", on="finite")


def test_nan_is_kept_and_never_made(evidence):
    """A NaN comes out as NaN, in its code or in its block's scale, and nothing else does."""
    evidence.assert_free_of("special-value", on="nan-kept")


def test_codes_and_scales_have_the_recipes_formats(evidence):
    """No sibling format, such as fn for fnuz, stands in for either."""
    evidence.assert_free_of("wrong-format", on="nearest-codes")


@pytest.mark.operation("quantize", "fake_quantize", when=names_a_dialect)
def test_the_bits_are_the_declared_dialects(evidence):
    """A recipe that names a dialect gets that order of float32 operations."""
    evidence.assert_free_of("dialect", on="dialect")


@pytest.mark.operation("quantize", "fake_quantize", when=four_bit)
def test_the_even_element_is_the_low_nibble(evidence):
    """Each byte holds two adjacent FP4 codes, in that order."""
    evidence.assert_free_of("nibble-order", on="nearest-codes")


def test_each_block_has_its_own_scale_in_its_own_place(evidence):
    """Scales lie in the declared layout, and neither blocks nor experts share one."""
    evidence.assert_free_of("scale-index", "scale-shared", on="block-scale")


def test_blocks_are_independent(evidence):
    """A block's codes and scale do not change with the contents of other blocks."""
    evidence.assert_free_of("independence", on="independence")


def test_a_short_last_block_is_right(evidence):
    """A shape that is not whole blocks gives what it would give if zeros filled it out."""
    evidence.assert_free_of("ragged", on="ragged")


@pytest.mark.operation("quantize", when=has_byte_scales)
def test_padding_is_zero(evidence):
    """The spare nibble of an odd row, and the padding of the scales, hold nothing that a matmul could read."""
    evidence.assert_free_of("padding", on="padding")


def test_large_offsets_do_not_wrap(evidence):
    """Elements far into a tensor get what they would get at its start."""
    evidence.assert_free_of("index-overflow", on="nearest-codes")


def test_every_output_is_written(evidence):
    """No part of the result is left as it was before the call."""
    evidence.assert_free_of("unwritten", on="nearest-codes")


def test_views_give_the_same_bits(evidence):
    """A transposed, sliced or offset view gives what its contiguous copy gives. Refusing one is allowed."""
    evidence.assert_free_of("stride", on="stride")


def test_calls_do_not_affect_each_other(evidence):
    """The same input gives the same bits again, and a call changes neither its input nor an earlier result."""
    evidence.assert_free_of("state")


def test_nothing_else_is_wrong(evidence):
    """No answer is wrong in a way that the tests above do not name."""
    evidence.assert_nothing_else()
