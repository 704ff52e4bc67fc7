"""Raw material for directed inputs. Only exact operations are used, so every machine makes the same bits."""

import hashlib
from functools import lru_cache
from math import prod

import numpy as np

from fpsim.codec import code_values
from fpsim.golden.model import bits_of
from fpsim.records import Format


def random_words(label: str, shape: tuple[int, ...], dtype: str = "uint32") -> np.ndarray:
    """Bits fixed by the label. NumPy's generators do not promise the same stream in every release."""
    little = np.dtype(dtype).newbyteorder("<")
    raw = hashlib.shake_128(label.encode()).digest(prod(shape) * little.itemsize)
    return np.frombuffer(raw, little).astype(dtype).reshape(shape)


def uniform(label: str, shape: tuple[int, ...]) -> np.ndarray:
    """float64 in [0, 1)."""
    return random_words(label, shape) / 2.0**32


def bell(label: str, shape: tuple[int, ...]) -> np.ndarray:
    """Roughly Gaussian, with unit variance."""
    return 2 * uniform(label, (3, *shape)).sum(axis=0) - 3


def integers(label: str, low: int, high: int, shape: tuple[int, ...]) -> np.ndarray:
    """From `low` to `high`, both included."""
    return low + random_words(label + "/integer", shape).astype(np.int64) % (high - low + 1)


def signs(label: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.where(random_words(label, shape, "uint8") & 1, -1.0, 1.0)


@lru_cache(maxsize=64)
def magnitudes(fmt: Format) -> np.ndarray:
    """The finite values from code 0 to the largest, in float64."""
    return code_values(fmt)[: fmt.max_code + 1].astype(np.float64)


def midpoints(fmt: Format) -> np.ndarray:
    grid = magnitudes(fmt)
    return (grid[:-1] + grid[1:]) / 2


def nudged(values: np.ndarray, ulps: np.ndarray | int) -> np.ndarray:
    """Non-zero values moved away from zero by a few of their own dtype's steps."""
    return (bits_of(values).astype(np.int64) + ulps).astype(f"u{values.itemsize}").view(values.dtype)


def with_neighbours(values: np.ndarray) -> np.ndarray:
    return nudged(values[:, None], np.array([-1, 0, 1])).ravel()


def both_signs(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values, -values])
