"""Row-major scales in a larger matrix, as TransformerEngine keeps them."""

from fpsim.records.layouts.permuted import Permuted
from fpsim.records.recipes import Scheme


class TransformerEngine2d(Permuted):
    """For 128x128 tiles. It is also the row-major form of UE8M0 scales that are packed four to an int32."""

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


LAYOUTS = [TransformerEngine2d(), Padded128x4(), Padded4x128()]
