"""Runs compiled GPU kernels on the CPU, by executing their PTX. Nothing here runs on a GPU."""

from fpsim.emulator.cuda import CudaSource
from fpsim.emulator.errors import KernelError, KernelFault, UnsupportedInstruction
from fpsim.emulator.hooks import emulating
from fpsim.emulator.kernel import Kernel
from fpsim.emulator.session import ROUNDINGS, TARGETS, Emulation

__all__ = [
    "ROUNDINGS",
    "TARGETS",
    "CudaSource",
    "Emulation",
    "Kernel",
    "KernelError",
    "KernelFault",
    "UnsupportedInstruction",
    "emulating",
]
