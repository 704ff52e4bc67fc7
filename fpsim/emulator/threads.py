"""Many blocks of a grid, running together. Each thread is a lane of every array."""

from math import prod
from typing import Any

import numpy as np

from fpsim.emulator.errors import UnsupportedInstruction
from fpsim.emulator.memory import Memory, garbage
from fpsim.emulator.operands import DISCARDED, PRED, S32, S64, U32, Address, Literal, Negated, Register
from fpsim.emulator.session import Emulation

WARP = 32
Shape = tuple[int, int, int]


def whole_warps(block: Shape) -> int:
    """The lanes that a block takes."""
    return -(-prod(block) // WARP) * WARP


class Threads:
    """`active` marks the lanes that execute the present instruction, and is None if all do."""

    def __init__(self, emulation: Emulation, memory: Memory, grid: Shape, block: Shape, blocks: range) -> None:
        self.emulation, self.memory, self.per_block = emulation, memory, whole_warps(block)
        self.count = len(blocks) * self.per_block
        self.index = np.arange(self.count)
        self.block, thread = np.divmod(self.index, self.per_block)
        self.warp, self.lane = np.divmod(thread, WARP)
        self.alive = thread < prod(block)
        self.active: np.ndarray | None = None
        self.place = ""
        self.registers: dict[Register, np.ndarray] = {}
        own_bit = 1 << self.lane
        self._names: dict[str, Any] = memory.addresses | {"WARP_SZ": WARP, "%laneid": self.lane, "%warpid": self.warp}
        masks = {"eq": own_bit, "lt": own_bit - 1, "le": 2 * own_bit - 1, "ge": -own_bit, "gt": -2 * own_bit}
        self._names |= {f"%lanemask_{name}": mask for name, mask in masks.items()}
        for name, number, shape in (("tid", thread, block), ("ctaid", np.array(blocks)[self.block], grid)):
            for axis, size in zip("xyz", shape, strict=True):
                number, self._names[f"%{name}.{axis}"] = np.divmod(number, size)
                self._names[f"%n{name}.{axis}"] = size

    def read(self, operand: Any, dtype: np.dtype) -> np.ndarray:
        """A register that is wider than `dtype` gives its low bits."""
        if type(operand) is Register:
            if (value := self.registers.get(operand)) is None:
                value = self.registers[operand] = garbage(self.count, operand.dtype)
            if value.dtype is dtype:
                return value
            return value.view(dtype) if value.itemsize == dtype.itemsize else value.astype(dtype)
        if type(operand) is Literal:
            return operand.held_as(dtype)
        if type(operand) is Negated:
            return ~self.read(operand.predicate, PRED)
        if not isinstance(operand, str) or operand not in self._names:
            raise UnsupportedInstruction(f"the emulator has no model of the operand {operand}")
        return np.atleast_1d(self._names[operand]).astype(dtype)

    def write(self, register: Any, value: np.ndarray) -> None:
        """A register that is wider than `value` gets it extended, by its sign if it has one."""
        if register == DISCARDED:
            return
        if value.itemsize != register.dtype.itemsize:
            value = value.astype(register.dtype)
        if self.active is not None:
            value = np.where(self.active, value, self.read(register, value.dtype))
        self.registers[register] = value

    def address(self, operand: Address) -> np.ndarray:
        narrow = isinstance(operand.base, Register) and operand.base.dtype == U32
        base = self.read(operand.base, S32 if narrow else S64)
        return (base + operand.offset if operand.offset else base).astype(S64, copy=False)

    def each(self, value: np.ndarray) -> np.ndarray:
        return value if len(value) == self.count else value.repeat(self.count)

    def of_active(self, value: np.ndarray) -> np.ndarray:
        return self.each(value) if self.active is None else self.each(value)[self.active]

    def from_active(self, value: np.ndarray) -> np.ndarray:
        """The inverse of `of_active`, for `write`."""
        if self.active is None:
            return value
        spread = np.zeros(self.count, value.dtype)
        spread[self.active] = value
        return spread

    def ballot(self, marked: np.ndarray | None) -> np.ndarray:
        """For each lane, a bit for each lane of its warp that is marked. None marks all."""
        if marked is None:
            return np.array([0xFFFFFFFF], U32)
        return np.packbits(self.each(marked), bitorder="little").view(U32).repeat(WARP)
