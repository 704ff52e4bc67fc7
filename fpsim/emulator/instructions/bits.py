"""Moves, logic, shifts and bit fields. NumPy, like PTX, shifts everything out if the count is the width or more."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fpsim.emulator.instructions.table import Run, elementwise, instruction
from fpsim.emulator.operands import U8, U32, U64, join, split, storage
from fpsim.emulator.threads import Threads

LOGIC: dict[str, np.ufunc] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}


@instruction(r"mov\.(pred|[bsu](?:16|32|64)|f32|f64)")
def _move(kind: str) -> Run:
    """With a list on either side, it packs or unpacks."""
    dtype = storage(kind)

    def run(threads: Threads, result: Any, source: Any) -> None:
        if type(source) is list:
            part = storage(f"b{8 * dtype.itemsize // len(source)}")
            value = join([threads.read(operand, part) for operand in source])
        else:
            value = threads.read(source, dtype)
        if type(result) is list:
            for register, piece in zip(result, split(value, len(result)), strict=True):
                threads.write(register, piece)
        else:
            threads.write(result, value)

    return run


@instruction(r"(and|or|xor|not)\.(pred|b16|b32|b64)")
def _logic(name: str, kind: str) -> Run:
    return elementwise(LOGIC[name], kind)


@instruction(r"lop3\.b32")
def _truth_table() -> Run:
    def look_up(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
        result = np.zeros(1, U32)
        for row in range(8):
            if table[0] >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return elementwise(look_up, "b32")


@instruction(r"(shl)\.(b(?:16|32|64))")
@instruction(r"(shr)\.([bsu](?:16|32|64))")
def _shift(name: str, kind: str) -> Run:
    shift = np.left_shift if name == "shl" else np.right_shift
    return elementwise(lambda a, count: shift(a, np.minimum(count, 64).astype(a.dtype)), kind, "u32")


@instruction(r"shf\.(l|r)\.(wrap|clamp)\.b32")
def _funnel_shift(side: str, mode: str) -> Run:
    def shift(low: np.ndarray, high: np.ndarray, count: np.ndarray) -> np.ndarray:
        count = count % 32 if mode == "wrap" else np.minimum(count, 32)
        return (join([low, high]) >> (32 - count if side == "l" else count)).astype(U32)

    return elementwise(shift, "b32")


def _ones(length: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return ~(~np.zeros(1, dtype) << length.astype(dtype))


@instruction(r"bfe\.([su](?:32|64))")
def _extract(kind: str) -> Run:
    def extract(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = (start & 255).astype(a.dtype), (length & 255).astype(a.dtype)
        mask = _ones(length, a.dtype)
        field = a >> start & mask
        if kind[0] == "u":
            return field
        negative = (a >> start + length - 1 & 1) * (length > 0)
        return field | -negative & ~mask

    return elementwise(extract, kind, "u32")


@instruction(r"bfi\.(b32|b64)")
def _insert(kind: str) -> Run:
    def insert(field: np.ndarray, into: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        mask = _ones(length & 255, into.dtype) << (start & 255)
        return into & ~mask | field << (start & 255) & mask

    return elementwise(insert, kind, kind, "u32")


@instruction(r"prmt\.b32")
def _permute() -> Run:
    """Each nibble of the selector picks one of eight bytes. Its top bit asks for that byte's sign instead."""

    def permute(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
        picked = []
        for nibble in (selector >> shift & 15 for shift in (0, 4, 8, 12)):
            if len(nibble) == 1:  # the usual case, which moves no data yet
                byte = np.ascontiguousarray(b if nibble[0] & 4 else a).view(U8)[nibble[0] & 3 :: 4]
            else:
                byte = (join([a, b]) >> (nibble & 7) * 8).astype(U8)
            picked.append(np.where(nibble > 7, (byte >> 7) * 255, byte) if nibble.max() > 7 else byte)
        return join(picked)

    return elementwise(permute, "b32")


def _bit_length(a: np.ndarray) -> np.ndarray:
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.bitwise_count(a).astype(U32)


def _reversed(a: np.ndarray) -> np.ndarray:
    return np.packbits(np.unpackbits(a.byteswap().view(U8)), bitorder="little").view(a.dtype)


@instruction(r"(popc|clz|brev)\.(b32|b64)")
def _count(name: str, kind: str) -> Run:
    functions: dict[str, Callable[..., np.ndarray]] = {
        "popc": lambda a: np.bitwise_count(a).astype(U32),
        "clz": lambda a: 8 * a.itemsize - _bit_length(a),
        "brev": _reversed,
    }
    return elementwise(functions[name], kind)


@instruction(r"bfind(\.shiftamt)?\.([su](?:32|64))")
def _find_top_bit(as_shift: str | None, kind: str) -> Run:
    """The highest bit that is not a sign bit, or all ones if there is none."""

    def find(a: np.ndarray) -> np.ndarray:
        length = _bit_length(np.where(a < 0, ~a, a).astype(U64))
        return np.where(length == 0, ~length, 8 * a.itemsize - length) if as_shift else length - 1

    return elementwise(find, kind)
