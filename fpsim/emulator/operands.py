"""What instructions read and write. A value is an array with an element for each lane, or with one for all."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

PRED, U8, U16, U32, U64, S32, S64 = map(np.dtype, ("?", "u1", "u2", "u4", "u8", "i4", "i8"))
# The name of a result that goes nowhere.
DISCARDED: Any = "_"


@cache
def storage(kind: str) -> np.dtype:
    """The dtype that holds a PTX type. Floats are held as their bits."""
    if kind == "pred":
        return PRED
    size = int(kind.removesuffix("x2").lstrip("bsuf")) // (4 if kind.endswith("x2") else 8)
    return np.dtype(f"{'i' if kind[0] == 's' else 'u'}{size}")


@dataclass(eq=False)
class Register:
    dtype: np.dtype


@dataclass(eq=False)
class Literal:
    number: int | float
    _arrays: dict[np.dtype, np.ndarray] = field(default_factory=dict)

    def held_as(self, dtype: np.dtype) -> np.ndarray:
        if dtype not in self._arrays:
            if isinstance(self.number, float):
                self._arrays[dtype] = np.array([self.number], f"f{dtype.itemsize}").view(dtype)
            else:
                self._arrays[dtype] = np.array([self.number % 2**64], U64).astype(dtype)
        return self._arrays[dtype]


@dataclass
class Negated:
    predicate: Register


@dataclass
class Address:
    base: Any
    offset: int


def several(operand: Any) -> list[Any]:
    """The members of `{a, b}` or `a|b`, or else the operand alone."""
    return operand if type(operand) is list else [operand]


def leaves(operand: Any) -> list[Any]:
    """The registers, literals and names in an operand, or in a list of them."""
    if isinstance(operand, list):
        return [leaf for part in operand for leaf in leaves(part)]
    if isinstance(operand, Address):
        return [operand.base]
    return [operand.predicate if isinstance(operand, Negated) else operand]


def split(packed: np.ndarray, count: int) -> list[np.ndarray]:
    """Equal unsigned parts, the least significant first."""
    size = packed.itemsize // count
    return [(packed >> 8 * size * place if place else packed).astype(f"u{size}") for place in range(count)]


def join(parts: list[np.ndarray]) -> np.ndarray:
    """The inverse of `split`."""
    if len(parts) == 1:
        return parts[0]
    columns = np.empty((max(map(len, parts)), len(parts)), parts[0].dtype)
    for place, part in enumerate(parts):
        columns[:, place] = part
    return columns.view(f"u{columns.itemsize * len(parts)}").ravel()
