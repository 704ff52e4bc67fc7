"""A matrix beside its original: the error of every weight, and the dialects that give its bytes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fpsim.harness.audit.fits import decibels
from fpsim.harness.audit.matrix import BAND, Matrix
from fpsim.quantizer import quantize
from fpsim.records import Recipe

Rows = Callable[[slice], np.ndarray]
DIALECT_SAMPLE = 1 << 17  # elements


@dataclass(frozen=True)
class Error:
    """`stray_rows` have lost most of their signal where the others have not. `top_row` is the reference's largest."""

    signal: float
    noise: float
    stray_rows: list[int]
    top_row: int

    @property
    def sqnr(self) -> float:
        return decibels(self.signal, self.noise)


def error_of(matrix: Matrix, original: Rows) -> Error:
    signal, noise, tops = np.zeros((3, matrix.rows))
    for rows in matrix.bands(BAND // 4):
        r, difference = original(rows).astype(np.float32), matrix.values(rows)
        difference -= r
        signal[rows], noise[rows] = np.vecdot(r, r), np.vecdot(difference, difference)
        if matrix.scheme.per_tensor:
            tops[rows] = np.abs(r).max(axis=1)
    stray = (noise > 0.5 * signal) & (noise > 10 * np.median(noise)) & (noise > 0.05 * np.median(signal))
    top_row = (tops if matrix.scheme.per_tensor else signal).argmax()
    return Error(float(signal.sum()), float(noise.sum()), np.flatnonzero(stray).tolist(), int(top_row))


def dialects_of(matrix: Matrix, original: Rows, top_row: int) -> list[str]:
    """Those that give every code and scale of a band of rows: the exporter's own, or else all that do.

    The band holds the largest weight, so that a scale for the whole tensor is that of the band.
    """
    rows, own = matrix.rows_around(top_row, DIALECT_SAMPLE), matrix.layer.recipe
    x, stored = np.ascontiguousarray(original(rows)), matrix.layer.band(matrix.expert, rows, _scales(matrix)).unpack()
    scheme = own.scheme

    def gives_the_bytes(recipe: Recipe) -> bool:
        q = quantize(x, recipe, global_scale=stored.global_scale)
        return np.array_equal(q.scales, stored.scales) and np.array_equal(q.codes, stored.codes)

    if stored.global_scale is not None and not 0 < stored.global_scale < np.inf:
        return []
    if gives_the_bytes(own):
        return [own.name]
    others = (Recipe(scheme, dialect) for dialect in scheme.all_dialects if dialect != own.dialect)
    alike = (recipe for recipe in others if recipe.global_divides == own.global_divides and not recipe.facts.alias)
    return [recipe.name for recipe in alike if gives_the_bytes(recipe)]


def _scales(matrix: Matrix) -> np.ndarray:
    return matrix.scales.reshape(matrix.scheme.scales_shape(matrix.shape))
