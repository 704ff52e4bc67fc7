"""Loads and stores of `Lanes`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastpath.cpu.lanes import BUILDER, INDEX, Lanes, full, llvm_type, maximum


class Memory:
    """Contiguous elements. Given `stop`, a load reads zeros from there on, and a store writes nothing there."""

    def __init__(self, pointer: ir.Value, dtype: Any) -> None:
        self.pointer, self.dtype = pointer, dtype

    @classmethod
    def on_stack(cls, dtype: Any, count: int) -> "Memory":
        pointer = cgutils.alloca_once(BUILDER.get(), llvm_type(dtype), count)
        pointer.align = 64
        return cls(pointer, dtype)

    def view(self, dtype: Any) -> "Memory":
        return Memory(BUILDER.get().bitcast(self.pointer, llvm_type(dtype).as_pointer()), dtype)

    def load(self, at: Any, count: int | None = None, stop: Any = None) -> Lanes:
        builder, source = BUILDER.get(), self._address(at)
        if stop is not None:
            whole, before = (at + count <= stop).value, builder.block
            with builder.if_then(builder.not_(whole), likely=False):
                padded = Memory.on_stack(self.dtype, count or 1)
                padded.store(0, full(0, self.dtype, count))
                self._copy(padded.pointer, source, stop - at)
                ragged = builder.block
            choice = builder.phi(source.type)
            choice.add_incoming(source, before)
            choice.add_incoming(padded.pointer, ragged)
            source = choice
        source = builder.bitcast(source, llvm_type(self.dtype, count).as_pointer())
        return Lanes(builder.load(source, align=1), self.dtype)

    def store(self, at: Any, lanes: Lanes, stop: Any = None) -> None:
        builder, target = BUILDER.get(), self._address(at)
        if stop is None:
            builder.store(lanes.value, builder.bitcast(target, lanes.value.type.as_pointer()), align=1)
            return
        with builder.if_else((at + lanes.count <= stop).value, likely=True) as (whole, ragged):
            with whole:
                self.store(at, lanes)
            with ragged:
                padded = Memory.on_stack(self.dtype, lanes.count)
                padded.store(0, lanes)
                self._copy(target, padded.pointer, stop - at)

    def prefetch(self, at: Any, count: int = 1) -> None:
        """Start reading `count` elements into the cache. Any address will do: a prefetch cannot fault."""
        builder, size = BUILDER.get(), self.dtype.bitwidth // 8
        for line in range(0, count * size, 64):
            address = self.view(types.uint8)._address(at * size + line)
            signature = ir.FunctionType(ir.VoidType(), [address.type, INDEX, INDEX, INDEX])
            hint = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
            builder.call(hint, [address, INDEX(0), INDEX(3), INDEX(1)])  # to be read, into every level, as data

    def _address(self, at: Any) -> ir.Value:
        return BUILDER.get().gep(self.pointer, [full(at, types.int64).value])

    def _copy(self, target: ir.Value, source: ir.Value, count: Lanes) -> None:
        cgutils.raw_memcpy(BUILDER.get(), target, source, maximum(count, 0).value, self.dtype.bitwidth // 8)
