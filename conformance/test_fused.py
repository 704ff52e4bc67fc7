"""A norm or an activation, then a quantizer. Kernels round at different steps, so each output has an interval."""

import pytest

pytestmark = pytest.mark.operation("fused_quantize")


def test_every_call_is_answered(evidence):
    """The backend returns the right shapes and dtypes, or declines; it does not raise, crash or hang."""
    evidence.assert_answered()


def test_eps_is_added_under_the_root(evidence):
    """It is the caller's, and counts in rows whose RMS is near its root."""
    evidence.assert_free_of("epsilon", on="near-eps")


def test_rows_are_divided_by_their_rms(evidence):
    """The mean of squares is over the true width, nothing is subtracted, and the weight is applied once."""
    evidence.assert_free_of("normalization", on="norm")


def test_the_residual_is_added_and_written_back(evidence):
    """The norm is of x + residual, and that sum comes back rounded once."""
    evidence.assert_free_of("residual", on="norm")


def test_values_past_the_limit_are_clamped(evidence):
    """The gate from above alone, and up on both sides, on every path. Without a limit, nothing is clamped."""
    evidence.assert_free_of("clamp", on="gate")


def test_the_activation_is_the_producers(evidence):
    """It acts on the gate, with the right constants, and keeps its precision for negative gates."""
    evidence.assert_free_of("activation", on="gate")


def test_the_declared_steps_are_rounded(evidence):
    """A kernel that declares a chain of roundings has that one. No step truncates."""
    evidence.assert_free_of("rounding-chain", on="nearest-codes")


def test_scales_follow_the_amax_of_the_output(evidence):
    """Each lies between the recipe's scales for the least and the most that its block's amax can be."""
    topics = ("global-scale", "block-scale", "amax-window", "e8m0-rule", "zero-collapse", "scale-misapplied")
    evidence.assert_free_of(*topics, on="block-scale")


def test_codes_are_nearest_under_the_stored_scale(evidence):
    """Each lies between the codes of its interval's ends, under the kernel's own scale."""
    evidence.assert_free_of("nearest-codes", "unrounded-scale", "wrong-format", on="nearest-codes")


def test_codes_and_scales_are_in_their_places(evidence):
    """In the declared layout and nibble order, with nothing unwritten and nothing stray in the padding."""
    topics = ("nibble-order", "scale-index", "scale-shared", "padding", "unwritten", "index-overflow")
    evidence.assert_free_of(*topics, on="nearest-codes")


def test_finite_rows_stay_finite(evidence):
    """Rows of zeros, gates whose exponential overflows, and rows beside a NaN."""
    evidence.assert_free_of("zero-amax", "overflow", "special-value", on="finite")


def test_a_short_last_block_is_right(evidence):
    """A width that is not whole blocks is right, or refused."""
    evidence.assert_free_of("ragged", on="ragged")


def test_views_are_right(evidence):
    """A transposed, sliced or offset view is read by its strides, or refused."""
    evidence.assert_free_of("stride", on="stride")


def test_calls_do_not_affect_each_other(evidence):
    """A call changes neither x nor an earlier result."""
    evidence.assert_free_of("state")


def test_nothing_else_is_wrong(evidence):
    """No answer is wrong in a way that the tests above do not name."""
    evidence.assert_nothing_else()
