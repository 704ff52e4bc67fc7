"""Scales with the rows of each column together, as Hopper's blockwise FP8 matmuls read them."""

from math import prod
from typing import Any

import numpy as np

from fpsim.records.layouts.permuted import Permuted
from fpsim.records.recipes import Scheme


def column_pitch(array: np.ndarray) -> int | None:
    """The distance between the columns of a view whose rows are neighbours in memory; None for any other array."""
    if array.ndim < 2 or array.shape[-1] < 2 or (array.shape[-2] > 1 and array.strides[-2] != array.itemsize):
        return None
    pitch = array.strides[-1] // array.itemsize
    return pitch if pitch >= array.shape[-2] else None


class ColumnMajor(Permuted):
    """Kernels hand these over as a view with the shape of row-major scales, so that only its strides show the order."""

    name = words = "column-major"
    order: tuple[int, ...] = (1, 0)

    def view_shape(self, scales_shape: tuple[int, ...]) -> tuple[int, ...]:
        return scales_shape if len(scales_shape) > 1 else (1, *scales_shape)

    def view(self, stored: Any, scales_shape: tuple[int, ...]) -> Any:
        return stored.swapaxes(-1, -2)[..., : self.view_shape(scales_shape)[-2], :]

    def is_view(self, array: np.ndarray, scales_shape: tuple[int, ...]) -> bool:
        *_, rows, _ = view_shape = self.view_shape(scales_shape)
        return array.shape == view_shape and column_pitch(array) == rows + -rows % self.multiples[0]

    def describes(self, array: np.ndarray, scales_shape: tuple[int, ...]) -> bool:
        """An array with the shape of row-major scales claims to be indexed as they are, unless its strides differ."""
        if array.shape in (self.view_shape(scales_shape), scales_shape):
            is_one_column = array.shape == self.view_shape(scales_shape) and array.shape[-1] == 1  # in any layout
            return is_one_column or self.is_view(array, scales_shape)
        return super().describes(array, scales_shape)

    def in_memory(self, array: np.ndarray, scales_shape: tuple[int, ...]) -> np.ndarray:
        """A view hides its padding, which is taken as zero. Under other strides, the values land in wrong places."""
        *leading, rows, columns = view_shape = self.view_shape(scales_shape)
        if array.shape not in (view_shape, scales_shape) or not array.size:
            return array
        array, needed = array.reshape(view_shape), rows + -rows % self.multiples[0]
        if pitch := needed if columns == 1 else column_pitch(array):
            array = np.pad(array.swapaxes(-1, -2), [(0, 0)] * (array.ndim - 1) + [(0, pitch - rows)])
        runs = array.reshape(prod(leading), -1)[:, : columns * needed]
        return np.pad(runs, [(0, 0), (0, columns * needed - runs.shape[1])]).reshape(*leading, columns, needed)


class TmaAligned(ColumnMajor):
    """Each column starts on a multiple of 16 bytes, which the tensor memory accelerator needs."""

    name, words = "tma-aligned", "TMA-aligned column-major"
    multiples = (4, 1)

    def holds(self, scheme: Scheme) -> bool:
        return scheme.scale_format is None

    def padding_read(self, scales_shape: tuple[int, ...]) -> np.ndarray:
        return np.zeros(self.shape(scales_shape), bool)


class TransformerEngine1d(ColumnMajor):
    """The bytes of tma-aligned, in an array that includes its padding, which is zero."""

    name, words = "te-1d", "transposed and padded to 4 rows"
    multiples = (4, 1)

    def holds(self, scheme: Scheme) -> bool:
        return scheme.scale_format is None

    def view(self, stored: Any, scales_shape: tuple[int, ...]) -> Any:
        return stored

    def is_view(self, array: np.ndarray, scales_shape: tuple[int, ...]) -> bool:
        return False


class Ue8m0x4(ColumnMajor):
    """DeepGEMM's on Blackwell: the exponents of four neighbouring blocks make an int32, and those are TMA-aligned."""

    name, words = "ue8m0x4", "column-major UE8M0, four to an int32"
    multiples, column_digits, order = (4, 4), (4,), (1, 0, 2)
    holds_exponents = True

    def holds(self, scheme: Scheme) -> bool:
        return scheme.family != "nvfp4"

    def view_shape(self, scales_shape: tuple[int, ...]) -> tuple[int, ...]:
        *others, columns = super().view_shape(scales_shape)
        return (*others, -(-columns // 4))

    def view(self, stored: Any, scales_shape: tuple[int, ...]) -> Any:
        if isinstance(stored, np.ndarray):
            return super().view(stored.view(np.int32)[..., 0], scales_shape)
        import torch

        return super().view(stored.view(torch.int32)[..., 0], scales_shape)

    def in_memory(self, array: np.ndarray, scales_shape: tuple[int, ...]) -> np.ndarray:
        as_words = array.itemsize == 4 and array.shape == self.view_shape(scales_shape)
        return super().in_memory(array, scales_shape) if as_words else array

    def describes(self, array: np.ndarray, scales_shape: tuple[int, ...]) -> bool:
        return array.dtype.kind in "iu" and super().describes(array, scales_shape)


LAYOUTS = [ColumnMajor(), TransformerEngine1d(), TmaAligned(), Ue8m0x4()]
