"""How near some weights are to the reference's: as they are, and once factors are allowed for."""

from dataclasses import dataclass

import numpy as np

MOST_DB = 99.0  # stands for no error at all
_MOST_SMOOTHING = 1e4


def decibels(signal: float, error: float) -> float:
    """The SQNR. Weights that are no numbers are as far off as any can be."""
    if not np.isfinite(error):
        return -MOST_DB
    return MOST_DB if error <= 0 else float(np.clip(10 * np.log10(np.float64(signal) / error), -MOST_DB, MOST_DB))


@dataclass(frozen=True)
class Fit:
    """The SQNR as it is, over one `gain`, over a factor for each column, and over one for each row as well."""

    plain: float
    gain: float
    constant: float
    columns: float
    both: float


def factors(of: np.ndarray, target: np.ndarray, axis: int) -> np.ndarray:
    """Those that bring `of` nearest. Smoothing is by positive ones."""
    best = np.nan_to_num((of * target).sum(axis, keepdims=True) / (of * of).sum(axis, keepdims=True), posinf=0)
    return np.clip(best, 0, _MOST_SMOOTHING)


def column_factors(of: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Those that bring `of` nearest, where each row may have a factor too."""
    of, target = of.astype(np.float64), np.nan_to_num(target.astype(np.float64), posinf=0, neginf=0)
    by_column = factors(of, target, 0)
    for _ in range(2):
        by_column = factors(of * factors(of * by_column, target, 1), target, 0)
    return by_column.astype(np.float32)


def fit(weights: np.ndarray, original: np.ndarray) -> Fit:
    w, r = np.nan_to_num(weights.astype(np.float64), posinf=0, neginf=0), original.astype(np.float64)

    def sqnr(guess: np.ndarray) -> float:
        return decibels(float(np.vdot(r, r)), float(np.vdot(guess - r, guess - r)))

    gain = float(np.nan_to_num(np.vdot(w, r) / np.vdot(r, r)))
    level = w / gain if gain else w
    by_column = both = level * factors(level, r, 0)
    for axis in (1, 0, 1):
        both = both * factors(both, r, axis)
    return Fit(sqnr(w), gain, sqnr(level), sqnr(by_column), sqnr(both))
