"""Comparing bits, and showing the ones that differ."""

from itertools import groupby
from typing import Any

import numpy as np

from fpsim.codec import code_values
from fpsim.golden.model import bits_of, to_hex
from fpsim.harness.backend import BackendError
from fpsim.records import Format

MAP_CELLS = (32, 64)


class VacuousComparison(AssertionError):
    """The expected value holds no finite non-zero number, so a backend that returns zeros would pass."""


@np.errstate(invalid="ignore")
def values_of(array: np.ndarray, fmt: Format | None = None) -> np.ndarray:
    """float64 values, of codes if a format is given."""
    return np.asarray(array if fmt is None else code_values(fmt).take(array), np.float64)


def is_vacuous(values: np.ndarray) -> bool:
    return not (np.isfinite(values) & (values != 0)).any()


def differing(
    got: np.ndarray, expected: np.ndarray, fmt: Format | None = None, *, zeros_intended: bool = False
) -> np.ndarray:
    """Where the bits differ; all NaNs count as one. `fmt` says that the arrays hold its codes."""
    if not zeros_intended and is_vacuous(values_of(expected, fmt)):
        raise VacuousComparison("the expected value is all zero or NaN, so this comparison could not fail")
    wrong = np.asarray(bits_of(got) != bits_of(expected))
    if wrong.any():
        wrong = np.asarray(wrong & ~(np.isnan(values_of(got, fmt)) & np.isnan(values_of(expected, fmt))))
    return wrong


def as_result(value: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A backend's array, once it is known to have the right shape and dtype."""
    if not isinstance(value, np.ndarray):
        raise BackendError(f"returned {type(value).__name__}, not an array")
    if value.shape != tuple(shape):
        raise BackendError(f"returned the wrong shape: {value.shape}, where {tuple(shape)} was due")
    if value.dtype != dtype:
        raise BackendError(f"returned the wrong dtype: {value.dtype}, where {dtype} was due")
    return value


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
    runs = [(word, len(list(same))) for word, same in groupby(words.split())]
    parts = [part for word, count in runs for part in ([f"{word} (x{count})"] if count > 3 else [word] * count)]
    return " ".join(parts[:most]) + (" ..." if len(parts) > most else "")


def locate(wrong: np.ndarray) -> dict[str, Any]:
    """The count, total, place and mismatch_map of a Finding."""
    wrong = np.asarray(wrong)
    place = [int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape)]
    share = wrong.reshape(-1, wrong.shape[-1] if wrong.ndim else 1)
    for axis, cells in enumerate(MAP_CELLS):
        starts = np.arange(0, share.shape[axis], -(-share.shape[axis] // cells))
        sizes = np.expand_dims(np.diff(starts, append=share.shape[axis]), 1 - axis)
        share = np.add.reduceat(share, starts, axis, np.float64) / sizes
    rows = ["".join(map(str, row)) for row in np.ceil(9 * share).astype(int).clip(0, 9)]
    return {"count": int(wrong.sum()), "total": wrong.size, "place": place, "mismatch_map": rows}
