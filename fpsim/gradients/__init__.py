"""Quantized training: what a linear layer computes forward and backward."""

from fpsim.gradients.linear import Step, blockwise_linear, fake_quantize, linear_step
from fpsim.gradients.pretraining import hadamard, philox, quantize_stochastic

__all__ = ["Step", "blockwise_linear", "fake_quantize", "hadamard", "linear_step", "philox", "quantize_stochastic"]
