"""What each instruction does, after NVIDIA's PTX ISA. Importing a module enters its instructions in the table."""

from fpsim.emulator.instructions import accesses, arithmetic, bits, comparisons, conversions, integers, warps  # noqa: F401
from fpsim.emulator.instructions.approximations import is_approximate
from fpsim.emulator.instructions.table import bind, bound

__all__ = ["bind", "bound", "is_approximate"]
