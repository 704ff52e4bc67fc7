"""One address space for all that a launch may touch. Buffers lie far apart, so a stray access hits no other."""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from fpsim.emulator.errors import OUT_OF_BOUNDS, RACE, KernelError, KernelFault
from fpsim.emulator.operands import PRED, U8
from fpsim.emulator.races import Access, RaceDetector

# Addresses in shared memory must fit 32 bits.
_SHARED_SPACING, _SPACING = 1 << 22, 1 << 42
_WIDEST_ACCESS = 32
_GARBAGE_PERIOD = 65521


@cache
def _random_bytes() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, _GARBAGE_PERIOD, U8)


def garbage(count: int, dtype: np.dtype) -> np.ndarray:
    """What nothing has written, so that relying on it shows. It is the same in every run."""
    raw = np.resize(_random_bytes(), count * dtype.itemsize)
    return raw > 127 if dtype == PRED else raw.view(dtype)


@dataclass
class Buffer:
    """In the shared and local spaces, `data` has a copy of `size` bytes for each block or thread, `stride` apart."""

    name: str
    space: str
    start: int
    size: int
    data: np.ndarray
    stride: int = 0
    races: RaceDetector | None = None


class Memory:
    """An access has an address for each of its `lanes`, and moves that many cells of `size` bytes."""

    def __init__(self, *, shares_copies: bool = False) -> None:
        self._shares_copies = shares_copies
        self.addresses: dict[str, int] = {}
        self._buffers: list[Buffer] = []
        self._borders: list[int] = []

    def add(self, name: str, space: str, data: np.ndarray, misalignment: int = 0) -> int:
        """`data` is bytes. The result is their address."""
        return self._place(Buffer(name, space, misalignment, len(data), data))

    def add_private(self, name: str, space: str, size: int) -> int:
        stride = -(-size // _WIDEST_ACCESS) * _WIDEST_ACCESS
        return self._place(Buffer(name, space, 0, size, np.empty(0, U8), stride))

    def _place(self, buffer: Buffer) -> int:
        buffer.start += (len(self._buffers) + 1) * (_SHARED_SPACING if buffer.space == "shared" else _SPACING)
        self._buffers = sorted([*self._buffers, buffer], key=lambda each: each.start)
        self._borders = [
            each.start - (_SHARED_SPACING if each.space == "shared" else _SPACING) // 2 for each in self._buffers[1:]
        ]
        return buffer.start

    def start_blocks(self, blocks: int, lanes: int) -> None:
        for buffer in self._buffers:
            if buffer.space == "local":
                buffer.data = garbage(lanes * buffer.stride, U8)
            elif buffer.space == "shared":
                buffer.data = garbage(blocks * buffer.stride, U8)
                buffer.races = RaceDetector(blocks, buffer.stride, self._shares_copies)

    def pass_barrier(self, blocks: np.ndarray | None) -> None:
        """None stands for all blocks."""
        for buffer in self._buffers:
            if buffer.races:
                buffer.races.pass_barrier(blocks)

    def load(self, threads: Any, lanes: np.ndarray, space: str | None, addresses: np.ndarray, size: int) -> np.ndarray:
        loaded = np.empty(len(addresses), _cell(size))
        for part, buffer, cells, at in self._locate(threads, lanes, space, addresses, size, "load"):
            if buffer.races:
                buffer.races.load(Access(at, size, threads.warp[lanes[part]], threads.place))
            loaded[part] = cells.take(at)
        return loaded

    def store(
        self, threads: Any, lanes: np.ndarray, space: str | None, addresses: np.ndarray, rows: np.ndarray
    ) -> None:
        """`rows` has a contiguous row of values for each lane."""
        size = rows.shape[1] * rows.itemsize
        for part, buffer, cells, at in self._locate(threads, lanes, space, addresses, size, "store"):
            values = rows.view(_cell(size)).ravel()[part]
            if buffer.races:
                access = Access(at, size, threads.warp[lanes[part]], threads.place)
                buffer.races.store(access, cells.take(at), values)
            cells.put(at, values)
            may_differ = self._shares_copies and buffer.space == "shared"
            if not may_differ and cells.take(at).tobytes() != values.tobytes():
                raise KernelFault(RACE, f"threads store different values at one address of {buffer.name}")

    def cells_to_update(
        self, threads: Any, lanes: np.ndarray, space: str | None, addresses: np.ndarray, size: int
    ) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
        """For an atomic: a part of the lanes, their buffer's cells, and each one's index there."""
        for part, buffer, cells, at in self._locate(threads, lanes, space, addresses, size, "atomic"):
            if buffer.races:
                buffer.races.update(Access(at, size, threads.warp[lanes[part]], threads.place))
            yield part, cells, at

    def _locate(
        self, threads: Any, lanes: np.ndarray, space: str | None, addresses: np.ndarray, size: int, verb: str
    ) -> Iterator[tuple[Any, Buffer, np.ndarray, np.ndarray]]:
        first, last = (bisect(self._borders, int(address)) for address in (addresses.min(), addresses.max()))
        parts: list[tuple[int, Any]] = [(first, slice(None))]
        if first != last:
            nearest = np.searchsorted(self._borders, addresses, "right")
            parts = [(number, nearest == number) for number in np.unique(nearest)]
        for number, part in parts:
            buffer = self._buffers[number]
            offsets = _checked_offsets(buffer, space, addresses[part], size, verb)
            if buffer.stride:
                offsets += (threads.block[lanes[part]] if buffer.space == "shared" else lanes[part]) * buffer.stride
            skipped = -buffer.start % size
            cells = buffer.data[skipped : skipped + (len(buffer.data) - skipped) // size * size].view(_cell(size))
            yield part, buffer, cells, offsets >> size.bit_length() - 1


@cache
def _cell(size: int) -> np.dtype:
    return np.dtype(f"u{size}" if size <= 8 else f"V{size}")


def _checked_offsets(buffer: Buffer, space: str | None, addresses: np.ndarray, size: int, verb: str) -> np.ndarray:
    offsets = addresses - buffer.start
    low, high = int(offsets.min()), int(offsets.max())
    what = f"{'an' if verb == 'atomic' else 'a'} {verb} of {size} {'bytes' if size > 1 else 'byte'}"
    if space not in (None, buffer.space) or buffer.start + low < _SHARED_SPACING // 2:
        raise KernelFault(
            OUT_OF_BOUNDS, f"{what} at address {buffer.start + low:#x} is in none of the kernel's buffers"
        )
    if low < 0 or high + size > buffer.size:
        offset = low if low < 0 else int(offsets[offsets + size > buffer.size].min())
        raise KernelFault(OUT_OF_BOUNDS, f"{what} at offset {offset} is outside {buffer.name}, of {buffer.size} bytes")
    if size > 1 and np.bitwise_or.reduce(addresses) % size:
        raise KernelError(f"misaligned address in {what} in {buffer.name}")
    if verb != "load" and not buffer.data.flags.writeable:
        raise KernelError(f"{what} to {buffer.name}, which is read-only")
    return offsets
