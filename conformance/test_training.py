"""Quantized layers: their outputs, their gradients, and the steps of NVFP4 pretraining."""

import pytest

pytestmark = pytest.mark.operation("linear_step", "blockwise_linear", "quantize_stochastic", "hadamard")


def test_every_call_is_answered(evidence):
    """The backend returns the right shapes and dtypes, or declines; it does not raise, crash or hang."""
    evidence.assert_answered()


@pytest.mark.operation("linear_step")
def test_the_forward_pass_is_that_of_inference(evidence):
    """The output is the product of the values that quantize stores, plus the bias, at any shape."""
    evidence.assert_free_of("output", "epilogue", "ragged", on="output")


@pytest.mark.operation("linear_step")
def test_gradients_go_straight_through_the_quantizers(evidence):
    """dx and dW are taken with the operands that the forward pass used, and the bias gets the sum of dy."""
    evidence.assert_free_of("grad_input", "grad_weight", "grad_bias", on="grad_input")


@pytest.mark.operation("linear_step")
def test_each_seed_rounds_gradients_with_new_noise(evidence):
    """In a pretraining step."""
    evidence.assert_free_of("stochastic", on="grad_weight")


@pytest.mark.operation("blockwise_linear")
def test_the_layer_uses_the_fp8_type_it_is_given(evidence):
    """To store its weight, and to multiply."""
    evidence.assert_free_of("wrong-format", on="weight")


@pytest.mark.operation("quantize_stochastic")
def test_stochastic_rounding_is_unbiased_and_fresh(evidence):
    """Each value goes to one of its neighbours, with itself as the mean, under noise that never repeats."""
    evidence.assert_free_of("stochastic", "unwritten", on="distribution")


@pytest.mark.operation("quantize_stochastic")
def test_a_total_backend_has_the_reference_generator(evidence):
    """Philox4x32-10, with one counter for each block."""
    evidence.assert_free_of("generator", on="generator")


@pytest.mark.operation("hadamard")
def test_the_transform_has_the_recipes_matrix(evidence):
    """Sylvester's, with fixed signs and a factor of 1/4."""
    evidence.assert_free_of("gradient", on="values")


def test_nothing_else_is_wrong(evidence):
    """No answer is wrong in a way that the tests above do not name."""
    evidence.assert_nothing_else()
