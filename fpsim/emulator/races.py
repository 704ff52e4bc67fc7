"""Finding a missing barrier, which running all warps in step would otherwise hide."""

from dataclasses import dataclass

import numpy as np

from fpsim.emulator.errors import RACE, KernelFault
from fpsim.emulator.operands import U8, U32

_MOST_PENDING = 64


@dataclass
class Access:
    """Each lane's cell of `size` bytes in shared memory, and its warp within its block."""

    cells: np.ndarray
    size: int
    warps: np.ndarray
    place: str

    def bytes(self) -> np.ndarray:
        return self.cells[:, None] * self.size + np.arange(self.size)

    def warp_bits(self) -> np.ndarray:
        return (1 << self.warps).astype(U32)[:, None]


class _Log:
    """For each byte, the warps that touched it since their last barrier. Most logs are never read, so it is lazy."""

    def __init__(self, verb: str, shape: tuple[int, int]) -> None:
        self.verb, self._shape = verb, shape
        self._pending: list[tuple[Access, np.ndarray | None, np.ndarray | None]] = []
        self._warps: np.ndarray | None = None
        self._place_numbers = np.empty(0, np.int32)
        self._places: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self._pending) or self._warps is not None

    def add(self, access: Access, before: np.ndarray | None = None, after: np.ndarray | None = None) -> None:
        self._pending.append((access, before, after))
        if len(self._pending) > _MOST_PENDING:
            self.warps()

    def warps(self) -> np.ndarray:
        if self._warps is None:
            self._warps, self._place_numbers = (
                np.zeros(self._shape, U32).ravel(),
                np.zeros(self._shape, np.int32).ravel(),
            )
        for access, before, after in self._pending:
            at = access.bytes()
            bits = np.broadcast_to(access.warp_bits(), at.shape)
            if before is not None and after is not None:
                # Storing what a byte has held since the barrier cannot change what anyone reads.
                counts = _changed(before, after) | (self._warps[at] != 0)
                at, bits = at[counts], bits[counts]
            np.bitwise_or.at(self._warps, at.ravel(), bits.ravel())
            self._place_numbers[at] = self._places.setdefault(access.place, len(self._places))
        self._pending = []
        return self._warps

    def place_of(self, byte: int) -> str:
        return list(self._places)[self._place_numbers[byte]]

    def clear(self, blocks: np.ndarray | None) -> None:
        if blocks is None:
            self._pending, self._warps = [], None
        elif self:
            self.warps().reshape(self._shape)[blocks] = 0


def _changed(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return (before.view(U8) != after.view(U8)).reshape(len(before), -1)


class RaceDetector:
    """Watches one shared variable. Races within a warp are not looked for."""

    def __init__(self, blocks: int, stride: int, shares_copies: bool) -> None:
        self._shares_copies = shares_copies  # then warps may store over each other's copies of a value
        self._loads, self._stores, self._atomics = (
            _Log(verb, (blocks, stride)) for verb in ("reads", "writes", "updates")
        )

    def load(self, access: Access) -> None:
        self._check(access, "reads", self._stores, unless_own=True)
        self._check(access, "reads", self._atomics)
        self._loads.add(access)

    def store(self, access: Access, before: np.ndarray, after: np.ndarray) -> None:
        for log in filter(None, (self._loads, self._atomics, None if self._shares_copies else self._stores)):
            self._check(access, "overwrites", log, only=_changed(before, after))
        self._stores.add(access, before, after)

    def update(self, access: Access) -> None:
        self._check(access, "updates", self._stores)
        self._check(access, "updates", self._loads)
        self._atomics.add(access)

    def pass_barrier(self, blocks: np.ndarray | None) -> None:
        for log in (self._loads, self._stores, self._atomics):
            log.clear(blocks)

    @staticmethod
    def _check(access: Access, verb: str, log: _Log, only: np.ndarray | bool = True, unless_own: bool = False) -> None:
        """`unless_own` lets every warp store one value and then read it."""
        if not log:
            return
        at, own = access.bytes(), access.warp_bits()
        earlier = log.warps()[at]
        racing = (earlier & ~own != 0) & only
        if unless_own:
            racing &= earlier & own == 0
        if racing.any():
            other = f"another warp {log.verb} at {log.place_of(at[racing][0])}"
            raise KernelFault(RACE, f"a barrier is missing, since a warp {verb} shared memory that {other}")
