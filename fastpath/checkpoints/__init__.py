"""Writing quantized checkpoints through the CPU kernels, a band of rows at a time. It needs no torch."""

from fastpath.checkpoints.originals import quantize_checkpoint
from fastpath.checkpoints.written import Written

__all__ = ["Written", "quantize_checkpoint"]
