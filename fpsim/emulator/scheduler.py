"""Control flow. Lanes that have diverged wait at their instruction, and the earliest instruction runs first."""

import numpy as np

from fpsim.emulator.errors import KernelError, UnsupportedInstruction
from fpsim.emulator.instructions.table import BLOCK, MEMBERS
from fpsim.emulator.operands import PRED, U32
from fpsim.emulator.ptx import Instruction
from fpsim.emulator.threads import Threads


class Scheduler:
    """Both dictionaries give the lanes at each index of the code. `_held` lanes wait for others to arrive."""

    def __init__(self, code: list[Instruction], threads: Threads) -> None:
        self._code, self._threads = code, threads
        self._ready: dict[int, np.ndarray] = {0: threads.alive}
        self._held: dict[int, np.ndarray] = {}

    def run(self) -> None:
        while self._ready:
            index = min(self._ready)
            self._run_from(index, self._ready.pop(index))
        if self._held:
            waiting = [self._code[index] for index in sorted(self._held)]
            if len(waiting) > 1 and len({each.opcode for each in waiting}) == 1:  # which a GPU may let them do
                places = " and ".join(dict.fromkeys(each.place for each in waiting))
                raise UnsupportedInstruction(
                    f"the emulator has no model of threads that meet at {waiting[0].opcode} from different branches, "
                    f"as at {places}"
                )
            self._threads.place = waiting[0].place
            raise KernelError("threads wait for others that never arrive")

    def _run_from(self, index: int, lanes: np.ndarray) -> None:
        """Up to a branch, or until all these lanes must wait."""
        threads, ready, held = self._threads, self._ready, self._held
        everyone = lanes.all()
        while True:
            instruction = self._code[index]
            if index in ready or index in held:
                lanes = lanes | ready.pop(index, False) | held.pop(index, False)
                everyone = lanes.all()
            if instruction.waits_for == BLOCK and instruction.guard:  # those that skip a barrier never reach it
                arriving = threads.read(instruction.guard, PRED)
                self._queue(index + 1, lanes & ~arriving)
                lanes = lanes & arriving
                everyone = lanes.all()
            if instruction.waits_for and not everyone:
                lanes = self._hold_back(index, lanes)
                if not lanes.any():
                    return None
            active = None if everyone else lanes
            if instruction.guard:
                active = lanes & threads.read(instruction.guard, PRED)
            if instruction.is_branch or instruction.opcode in ("ret", "exit"):
                return self._jump(index, lanes, lanes if active is None else active)
            if not instruction.guard or active is None or active.any():
                threads.active = None if instruction.guard and active is not None and active.all() else active
                threads.place = instruction.place
                instruction.run(threads, *instruction.operands)
            if not held:  # dropping dead registers keeps the live ones in the processor's cache
                for register in instruction.dying:
                    threads.registers.pop(register, None)
            index += 1

    def _hold_back(self, index: int, lanes: np.ndarray) -> np.ndarray:
        """Those of the lanes whose partners are all here or have exited. The rest are held."""
        threads, instruction = self._threads, self._code[index]
        absent = threads.alive & ~lanes
        if instruction.waits_for == BLOCK:
            waiting = absent.reshape(-1, threads.per_block).any(axis=1).repeat(threads.per_block)
        elif instruction.waits_for == MEMBERS:
            waiting = threads.ballot(absent) & threads.read(instruction.operands[-1], U32) != 0
        else:
            waiting = threads.ballot(absent) != 0
        if instruction.guard:
            waiting &= threads.read(instruction.guard, PRED)
        if (lanes & waiting).any():
            self._held[index] = lanes & waiting
        return lanes & ~waiting

    def _jump(self, index: int, lanes: np.ndarray, taken: np.ndarray) -> None:
        instruction = self._code[index]
        self._queue(index + 1, lanes & ~taken)
        if instruction.is_branch:
            self._queue(instruction.operands[0], taken)
        elif taken.any():  # nobody waits for a thread that has exited
            self._threads.alive = self._threads.alive & ~taken
            while self._held:
                self._queue(*self._held.popitem())

    def _queue(self, index: int, lanes: np.ndarray) -> None:
        if lanes.any():
            self._ready[index] = lanes | self._ready.get(index, False)
