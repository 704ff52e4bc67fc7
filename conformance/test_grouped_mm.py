"""Grouped products: each group is its own expert's product, whatever lies around it."""

import pytest

pytestmark = pytest.mark.operation("grouped_mm")


def test_every_call_is_answered(evidence):
    """The backend returns the right shapes and dtypes, or declines; it does not raise, crash or hang."""
    evidence.assert_answered()


def test_each_row_meets_its_own_expert(evidence):
    """With empty groups anywhere, a boundary inside a tile, one row or thousands, and 256 experts."""
    evidence.assert_free_of("wrong-group", on="groups")


def test_each_expert_gets_its_own_alpha_and_global_scale(evidence):
    """Once, and with all its bits; so do the gate and the up half, if they have an alpha each."""
    evidence.assert_free_of("expert-scales", on="experts")


def test_each_group_reads_its_own_block_scales(evidence):
    """They start where the declared layout says, and no expert's stand in for another's."""
    evidence.assert_free_of("scale-index", "scale-shared", on="groups")


def test_padding_never_leaks_into_a_group(evidence):
    """Neither NaN in the rows of no group, nor the padding of the scales."""
    evidence.assert_free_of("padding", on="padding")


def test_every_row_of_a_group_is_written(evidence):
    """No part of a group's result is left as it was before the call."""
    evidence.assert_free_of("unwritten", on="groups")


def test_rows_in_no_group_give_zeros(evidence):
    """Past the last end, unless the backend declares that it leaves them unwritten."""
    evidence.assert_free_of("spare-rows", on="spare")


def test_an_empty_group_along_k_gives_zeros(evidence):
    """An expert that got no token has no gradient."""
    evidence.assert_free_of("empty-groups", on="empty-along-k")


def test_each_experts_bias_is_added_once_after_alpha(evidence):
    """Each expert and column gets its own, in float32."""
    evidence.assert_free_of("bias", on="bias")


def test_each_scale_is_applied_once(evidence):
    """As in a single product."""
    evidence.assert_free_of(
        *("global-scale", "block-scale", "scale-misapplied", "scale-dropped", "unrounded-scale", "zero-collapse"),
        on="product",
    )


def test_codes_and_scales_are_decoded_in_their_formats(evidence):
    """Subnormals, the order of nibbles and the ends of E8M0 included."""
    evidence.assert_free_of("wrong-format", "e8m0-decode", "subnormal", "special-value", "nibble-order", on="product")


def test_sums_are_whole_and_rounded_once(evidence):
    """No column of K is left out, the accumulator is wide enough, and nothing is narrowed before it is scaled."""
    evidence.assert_free_of("ragged", "accumulator", "epilogue", "rounding", "overflow", on="product")


def test_views_give_the_same_bits(evidence):
    """A sliced view gives what its contiguous copy gives. Refusing one is allowed."""
    evidence.assert_free_of("stride", on="stride")


def test_calls_do_not_affect_each_other(evidence):
    """The same input gives the same bits again, and a call changes neither its input nor an earlier result."""
    evidence.assert_free_of("state")


def test_nothing_else_is_wrong(evidence):
    """No answer is wrong in a way that the tests above do not name."""
    evidence.assert_nothing_else()
