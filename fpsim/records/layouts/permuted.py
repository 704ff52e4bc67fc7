"""Layouts that pad the scale matrix, split its indices into digits, and store the digits in another order."""

from math import prod

import numpy as np

from fpsim.records.layouts.base import ScaleLayout


class Permuted(ScaleLayout):
    """Each matrix in the last two axes is stored by itself, and a vector of scales is a matrix of one row.

    A row index has the digits (row // prod(row_digits), *row_digits), and so has a column index. `order` lists all
    those digits, the rows' numbered first, from the slowest in memory to the fastest.
    """

    multiples = (1, 1)  # that the rows and the columns are padded to
    row_digits: tuple[int, ...] = ()
    column_digits: tuple[int, ...] = ()
    order: tuple[int, ...] = (0, 1)

    def _digits(self, scales_shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, int], tuple[int, ...]]:
        """The leading axes, the padded matrix's shape, and the size of each digit."""
        if not scales_shape:
            raise ValueError(f"the {self.words} layout needs scales with at least one axis")
        *leading, rows, columns = scales_shape if len(scales_shape) > 1 else (1, *scales_shape)
        rows, columns = rows + -rows % self.multiples[0], columns + -columns % self.multiples[1]
        down, across = rows // prod(self.row_digits), columns // prod(self.column_digits)
        return tuple(leading), (rows, columns), (down, *self.row_digits, across, *self.column_digits)

    def shape(self, scales_shape: tuple[int, ...]) -> tuple[int, ...]:
        leading, _, digits = self._digits(scales_shape)
        return (*leading, *(digits[digit] for digit in self.order))

    def store(self, scales: np.ndarray) -> np.ndarray:
        leading, padded_shape, digits = self._digits(scales.shape)
        matrices, padded = np.atleast_2d(scales), np.full((*leading, *padded_shape), self.filler, scales.dtype)
        padded[..., : matrices.shape[-2], : matrices.shape[-1]] = matrices
        moved = padded.reshape(prod(leading), *digits).transpose(0, *(1 + digit for digit in self.order))
        return np.ascontiguousarray(moved).reshape(self.shape(scales.shape))

    def load(self, stored: np.ndarray, scales_shape: tuple[int, ...]) -> np.ndarray:
        leading, padded_shape, digits = self._digits(scales_shape)
        if stored.size != (needed := prod(self.shape(scales_shape))):
            raise ValueError(f"scales of shape {scales_shape} take {needed} values as {self.name}, got {stored.size}")
        moved = stored.reshape(prod(leading), *(digits[digit] for digit in self.order))
        padded = moved.transpose(0, *(1 + np.argsort(self.order))).reshape(*leading, *padded_shape)
        rows, columns = (1, *scales_shape)[-2:]
        return padded[..., :rows, :columns].reshape(scales_shape).copy()
