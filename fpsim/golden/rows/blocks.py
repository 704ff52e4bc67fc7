"""Between tensors and rows that each hold one block."""

from dataclasses import dataclass
from math import prod

import numpy as np

from fpsim.records import Scheme


@dataclass(frozen=True)
class Blocks:
    """The blocks of a tensor of `shape`, in the order of its scales. Short ones are filled out with zeros."""

    scheme: Scheme
    shape: tuple[int, ...]

    @property
    def _matrices(self) -> tuple[int, int, int]:
        if self.scheme.per_tensor:
            return 1, 1, prod(self.shape)
        height = self.shape[-2] if self.scheme.tiled else 1
        return prod(self.shape[: -1 - self.scheme.tiled]), height, self.shape[-1]

    @property
    def _grid(self) -> tuple[int, int, int, int, int]:
        """Matrices, blocks down, rows in a block, blocks across, columns in a block."""
        count, height, width = self._matrices
        rows, columns = max(min(self.scheme.block[0] or height, height), 1), self.scheme.block[1] or max(width, 1)
        return count, -(-height // rows), rows, -(-width // columns), columns

    @property
    def size(self) -> int:
        return self._grid[2] * self._grid[4]

    def rows(self, tensor: np.ndarray) -> np.ndarray:
        count, down, rows, across, columns = grid = self._grid
        _, height, width = self._matrices
        whole = np.zeros((count, down * rows, across * columns), tensor.dtype)
        whole[:, :height, :width] = tensor.reshape(self._matrices)
        return whole.reshape(grid).swapaxes(2, 3).reshape(-1, self.size)

    def tensor(self, blocks: np.ndarray) -> np.ndarray:
        count, down, rows, across, columns = self._grid
        _, height, width = self._matrices
        whole = blocks[:, : self.size].reshape(count, down, across, rows, columns).swapaxes(2, 3)
        return whole.reshape(count, down * rows, across * columns)[:, :height, :width].reshape(self.shape)

    def per_row(self, global_scale: np.ndarray) -> np.ndarray:
        """A column of the tensor's global scale, or of each expert's."""
        count, down, _, across, _ = self._grid
        g = np.asarray(global_scale, np.float32).ravel()
        return np.repeat(g, count * down * across // g.size)[:, None]
