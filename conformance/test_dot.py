"""Dot products: exact on summable data, and bit for bit under each unit that a backend declares."""

import pytest

pytestmark = pytest.mark.operation("dot")


def test_every_call_is_answered(evidence):
    """The backend returns the right shapes and dtypes, or declines; it does not raise, crash or hang."""
    evidence.assert_answered()


def test_the_adder_keeps_its_bits(evidence):
    """Sums keep 14 bits; under a declared unit they are cut and rounded as that unit does."""
    evidence.assert_free_of("accumulator", on="out")


def test_sums_at_the_ends_of_the_range_are_right(evidence):
    """Every lane at its largest product, and results past the accumulator's range."""
    evidence.assert_free_of("adder-width", "overflow", on="out")


def test_the_addend_is_added(evidence):
    """c joins the sum."""
    evidence.assert_free_of("epilogue", on="out")


def test_each_block_scale_is_applied_once(evidence):
    """To the products of its own block."""
    evidence.assert_free_of(
        "block-scale", "scale-dropped", "scale-misapplied", "scale-shared", "scale-index", "zero-collapse", on="out"
    )


def test_codes_are_decoded_in_their_formats(evidence):
    """Subnormals and NaN included, and each from its own lane."""
    evidence.assert_free_of("wrong-format", "subnormal", "special-value", "nibble-order", on="out")


def test_nothing_else_is_wrong(evidence):
    """No answer is wrong in a way that the tests above do not name."""
    evidence.assert_nothing_else()
