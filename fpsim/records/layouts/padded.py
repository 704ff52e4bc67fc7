"""Row-major scales in a larger matrix, as TransformerEngine and DeepGEMM keep them."""

from typing import Any

import numpy as np

from fpsim.records.layouts.permuted import Permuted
from fpsim.records.recipes import Scheme


class Ue8m0x4Rows(Permuted):
    """DeepGEMM's packed scales before they are transposed. It pads the last word with ones, which nothing reads."""

    name, words = "ue8m0x4-rows", "row-major UE8M0, four to an int32"
    multiples, holds_exponents = (1, 4), True

    def holds(self, scheme: Scheme) -> bool:
        return scheme.family != "nvfp4"

    def padding_read(self, scales_shape: tuple[int, ...]) -> np.ndarray:
        return np.zeros(self.shape(scales_shape), bool)

    def view(self, stored: Any, scales_shape: tuple[int, ...]) -> Any:
        if isinstance(stored, np.ndarray):
            return np.ascontiguousarray(stored).view(np.int32)
        import torch

        return stored.view(torch.int32)

    def describes(self, array: np.ndarray, scales_shape: tuple[int, ...]) -> bool:
        return array.dtype.name in ("int32", "uint32") and array.nbytes == np.prod(self.shape(scales_shape))


class TransformerEngine2d(Permuted):
    """For 128x128 tiles."""

    name, words = "te-2d", "row-major and padded to 4 columns"
    multiples = (1, 4)


class Padded128x4(Permuted):
    """For MXFP8 and NVFP4 along rows, before they are swizzled."""

    name, words = "padded-128x4", "row-major and padded to 128x4"
    multiples = (128, 4)

    def holds(self, scheme: Scheme) -> bool:
        return scheme.scale_format is not None


class Padded4x128(Permuted):
    """For MXFP8 down columns."""

    name, words = "padded-4x128", "row-major and padded to 4x128"
    multiples = (4, 128)

    def holds(self, scheme: Scheme) -> bool:
        return scheme.scale_format is not None and scheme.block[1] == 1


LAYOUTS = [Ue8m0x4Rows(), TransformerEngine2d(), Padded128x4(), Padded4x128()]
