"""One quantized weight of a checkpoint, read a part at a time."""

from dataclasses import dataclass
from math import prod

import ml_dtypes
import numpy as np

from fpsim.checkpoints.stored import Stored
from fpsim.records import Packed, Recipe, packed_shapes
from fpsim.records.layouts import ROW_MAJOR, SWIZZLED, ScaleLayout

ALL = slice(None)


@dataclass(frozen=True)
class Layer:
    """`shape` is [out, in], or [experts, out, in]. A weight that is not stacked counts as one expert."""

    name: str
    recipe: Recipe
    shape: tuple[int, ...]
    codes: Stored
    scales: Stored
    global_scale: Stored | None = None
    input_scale: Stored | None = None
    layout: ScaleLayout = ROW_MAJOR

    @property
    def experts(self) -> int:
        return prod(self.shape[:-2])

    @property
    def stacked(self) -> bool:
        return len(self.shape) > 2

    @property
    def tensors(self) -> set[Stored]:
        return {part for part in (self.codes, self.scales, self.global_scale, self.input_scale) if part is not None}

    def packed(self) -> Packed:
        """The whole weight, in arrays of its own."""
        data_shape, scales_shape = packed_shapes(self.recipe, self.shape, self.layout == SWIZZLED)
        data = np.stack([self.read_codes(expert) for expert in range(self.experts)]).reshape(data_shape)
        scales = np.stack([self.stored_scales(expert) for expert in range(self.experts)]).reshape(scales_shape)
        return Packed(data, scales, self.read_global(), self.recipe, self.shape, other_layout=self.layout)

    def matrix(self, expert: int) -> Packed:
        """One expert's weight with row-major scales, as views of the file where it can be."""
        return self.band(expert, ALL, self.read_scales(expert))

    def band(self, expert: int, rows: slice, scales: np.ndarray) -> Packed:
        """Rows that start at a block's edge. `scales` are the whole matrix's, as `read_scales` gives them."""
        start, stop, _ = rows.indices(self.shape[-2])
        if height := self.recipe.scheme.block[0]:
            scales = scales[start // height : -(-stop // height)]
        if (global_scale := self.read_global()) is not None and global_scale.ndim:
            global_scale = np.asarray(global_scale[expert])
        return Packed(self.read_codes(expert, rows), scales, global_scale, self.recipe, (stop - start, self.shape[-1]))

    def read_codes(self, expert: int, rows: slice = ALL) -> np.ndarray:
        return self.codes.read().reshape(self.experts, self.shape[-2], -1)[expert, rows].view(np.uint8)

    def stored_scales(self, expert: int) -> np.ndarray:
        """In the file's order: bytes, or float32 for a scheme that has no scale format."""
        scales = self.scales.read().reshape(self.experts, -1)[expert]
        if self.recipe.scheme.scale_format is not None:
            return scales
        return (scales if self.scales.is_float else scales.view(ml_dtypes.float8_e8m0fnu)).astype(np.float32)

    def read_scales(self, expert: int) -> np.ndarray:
        shape = self.recipe.scheme.scales_shape(self.shape[-2:])
        return self.layout.load(self.stored_scales(expert).reshape(self.layout.shape(shape)), shape)

    def read_global(self) -> np.ndarray | None:
        """A float32, or one for each expert."""
        if self.global_scale is None:
            return None
        values = self.global_scale.read().astype(np.float32)
        return values.reshape(-1 if self.stacked and values.size == self.experts else ())
