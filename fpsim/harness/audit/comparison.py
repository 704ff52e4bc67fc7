"""A matrix beside its original: the error of every weight, and the dialects that give its bytes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fpsim.harness.audit.fits import decibels, factors
from fpsim.harness.audit.matrix import BAND, Matrix
from fpsim.quantizer import quantize
from fpsim.records import Recipe

Rows = Callable[[slice], np.ndarray]
DIALECT_SAMPLE = 1 << 17  # elements
# By the bits of an element: a row's squared error over its signal, at about 20 times what rounding gives.
STRAY = {4: 0.25, 8: 0.02}


@dataclass(frozen=True)
class Error:
    """`gain` is the fitted factor, `stray_rows` are far worse than the rest, and `top_row` holds the largest weight."""

    signal: float
    noise: float
    gain: float
    stray_rows: list[int]
    worst_row: int
    top_row: int

    @property
    def sqnr(self) -> float:
        return decibels(self.signal, self.noise)


def error_of(matrix: Matrix, original: Rows, by_column: np.ndarray | None = None) -> Error:
    """With `by_column`, what is left after those factors for the columns, and the best one for each row."""
    signal, noise, excess, tops = np.zeros((4, matrix.rows))
    for rows in matrix.bands(BAND // 4):
        r, difference = original(rows).astype(np.float32), matrix.values(rows)
        if by_column is not None:
            r *= by_column
            difference *= factors(difference, r, 1)
        difference -= r
        signal[rows], noise[rows] = np.vecdot(r, r), np.vecdot(difference, difference)
        excess[rows] = np.vecdot(difference, r)
        if matrix.scheme.per_tensor:
            tops[rows] = np.abs(r).max(axis=1)
    share = STRAY[matrix.scheme.element.bits]
    stray = (noise > share * signal) & (noise > 10 * np.median(noise)) & (noise > share / 10 * np.median(signal))
    worst_row = np.nan_to_num(noise / (signal + np.median(signal)), posinf=np.inf).argmax()
    gain, stray_rows = 1 + float(excess.sum() / signal.sum()), np.flatnonzero(stray).tolist()
    return Error(float(signal.sum()), float(noise.sum()), gain, stray_rows, int(worst_row), int(tops.argmax()))


def dialects_of(matrix: Matrix, original: Rows, error: Error) -> list[str]:
    """Those that give every code and scale of a band of rows: the exporter's own, or else all that do.

    The band holds the worst row. The largest row joins it where one scale covers the whole tensor.
    """
    rows, own = matrix.rows_around(error.worst_row, DIALECT_SAMPLE), matrix.layer.recipe
    x, stored = np.ascontiguousarray(original(rows)), matrix.layer.band(matrix.expert, rows, _scales(matrix)).unpack()
    scheme = own.scheme
    if scheme.per_tensor:
        x = np.concatenate([x, original(slice(error.top_row, error.top_row + 1))])

    def gives_the_bytes(recipe: Recipe) -> bool:
        q = quantize(x, recipe, global_scale=stored.global_scale)
        return np.array_equal(q.scales, stored.scales) and np.array_equal(q.codes[: len(stored.codes)], stored.codes)

    if stored.global_scale is not None and not 0 < stored.global_scale < np.inf:
        return []
    if gives_the_bytes(own):
        return [own.name]
    others = (Recipe(scheme, dialect) for dialect in scheme.all_dialects if dialect != own.dialect)
    alike = (recipe for recipe in others if recipe.global_divides == own.global_divides and not recipe.facts.alias)
    return [recipe.name for recipe in alike if gives_the_bytes(recipe)]


def _scales(matrix: Matrix) -> np.ndarray:
    return matrix.scales.reshape(matrix.scheme.scales_shape(matrix.shape))
