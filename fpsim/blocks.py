"""Cutting a tensor of any shape into blocks, a cache-sized window at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np

from fpsim.records import Scheme

WINDOW = 1 << 16


@dataclass(frozen=True)
class Window:
    """Whole blocks of a tensor seen as [matrices, rows, columns], or a part of one block that is too large."""

    elements: tuple[slice, slice, slice]
    blocks: tuple[slice, slice, slice]
    block: tuple[int, int]

    def cut(self, tensor: np.ndarray) -> np.ndarray:
        """[matrices, blocks down, block rows, blocks across, block columns]; short blocks are filled with zeros."""
        part = tensor[self.elements]
        (count, rows, columns), (height, width) = part.shape, self.block
        height, width = min(height, rows), min(width, columns)
        down, across = -(-rows // height), -(-columns // width)
        if rows % height or columns % width:
            part, short = np.zeros((count, down * height, across * width), part.dtype), part
            part[:, :rows, :columns] = short
        return part.reshape(count, down, height, across, width)

    def paste(self, cut: np.ndarray, tensor: np.ndarray) -> None:
        """The inverse of `cut`."""
        part = tensor[self.elements]
        count, down, height, across, width = cut.shape
        part[...] = cut.reshape(count, down * height, across * width)[:, : part.shape[1], : part.shape[2]]

    def per_block(self, values: np.ndarray) -> np.ndarray:
        """A view of one value a block that broadcasts against `cut`."""
        return values[self.blocks][:, :, None, :, None]


class Grid:
    """How a scheme's blocks lie on a tensor of one shape."""

    def __init__(self, scheme: Scheme, shape: tuple[int, ...]) -> None:
        self.scales_shape = scheme.scales_shape(shape)
        *leading, rows, columns = (1, 1, *shape)
        if scheme.per_tensor:
            leading, rows = [], prod(leading) * rows
        elif scheme.global_per_row:
            leading, rows = [*leading, rows], 1  # a global scale belongs to a matrix
        self.stacked = (prod(leading), rows, columns)
        height, width = scheme.block
        self.block = (height or max(self.stacked[1], 1), width or max(columns, 1))
        self.stacked_scales = (
            self.stacked[0],
            -(-rows // height) if height else 1,
            -(-columns // width) if width else 1,
        )
        self._least = (height or 1, width or 1)  # only a block that spans a whole axis is split among windows

    def windows(self) -> Iterator[Window]:
        count, rows, columns = self.stacked
        if not count * rows * columns:
            return
        height, width = self.block
        least_rows, least_columns = self._least
        across = min(columns, max(WINDOW // least_rows // least_columns, 1) * least_columns)
        down = min(rows, max(WINDOW // across // least_rows, 1) * least_rows)
        deep = max(WINDOW // (across * down), 1)
        for m, r, c in product(range(0, count, deep), range(0, rows, down), range(0, columns, across)):
            matrices, bottom, right = slice(m, m + deep), min(r + down, rows), min(c + across, columns)
            blocks = (matrices, slice(r // height, -(-bottom // height)), slice(c // width, -(-right // width)))
            yield Window((matrices, slice(r, bottom), slice(c, right)), blocks, self.block)


def block_amax(x: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Each block's largest magnitude in float32, shaped as the scales; not finite if any of its elements is not."""
    grid = Grid(scheme, x.shape)
    x = x.reshape(grid.stacked)
    # Magnitudes order as their bit patterns do, with NaN on top.
    largest = np.zeros(grid.stacked_scales, np.int32)
    for window in grid.windows():
        bits = window.cut(x).astype(np.float32, copy=False).view(np.int32) & 0x7FFFFFFF
        *outer, width = bits.shape
        bits = bits.reshape(-1)
        while width % 2 == 0 and width <= 32:  # NumPy reduces a short axis slowly
            bits, width = np.maximum(bits[0::2], bits[1::2]), width // 2
        so_far = largest[window.blocks]
        np.maximum(so_far, bits.reshape(*outer, width).max(axis=(2, 4)), out=so_far)
    return largest.view(np.float32).reshape(grid.scales_shape)


def spread(per_block: np.ndarray, scheme: Scheme, shape: tuple[int, ...]) -> np.ndarray:
    """One value a block, repeated over the block's elements."""
    height, width = scheme.block
    if height is None or width is None:
        return np.broadcast_to(per_block, shape)
    values = per_block.repeat(min(width, shape[-1]), axis=-1)[..., : shape[-1]]
    return values.repeat(min(height, shape[-2]), axis=-2)[..., : shape[-2], :] if scheme.tiled else values


def whole_blocks(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape with its short blocks filled out."""
    sizes = [1] * len(shape) + [size or 1 for size in scheme.block]
    return tuple(-(-n // size) * size for n, size in zip(shape, sizes[len(sizes) - len(shape) :], strict=True))


def padded(array: np.ndarray, shape: tuple[int, ...], mode: str = "constant") -> np.ndarray:
    if array.shape == shape:
        return array
    return np.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)], mode)  # type: ignore[call-overload]
