"""The columns of a row, and their text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from fpsim.golden.model import bits_of
from fpsim.records import Format

F32 = np.dtype(np.float32)
ROW_VERSION = 1
LIMB_BITS, LIMB_DIGITS = 64, 16

# By column name, an array of shape [rows, lanes].
Table: TypeAlias = dict[str, np.ndarray]

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


@dataclass(frozen=True)
class Bits:
    """A word that is no floating-point number. A table holds its bytes, the lowest first."""

    name: str
    bits: int

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Column:
    """`lanes` bit patterns of one `kind`: each in a word of its own, or `packed` into one with lane 0 lowest."""

    name: str
    kind: Format | np.dtype | Bits
    lanes: int = 1
    packed: bool = False

    @property
    def format(self) -> Format | None:
        return self.kind if isinstance(self.kind, Format) else None

    @property
    def dtype(self) -> np.dtype:
        return self.kind if isinstance(self.kind, np.dtype) else np.dtype(np.uint8)

    @property
    def bits(self) -> int:
        return 8 * self.kind.itemsize if isinstance(self.kind, np.dtype) else self.kind.bits

    @property
    def words(self) -> int:
        return 1 if self.packed else self.lanes

    @property
    def word_bits(self) -> int:
        return self.bits * self.lanes // self.words

    @property
    def digits(self) -> int:
        return -(-self.word_bits // 4)

    @property
    def limb_bits(self) -> list[int]:
        """A word is read in limbs, the lowest first."""
        return [min(self.word_bits - start, LIMB_BITS) for start in range(0, self.word_bits, LIMB_BITS)]

    @property
    def unpacked(self) -> "Column":
        """With a word for each element that a table holds."""
        if isinstance(self.kind, Bits) and self.bits > 8:
            return Column(self.name, Bits(self.kind.name, 8), -(-self.bits // 8))
        return replace(self, packed=False)

    def to_limbs(self, array: np.ndarray) -> np.ndarray:
        """[rows, the limbs of every word]."""
        if self.unpacked == self:
            return bits_of(array)
        octets = bits_of(array).astype(f"<u{array.itemsize}", order="C").view(np.uint8).reshape(*array.shape, -1)
        bits = np.unpackbits(octets, axis=2, count=self.unpacked.bits, bitorder="little").reshape(len(array), -1)
        bits = np.pad(bits, ((0, 0), (0, -bits.shape[1] % LIMB_BITS)))
        return np.packbits(bits, axis=1, bitorder="little").view("<u8")

    def from_limbs(self, limbs: np.ndarray) -> np.ndarray:
        if self.unpacked != self:
            lanes, size = self.unpacked.lanes, self.unpacked.bits
            bits = np.unpackbits(limbs.astype("<u8", order="C").view(np.uint8), 1, lanes * size, "little")
            octets = np.packbits(bits.reshape(len(limbs), lanes, size), axis=2, bitorder="little")
            limbs = octets.view(f"<u{self.dtype.itemsize}")[..., 0]
        return limbs.astype(f"u{self.dtype.itemsize}").view(self.dtype)

    def __str__(self) -> str:
        packing = " packed" if self.packed else ""
        return f"{self.name} {self.kind}{packing} lanes={self.lanes} bits={self.bits} digits={self.digits}"


def length(table: Table) -> int:
    return len(next(iter(table.values())))


def select(table: Table, rows: slice | np.ndarray) -> Table:
    return {name: array[rows] for name, array in table.items()}


def join(tables: Sequence[Table]) -> Table:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def render(columns: Sequence[Column], table: Table) -> bytes:
    """A line for each row."""
    parts = []
    for column in columns:
        limbs = column.to_limbs(table[column.name]).reshape(-1, column.words, len(column.limb_bits))
        text = np.full((len(limbs), column.words, column.digits + 1), ord(" "), np.uint8)
        for place in range(min(column.digits, LIMB_DIGITS)):
            digits = text[..., column.digits - 1 - place :: -LIMB_DIGITS]
            digits[:] = _DIGITS.take((limbs[..., : digits.shape[2]] >> 4 * place).astype(np.uint8) & 15)
        parts.append(text.reshape(len(limbs), column.words * (column.digits + 1)))
    lines = np.concatenate(parts, axis=1)
    lines[:, -1] = ord("\n")
    return lines.tobytes()


def row_text(columns: Sequence[Column], table: Table, row: int) -> str:
    return render(columns, select(table, slice(row, row + 1))).decode().rstrip()


def limbs_of(columns: Sequence[Column], table: Table) -> np.ndarray:
    """As a reader gives them."""
    return np.concatenate([column.to_limbs(table[column.name]) for column in columns], axis=1)


def limb_count(columns: Sequence[Column]) -> int:
    return sum(column.words * len(column.limb_bits) for column in columns)
