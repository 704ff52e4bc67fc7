"""One-byte scales in tiles other than Blackwell's 128x4."""

from math import prod

import numpy as np

from fpsim.records.layouts.permuted import Permuted
from fpsim.records.recipes import Scheme


class Tiles(Permuted):
    """As in the swizzle, each matrix becomes one flat run."""

    def holds(self, scheme: Scheme) -> bool:
        return scheme.scale_format is not None

    def shape(self, scales_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*scales_shape[:-2], prod(super().shape(scales_shape)[-len(self.order) :]))


class Tiles8x4(Tiles):
    """For TensorRT-LLM's matmuls of up to 32 rows."""

    name, words = "8x4", "tiled 8x4"
    multiples, row_digits, column_digits, order = (8, 4), (8,), (4,), (0, 2, 1, 3)


class Tiles32x4(Tiles):
    """For AMD's gfx1250. aiter pads with the scale 1."""

    name, words = "32x4", "tiled 32x4"
    multiples, row_digits, column_digits, order = (32, 4), (32,), (4,), (0, 2, 1, 3)
    filler = 127


class Cdna4(Tiles):
    """The preshuffle for the MI350's scaled MFMA, padded as aiter pads it."""

    name, words = "cdna4", "preshuffled for CDNA4"
    multiples, row_digits, column_digits, order = (256, 8), (2, 16), (2, 4), (0, 3, 5, 2, 4, 1)

    def padding_read(self, scales_shape: tuple[int, ...]) -> np.ndarray:
        """Only the padding along K reaches a result. aiter leaves the rows below the matrix unwritten."""
        whole_rows = (*scales_shape[:-1], scales_shape[-1] + -scales_shape[-1] % self.multiples[1])
        return self.padding(scales_shape) & ~self.padding(whole_rows)


class Cdna4Triton(Cdna4):
    """The same order, padded only to whole tiles, as triton_kernels takes it."""

    name, words = "cdna4-triton", "preshuffled for CDNA4 and padded to 32x8"
    multiples = (32, 8)


LAYOUTS = [Tiles8x4(), Tiles32x4(), Cdna4(), Cdna4Triton()]
