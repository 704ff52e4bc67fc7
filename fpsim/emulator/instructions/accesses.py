"""Loads, stores and atomics. Every store is seen at once, so ordering and cache hints change nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fpsim.emulator.ieee import FLOATS, bits_of, value_of
from fpsim.emulator.instructions.bits import LOGIC
from fpsim.emulator.instructions.table import ANY, WHOLE_WARP, Run, elementwise, instruction
from fpsim.emulator.operands import DISCARDED, U16, U32, Address, several, storage
from fpsim.emulator.threads import WARP, Threads

_ORDER = r"(?:\.(?:weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys))*"
_SPACE = r"(?:\.(global|shared|local|const|param)(?:::cta)?)?"
_HINTS = r"(?:\.(?:nc|ca|cg|cs|cv|lu|wb|wt|L1::no_allocate|L[12]::evict_\w+|L2::cache_hint|L2::\d+B))*"
_WHERE = _ORDER + _SPACE + _ORDER + _HINTS

# Each takes the old value and the operands.
COMBINATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    **{name: LOGIC[name] for name in ("and", "or", "xor")},
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
    "inc": lambda old, limit: 0 if old >= limit else old + 1,
    "dec": lambda old, limit: limit if old == 0 or old > limit else old - 1,
}


@instruction(r"cvta(?:\.to)?\.(?:global|shared|local|const|param)\.u64")
def _convert_address() -> Run:
    return elementwise(lambda address: address, "u64")  # all spaces share one set of addresses


@instruction(r"createpolicy\.fractional(?:\.L2::evict_\w+)+\.b64")
def _cache_policy() -> Run:
    return lambda threads, result, *fraction: threads.write(result, np.zeros(1, result.dtype))


@instruction(rf"ldu?{_WHERE}(?:\.v([248]))?\.{ANY}")
def _load(space: str | None, vector: str | None, kind: str) -> Run:
    dtype, count = storage(kind), int(vector or 1)

    def run(threads: Threads, results: Any, address: Address, *policy: Any) -> None:
        addresses, lanes = threads.address(address), threads.of_active(threads.index)
        uniform = len(addresses) == 1 and space in ("param", "global", "const")
        addresses = addresses if uniform else threads.of_active(addresses)
        cells = threads.memory.load(threads, lanes, space, addresses, count * dtype.itemsize)
        columns = np.ascontiguousarray(cells.view(dtype).reshape(-1, count).T)
        for register, column in zip(several(results), columns, strict=True):
            threads.write(register, column if uniform else threads.from_active(column))

    return run


@instruction(rf"st{_WHERE}(?:\.v([248]))?\.{ANY}")
def _store(space: str | None, vector: str | None, kind: str) -> Run:
    dtype = storage(kind)

    def run(threads: Threads, address: Address, sources: Any, *policy: Any) -> None:
        rows = np.stack([threads.of_active(threads.read(source, dtype)) for source in several(sources)], axis=1)
        lanes, addresses = threads.of_active(threads.index), threads.of_active(threads.address(address))
        threads.memory.store(threads, lanes, space, addresses, rows)

    return run


@instruction(rf"(atom|red){_WHERE}\.(add|min|max|and|or|xor|exch|cas|inc|dec)\.([bsu](?:32|64)|b16)")
@instruction(rf"(atom|red){_WHERE}\.(add)\.(f32|f64)")
def _atomic(name: str, space: str | None, operation: str, kind: str) -> Run:
    """Lanes take their turns in order, which is one of the orders that a GPU may take."""
    dtype, combine = storage(kind), COMBINATIONS[operation]
    if kind in FLOATS:
        flush = kind == "f32" and space != "shared"

        def combine(*terms: Any) -> Any:
            return bits_of(value_of(np.array(terms), kind, flush).sum(keepdims=True), kind, flush=flush)[0]

    def run(threads: Threads, *operands: Any) -> None:
        result, address, *sources = operands if name == "atom" else (DISCARDED, *operands)
        values = [
            threads.of_active(threads.read(source, dtype)) for source in sources[: 2 if operation == "cas" else 1]
        ]
        lanes, addresses = threads.of_active(threads.index), threads.of_active(threads.address(address))
        old = np.empty(len(lanes), dtype)
        for part, cells, places in threads.memory.cells_to_update(threads, lanes, space, addresses, dtype.itemsize):
            cells = cells.view(dtype)
            for turn, place in zip(np.arange(len(lanes))[part], places, strict=True):
                old[turn] = cells[place]
                cells[place] = combine(old[turn], *[value[turn] for value in values])
        threads.write(result, threads.from_active(old))

    return run


@instruction(
    r"(ld|st)matrix\.sync\.aligned(?:\.m8n8)?\.x([124])(?:\.m8n8)?(\.trans)?\.shared(?:::cta)?\.b16", WHOLE_WARP
)
def _move_matrices(name: str, number: str, transposed: str | None) -> Run:
    """Moves 8x8 matrices. Eight lanes give the rows' addresses of each, and every lane holds two of its elements."""
    count = int(number)

    def run(threads: Threads, *operands: Any) -> None:
        registers, address = operands if name == "ld" else reversed(operands)
        lanes = threads.of_active(threads.index).reshape(-1, WARP)[:, : 8 * count].ravel()
        addresses = threads.each(threads.address(address))[lanes]
        if name == "ld":
            matrices = threads.memory.load(threads, lanes, "shared", addresses, 16).view(U16).reshape(-1, count, 8, 8)
            held = (matrices.swapaxes(2, 3) if transposed else matrices).swapaxes(0, 1).copy()
            for register, matrix in zip(several(registers), held, strict=True):
                threads.write(register, threads.from_active(matrix.ravel().view(U32)))
        else:
            held = np.stack([threads.of_active(threads.read(register, U32)) for register in several(registers)])
            matrices = held.view(U16).reshape(count, -1, 8, 8).swapaxes(0, 1)
            rows = (matrices.swapaxes(2, 3) if transposed else matrices).copy().reshape(-1, 8)
            threads.memory.store(threads, lanes, "shared", addresses, rows)

    return run
