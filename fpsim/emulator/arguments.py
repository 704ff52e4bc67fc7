"""A launch's arguments, as the bytes of the kernel's parameters."""

import ctypes
import struct
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fpsim.emulator.memory import Memory
from fpsim.emulator.operands import U8
from fpsim.emulator.ptx import Variable

# An allocation starts on a multiple of 256, as on a GPU, unless Triton could see that it is not on one of 16.
_VISIBLE_ALIGNMENT = 16


class Packer:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._placed: dict[tuple[int, int], int] = {}

    def pack(self, name: str, parameter: Variable, value: Any) -> bytes:
        size = parameter.size or 0
        if isinstance(value, np.ndarray) or hasattr(value, "data_ptr"):
            packed = struct.pack("Q", self._address(name, value))
        elif isinstance(value, np.generic | bytes):
            packed = value.tobytes() if isinstance(value, np.generic) else value
        elif value is None:
            packed = bytes(8)
        elif isinstance(value, int | float) and parameter.kind in ("f32", "f64"):
            packed = np.array(value, f"f{size}").tobytes()
        elif isinstance(value, int) and -(1 << 8 * size - 1) <= value < 1 << 8 * size:
            packed = value.to_bytes(size, "little", signed=value < 0)
        else:
            raise TypeError(
                f"{name} is a .{parameter.kind}, which cannot take {value!r:.60}; give an array or a NumPy scalar"
            )
        if len(packed) != size:
            raise TypeError(
                f"{name} takes {size} bytes, and the {type(value).__name__} that it was given has {len(packed)}"
            )
        return packed

    def _address(self, name: str, array: Any) -> int:
        """The kernel may touch all of the allocation that `array` is a view of."""
        if isinstance(array, np.ndarray):
            pointer, owner = array.ctypes.data, array
            while isinstance(owner.base, np.ndarray):
                owner = owner.base
            (start, end), writeable = byte_bounds(owner), array.flags.writeable
            end = end if owner.size else start
        elif array.device.type == "cpu":
            start = array.untyped_storage().data_ptr()
            pointer, end, writeable = array.data_ptr() or start, start + array.untyped_storage().nbytes(), True
        else:
            raise ValueError(f"{name} is on {array.device}, and the emulator takes tensors on the CPU")
        if (start, end) not in self._placed:
            data = np.frombuffer(memoryview((ctypes.c_char * (end - start)).from_address(start)), U8)
            data.flags.writeable = writeable
            self._placed[start, end] = self._memory.add(name, "global", data, start % _VISIBLE_ALIGNMENT)
        return self._placed[start, end] + pointer - start
