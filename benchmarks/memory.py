"""The memory limit: a plain pass that reads and writes an operation's bytes, on the fastpath's threads."""

from typing import Any

import numpy as np
from numba.types import uint64

from fastpath.cpu import pool
from fastpath.cpu.arrays import allocate
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes, full
from fastpath.cpu.memory import Memory
from fastpath.cpu.tracing import traced

LINE = 8  # words in a cache line
PIECE = 16  # lines of the longer of input and output, between which the two take turns
AHEAD = 128  # lines


def plain_pass(*passes: tuple[np.ndarray, int]) -> None:
    """For each (array, size) in turn, read the array while writing `size` newly allocated bytes."""
    for array, size in passes:
        source, output = array.reshape(-1).view(np.uint64), allocate((size // 8,), np.uint64)
        pieces = -(-max(source.size, output.size) // (PIECE * LINE))
        pool.run(_stream, pieces, 16 * PIECE, source, output, pieces)


@traced
def _zeros() -> Lanes:
    return full(0, uint64, LINE)


@traced
def _read(words: Memory, line: Lanes, total: Lanes) -> Lanes:
    words.prefetch((line + AHEAD) * LINE)
    return total | words.load(line * LINE, LINE)


@traced
def _write(words: Memory, line: Lanes, total: Lanes) -> None:
    words.store(line * LINE, total)


@traced
def _is_set(total: Lanes) -> Lanes:
    return (total != 0).any()


@kernel
def _stream(source: Any, output: Any, pieces: int, start: int, stop: int) -> bool:
    reads, writes, total = len(source) // LINE / pieces, len(output) // LINE / pieces, _zeros()
    for piece in range(start, stop):
        for line in range(int(piece * reads), int((piece + 1) * reads)):
            total = _read(source, line, total)
        for line in range(int(piece * writes), int((piece + 1) * writes)):
            _write(output, line, total)
    return _is_set(total)  # so that the reads are not optimised away
