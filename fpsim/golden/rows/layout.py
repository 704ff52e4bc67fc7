"""The columns of a row, and their text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fpsim.golden.model import bits_of
from fpsim.records import Format

ROW_VERSION = 1

# By column name, an array of shape [rows, lanes].
Table: TypeAlias = dict[str, np.ndarray]

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


@dataclass(frozen=True)
class Column:
    """`lanes` words, each the bit pattern of one `kind`: a code of a format, or a NumPy dtype."""

    name: str
    kind: Format | np.dtype
    lanes: int = 1

    @property
    def format(self) -> Format | None:
        return self.kind if isinstance(self.kind, Format) else None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8) if isinstance(self.kind, Format) else self.kind

    @property
    def bits(self) -> int:
        return self.kind.bits if isinstance(self.kind, Format) else 8 * self.kind.itemsize

    @property
    def digits(self) -> int:
        return -(-self.bits // 4)

    def __str__(self) -> str:
        return f"{self.name} {self.kind} lanes={self.lanes} bits={self.bits} digits={self.digits}"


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
        words = bits_of(table[column.name])
        text = np.full((*words.shape, column.digits + 1), ord(" "), np.uint8)
        for place in range(column.digits):
            text[..., place] = _DIGITS.take((words >> 4 * (column.digits - 1 - place)).astype(np.uint8) & 15)
        parts.append(text.reshape(len(words), column.lanes * (column.digits + 1)))
    lines = np.concatenate(parts, axis=1)
    lines[:, -1] = ord("\n")
    return lines.tobytes()


def row_text(columns: Sequence[Column], table: Table, row: int) -> str:
    return render(columns, select(table, slice(row, row + 1))).decode().rstrip()
