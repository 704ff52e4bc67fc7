"""A kernel that is ready to launch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from operator import index
from typing import Any

import numpy as np

from fpsim.emulator.arguments import Packer
from fpsim.emulator.contraction import allow_fusion
from fpsim.emulator.errors import KernelError, KernelFault, UnsupportedInstruction
from fpsim.emulator.instructions import bind, is_approximate
from fpsim.emulator.memory import Memory
from fpsim.emulator.operands import U8, Register, leaves
from fpsim.emulator.ptx import Instruction, parse
from fpsim.emulator.scheduler import Scheduler
from fpsim.emulator.session import TARGETS, current, in_progress
from fpsim.emulator.threads import Shape, Threads, whole_warps

# Enough lanes to make Python's share of an instruction small, and few enough for the processor's cache.
LANES = 1 << 14
_LARGEST_GRID, _LARGEST_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)


class Kernel:
    """`kernel[grid, block](*arguments)` launches it; a third index is the bytes of dynamic shared memory.

    An array or a CPU tensor is passed as a pointer, a number as the parameter's type, and a NumPy scalar or `bytes`
    as it is. `label` and `argument_names` are for messages. With `shares_copies`, threads that store to one address of
    shared memory hold copies of one value. Triton's do after a reduction, and a fused multiply-add makes them differ.
    Kernels that are given the same `statics` share their global variables, as those of one file do.
    """

    def __init__(
        self,
        ptx: str,
        name: str,
        label: str | None = None,
        argument_names: Sequence[str] = (),
        *,
        shares_copies: bool = False,
        statics: dict[tuple[str, bytes], np.ndarray] | None = None,
    ) -> None:
        self._shares_copies = shares_copies
        self.label, self._argument_names = label or name, dict(enumerate(argument_names))
        with _recorded():
            self._program = program = parse(ptx, name)
            if unknown := sorted({instruction.opcode for instruction in program.code if not bind(instruction)}):
                raise UnsupportedInstruction(
                    f"{self.label} uses {', '.join(unknown)}, which the emulator has no model of"
                )
        allow_fusion(program.code)
        _mark_last_uses(program.code)
        self.opcodes = {instruction.opcode for instruction in program.code}
        self.parameter_count = len(program.parameters)
        self._statics: dict[str, np.ndarray] = {}
        for symbol, variable in program.variables.items():
            if variable.space in ("global", "const"):
                initial = variable.initial.ljust(variable.size or 0, b"\0")
                own = np.frombuffer(bytearray(initial), U8)
                # The compiler's own tables are numbered afresh for each kernel, so a name alone is not enough.
                self._statics[symbol] = own if statics is None else statics.setdefault((symbol, initial), own)

    def __getitem__(self, configuration: tuple[Any, ...]) -> Callable[..., None]:
        if not isinstance(configuration, tuple) or len(configuration) not in (2, 3):
            raise TypeError("launch a kernel as kernel[grid, block](...) or kernel[grid, block, shared_bytes](...)")
        grid, block, shared = (*configuration, 0)[:3]
        return partial(
            self._launch, _shape("grid", grid, _LARGEST_GRID), _shape("block", block, _LARGEST_BLOCK), shared
        )

    def _launch(self, grid: Shape, block: Shape, shared: int, *arguments: Any) -> None:
        emulation = current()
        if not 0 < prod(block) <= self._program.most_threads:
            raise ValueError(
                f"a block of {self.label} has 1 to {self._program.most_threads} threads, got {prod(block)}"
            )
        if not 0 <= shared <= TARGETS[emulation.target] * 1024:
            raise ValueError(
                f"{emulation.target} has {TARGETS[emulation.target]} KiB of shared memory, got {shared} bytes"
            )
        if not np.float32(1e-40) * np.float32(2):
            raise RuntimeError("this process flushes subnormals to zero, so it cannot emulate a GPU")
        memory = self._memory(arguments, shared)
        emulation.launched.add(self.label)
        emulation.approximate.update(filter(is_approximate, self.opcodes))
        blocks, together = range(prod(grid))[emulation.blocks], LANES // whole_warps(block)
        for first in range(0, len(blocks), together):
            threads = Threads(emulation, memory, grid, block, some := blocks[first : first + together])
            memory.start_blocks(len(some), threads.count)
            with _recorded(), self._located(threads), np.errstate(all="ignore"):
                Scheduler(self._program.code, threads).run()

    def _memory(self, arguments: Sequence[Any], shared: int) -> Memory:
        if len(arguments) != self.parameter_count:
            raise TypeError(f"{self.label} takes {self.parameter_count} arguments, got {len(arguments)}")
        memory = Memory(shares_copies=self._shares_copies)
        packer, dynamic = Packer(memory), memory.add_private("the dynamic shared memory", "shared", shared)
        for number, (name, parameter) in enumerate(self._program.parameters.items()):
            shown = self._argument_names.get(number, f"argument {number + 1}")
            packed = packer.pack(shown, parameter, arguments[number])
            memory.addresses[name] = memory.add(shown, "param", np.frombuffer(packed, U8))
        for name, variable in self._program.variables.items():
            if name in self._statics:
                memory.addresses[name] = memory.add(name, variable.space, self._statics[name])
            elif variable.size is None:
                memory.addresses[name] = dynamic
            else:
                memory.addresses[name] = memory.add_private(f"a {variable.space} array", variable.space, variable.size)
        return memory

    @contextmanager
    def _located(self, threads: Threads) -> Iterator[None]:
        try:
            yield
        except KernelError as error:
            message = f"At {threads.place} in {self.label}, {error}"
            raise (
                KernelFault(error.kind, message) if isinstance(error, KernelFault) else KernelError(message)
            ) from None


@contextmanager
def _recorded() -> Iterator[None]:
    try:
        yield
    except (KernelFault, UnsupportedInstruction) as error:
        if in_progress:
            current().stopped_by = current().stopped_by or error
        raise


def _shape(what: str, given: Any, largest: Shape) -> Shape:
    sizes = [index(size) for size in (given if isinstance(given, tuple | list) else [given])]
    if len(sizes) > 3 or not all(0 <= size <= most for size, most in zip(sizes, largest, strict=False)):
        raise ValueError(f"a {what} can be at most {largest}, got {given}")
    x, y, z = (*sizes, 1, 1, 1)[:3]
    return x, y, z


def _mark_last_uses(code: list[Instruction]) -> None:
    """A register that a loop uses lives until the loop is left."""
    last = {
        leaf: at
        for at, each in enumerate(code)
        for leaf in leaves([each.guard, *each.operands])
        if type(leaf) is Register
    }
    safe_at = list(range(len(code)))
    for at, instruction in reversed(list(enumerate(code))):
        if instruction.is_branch and (top := instruction.operands[0]) <= at:
            safe_at[top : at + 1] = [safe_at[at + 1]] * (at + 1 - top)
    for register, at in last.items():
        code[safe_at[at]].dying.append(register)
