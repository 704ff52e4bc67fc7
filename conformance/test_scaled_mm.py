"""Scaled products: exact where every order of summation agrees, and inside a derived bound elsewhere."""

import pytest

pytestmark = pytest.mark.operation("scaled_mm")


def test_every_call_is_answered(evidence):
    """The backend returns the right shapes and dtypes, or declines; it does not raise, crash or hang."""
    evidence.assert_answered()


def test_no_zero_collapse(evidence):
    """A product does not vanish under a small scale."""
    evidence.assert_free_of("zero-collapse", on="product")


def test_each_scale_is_applied_once(evidence):
    """The global, tensor, row and block scales of both operands each multiply a product once, with all their bits."""
    evidence.assert_free_of(
        "global-scale", "block-scale", "scale-misapplied", "scale-dropped", "unrounded-scale", on="product"
    )


def test_each_product_gets_its_own_scales(evidence):
    """Scales are read from the declared layout, and none stands in for another."""
    evidence.assert_free_of("scale-index", "scale-shared", on="product")


def test_codes_and_scales_are_decoded_in_their_formats(evidence):
    """Subnormals, NaN and the ends of E8M0 included."""
    evidence.assert_free_of("wrong-format", "e8m0-decode", "subnormal", "special-value", on="product")


def test_the_even_element_is_the_low_nibble(evidence):
    """Each byte holds two adjacent FP4 codes, in that order."""
    evidence.assert_free_of("nibble-order", on="product")


def test_the_accumulator_is_wide_enough(evidence):
    """Sums keep 14 bits, or the declared number; under a declared unit they have that unit's very bits."""
    evidence.assert_free_of("accumulator", on="product")


def test_any_shape_is_right(evidence):
    """No column of K is left out, and no remainder of M, N or K matters."""
    evidence.assert_free_of("ragged", on="product")


def test_padding_never_joins_the_sum(evidence):
    """Neither what lies past the last column, nor the padding of the scales."""
    evidence.assert_free_of("padding", on="padding")


def test_the_bias_is_added_once_after_the_scales(evidence):
    """Each column gets its own, in float32."""
    evidence.assert_free_of("bias", on="bias")


def test_out_scale_is_applied_once(evidence):
    """It multiplies the sum and the bias, before the cast to the output."""
    evidence.assert_free_of("out-scale", on="out_scale")


def test_the_result_is_rounded_once_and_saturates(evidence):
    """Nothing is narrowed before it is scaled, and FP8 output is clamped."""
    evidence.assert_free_of("epilogue", "rounding", "overflow", on="product")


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
