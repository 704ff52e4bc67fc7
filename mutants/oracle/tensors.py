"""Ordinary finite input for a quantizer."""

import math

import numpy as np

from mutants.oracle.rounding import midpoints
from mutants.oracle.storage import blocks_in, spread


def activations(rng: np.random.Generator, shape: tuple[int, ...], block: int, octaves: int) -> np.ndarray:
    """Gaussian blocks of differing sizes, a few of them zero, with outliers and one peak that stands above them."""
    sizes_shape = (*shape[:-1], blocks_in(shape[-1], block))
    sizes = np.exp2(rng.uniform(-octaves, octaves, sizes_shape)).astype(np.float32)
    sizes[rng.random(sizes_shape) < 0.02] = 0
    x = rng.standard_normal(shape, np.float32) * spread(sizes, block, shape[-1])
    rows = x.reshape(-1, shape[-1])
    rows[np.arange(len(rows)), rng.integers(shape[-1], size=len(rows))] *= 3
    # Loops go wrong at their ends, so a third of the rows' maxima are there, and half of the peaks.
    rows[::3, -1] = 1.25 * np.abs(rows[::3]).max(axis=1)
    peak = rng.choice([0, x.size - 1, *rng.integers(x.size, size=2)])
    x.flat[peak] = -1.5 * np.abs(x).max()
    return x


def boundaries(shape: tuple[int, ...], block: int, table: np.ndarray) -> np.ndarray:
    """Every midpoint and its float32 neighbours, in blocks led by the largest element, times powers of two."""
    middle = midpoints(table).astype(np.float32)
    values = np.concatenate([middle, np.nextafter(middle, np.inf), np.nextafter(middle, -np.inf)])
    blocks = math.prod(shape) // block
    x = np.full((blocks, block), np.nanmax(table), np.float32)
    x[:, 1:] = np.resize(values, (blocks, block - 1))
    return (x * np.exp2(np.arange(blocks, dtype=np.float32) % 5 - 2)[:, None]).reshape(shape)
