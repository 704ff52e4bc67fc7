"""Barriers, and the instructions that pass values between the lanes of a warp."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fpsim.emulator.errors import KernelError, UnsupportedInstruction
from fpsim.emulator.ieee import F32, bits_of
from fpsim.emulator.instructions.accesses import COMBINATIONS
from fpsim.emulator.instructions.arithmetic import extreme
from fpsim.emulator.instructions.table import BLOCK, MEMBERS, Run, instruction
from fpsim.emulator.memory import garbage
from fpsim.emulator.operands import PRED, S32, U32, several, storage
from fpsim.emulator.threads import WARP, Threads


@instruction(r"bar\.warp\.sync", MEMBERS)
@instruction(r"bra(?:\.uni)?|ret|exit")
@instruction(
    r"membar\.(?:cta|gl|sys)|fence\.(?:sc|acq_rel)\.(?:cta|gpu|sys)|griddepcontrol\.(?:wait|launch_dependents)"
)
def _left_to_the_scheduler() -> Run:
    """It takes branches and makes lanes wait. Fences have nothing to do, as stores and launches end in order."""
    return lambda threads, *operands: None


@instruction(r"trap")
def _trap() -> Run:
    def run(threads: Threads) -> None:
        raise KernelError("an assertion failed, or the kernel trapped")

    return run


@instruction(r"(?:bar|barrier)(?:\.cta)?\.sync(?:\.aligned)?", BLOCK)
def _barrier() -> Run:
    def run(threads: Threads, number: Any, count: Any = None) -> None:
        if count is not None and (threads.read(count, U32) != threads.per_block).any():
            raise UnsupportedInstruction("the emulator has no model of bar.sync for a part of a block")
        threads.memory.pass_barrier(None if threads.active is None else np.unique(threads.of_active(threads.block)))

    return run


@instruction(r"shfl\.sync\.(up|down|bfly|idx)\.b32", MEMBERS)
def _shuffle(mode: str) -> Run:
    """`limits` packs the last lane that may be read with a mask of the lane bits that must stay."""

    def run(threads: Threads, results: Any, source: Any, step: Any, limits: Any, members: Any) -> None:
        lane, distance, packed = np.arange(WARP), threads.read(step, S32) & 31, threads.read(limits, S32)
        if len(distance) > 1 or len(packed) > 1:
            lane = threads.lane
        kept = packed >> 8 & 31
        bound = lane & kept | packed & 31 & ~kept
        wanted = {"up": lane - distance, "down": lane + distance, "bfly": lane ^ distance}.get(mode)
        if wanted is None:
            wanted = lane & kept | distance & ~kept
        in_range = wanted >= bound if mode == "up" else wanted <= bound
        origins = (threads.index.reshape(-1, len(lane)) + np.where(in_range, wanted - lane, 0)).ravel()
        values = threads.each(threads.read(source, U32)).take(origins)
        present = threads.read(members, U32) & threads.ballot(threads.active)
        if (present != 0xFFFFFFFF).any():  # what comes from any other lane is undefined
            values = np.where(present >> origins % WARP & 1 == 1, values, garbage(threads.count, U32))
        result, *predicate = several(results)
        threads.write(result, values)
        if predicate:
            threads.write(predicate[0], np.resize(in_range, threads.count))

    return run


def _reduced(threads: Threads, values: np.ndarray, members: Any, combine: Callable[..., np.ndarray]) -> np.ndarray:
    """For each lane, over the active lanes of its warp that its mask names."""
    present, rows = threads.read(members, U32) & threads.ballot(threads.active), threads.each(values).reshape(-1, WARP)
    if (present == 0xFFFFFFFF).all():
        while (half := rows.shape[1] // 2) > 0:
            rows = combine(rows[:, :half], rows[:, half:])
        return rows.repeat(WARP)
    others, total = (present & ~(1 << threads.lane)).reshape(-1, WARP), rows
    for lane in range(WARP):
        total = np.where(others >> lane & 1 == 1, combine(total, rows[:, lane, None]), total)
    return total.ravel()


@instruction(r"redux\.sync\.(add|min|max|and|or|xor)\.([bsu]32)", MEMBERS)
def _reduce_integers(operation: str, kind: str) -> Run:
    def run(threads: Threads, result: Any, source: Any, members: Any) -> None:
        threads.write(result, _reduced(threads, threads.read(source, storage(kind)), members, COMBINATIONS[operation]))

    return run


@instruction(r"redux\.sync\.(min|max)(\.abs)?(\.NaN)?\.f32", MEMBERS)
def _reduce_floats(name: str, absolute: str | None, keeps_nan: str | None) -> Run:
    def run(threads: Threads, result: Any, source: Any, members: Any) -> None:
        values = threads.read(source, U32).view(F32)
        best = _reduced(threads, np.abs(values) if absolute else values, members, extreme(name, keeps_nan))
        threads.write(result, bits_of(best, "f32"))

    return run


@instruction(r"vote\.sync\.(all\.pred|any\.pred|uni\.pred|ballot\.b32)", MEMBERS)
def _vote(mode: str) -> Run:
    def run(threads: Threads, result: Any, source: Any, members: Any) -> None:
        present = threads.read(members, U32) & threads.ballot(threads.active)
        ayes = threads.ballot(threads.read(source, PRED)) & present
        outcomes = {"all.pred": ayes == present, "any.pred": ayes != 0, "uni.pred": (ayes == 0) | (ayes == present)}
        threads.write(result, outcomes.get(mode, ayes))

    return run


@instruction(r"activemask\.b32")
def _active_mask() -> Run:
    return lambda threads, result: threads.write(result, threads.ballot(threads.active))
