"""Products of quantized operands: exactly, or as a matrix unit computes them."""

from fpsim.matmul.dots import dot
from fpsim.matmul.fixed import fixed_dot
from fpsim.matmul.grouped import grouped_mm
from fpsim.matmul.scaled import scaled_mm

__all__ = ["dot", "fixed_dot", "grouped_mm", "scaled_mm"]
