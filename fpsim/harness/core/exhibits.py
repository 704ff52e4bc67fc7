"""Showing numbers, arrays and the places that are wrong."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from fpsim.golden.model import to_hex
from fpsim.harness.core.bits import values_of
from fpsim.records import Format

MAP_CELLS = (32, 64)

# Names with their text, or with an array as `shown` gives it.
Exhibit = dict[str, Any]


@dataclass(frozen=True)
class Example:
    """A wrong answer, small enough to read."""

    input: Exhibit = field(default_factory=dict)
    got: Exhibit = field(default_factory=dict)
    expected: Exhibit = field(default_factory=dict)


def number(value: float) -> str:
    """Short, but enough to identify a float32; a float64 that needs more digits gets them."""
    with np.errstate(over="ignore"):
        narrow = np.float32(value)
    text = str(narrow) if float(narrow) == value else repr(float(value))
    return text.removesuffix(".0")


def shown(array: np.ndarray, fmt: Format | None = None) -> dict[str, Any]:
    """An array for a finding, as bits and as values."""
    array = np.asarray(array)
    values = " ".join(number(value) for value in values_of(array, fmt).ravel().tolist())
    return {"dtype": str(fmt or array.dtype), "shape": list(array.shape), "hex": to_hex(array), "values": values}


def abridged(words: str, most: int = 16) -> str:
    """Runs of one word are counted, and a long tail is cut."""
    parts = []
    for word, run in groupby(words.split()):
        count = len(list(run))
        parts += [f"{word} (x{count})"] if count > 3 else [word] * count
    return " ".join(parts[:most]) + (" ..." if len(parts) > most else "")


def listed(names: Iterable[str], most: int = 4) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most} more" if len(unique) > most else "")


def first_place(wrong: np.ndarray) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape))


def extent(wrong: np.ndarray) -> str:
    """The smallest box around the wrong elements, as an index."""
    axes = range(wrong.ndim)
    places = (np.flatnonzero(wrong.any(axis=tuple(other for other in axes if other != axis))) for axis in axes)
    spans = (f"{along[0]}:{along[-1] + 1}" if along.size > 1 else str(along[0]) for along in places)
    return f"[{', '.join(spans)}] of {list(wrong.shape)}"


def mismatch_map(wrong: np.ndarray) -> list[str]:
    """A coarse picture: rows of digits, 0 where nothing is wrong and 9 where everything is."""
    share = wrong.reshape(-1, wrong.shape[-1] if wrong.ndim else 1)
    for axis, cells in enumerate(MAP_CELLS):
        starts = np.arange(0, share.shape[axis], -(-share.shape[axis] // cells))
        sizes = np.expand_dims(np.diff(starts, append=share.shape[axis]), 1 - axis)
        share = np.add.reduceat(share, starts, axis, np.float64) / sizes
    return ["".join(map(str, row)) for row in np.ceil(9 * share).astype(int).clip(0, 9)]
