"""Codes and scales as a kernel returns them or a job saves them: in any dtype, packing and layout."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from fpsim.blocks import block_amax
from fpsim.codec import code_values
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.declarations import basis, scale_layout_of
from fpsim.records import Format, Packed, Recipe, Scheme, packed_shapes, packing
from fpsim.records.arguments import CAST_DTYPES
from fpsim.records.layouts import ROW_MAJOR, ScaleLayout, scale_layouts

# Scales in their true order correlate with their blocks' maxima at 0.7 or more, and in any other near 0.
FOLLOWS_ITS_BLOCKS = 0.5


def swapped_nibbles(data: np.ndarray) -> np.ndarray:
    return data << 4 | data >> 4


def as_bytes(array: np.ndarray, fmt: Format, what: str) -> np.ndarray:
    """Codes or packed bytes, from any one-byte dtype, from wider integers, or from floats that the format holds."""
    if array.itemsize == 1:
        return array.view(np.uint8)
    if array.dtype.kind in "iu":
        if array.size and not 0 <= array.min() <= array.max() <= 255:
            raise BackendError(f"gave {what} as {array.dtype}, with values that are not bytes; view them as uint8")
        return array.astype(np.uint8)
    table, values = code_values(fmt), array.astype(np.float32)
    order = np.argsort(table.view(np.uint32))
    codes = order[np.searchsorted(table.view(np.uint32)[order], values.view(np.uint32)).clip(0, table.size - 1)]
    codes = np.where(values == 0, np.signbit(values) * fmt.sign_mask * (fmt.specials != "fnuz"), codes)
    codes = np.where(np.isnan(values), fmt.max_code if fmt.nan_code is None else fmt.nan_code, codes)
    if (stray := (table[codes] != values) & ~np.isnan(values)).any():
        raise BackendError(f"gave {what} as floats, and {values[stray][0]} is not a value of {fmt}")
    return codes.astype(np.uint8)


@dataclass(frozen=True)
class Storage:
    """`packed` is two FP4 codes to a byte, and `high_first` puts the even one in the high nibble."""

    packed: bool
    layout: ScaleLayout
    high_first: bool = False

    @classmethod
    def pinned(cls, scheme: Scheme, layout: str, nibble_order: str | None) -> "Storage":
        """From the values of `--layout` and `--nibble-order`."""
        packed = scheme.element.bits == 4 and layout != "unpacked"
        return cls(packed, scale_layout_of(layout, scheme), nibble_order == "high-first")

    @classmethod
    def detected(
        cls, scheme: Scheme, x: np.ndarray, codes: np.ndarray, scales: np.ndarray, nibble_order: str | None
    ) -> "Storage":
        packed = scheme.element.bits == 4 and codes.size < x.size
        layout = layout_by_size(scheme, x.shape, scales) or _layout_by_order(scheme, x, scales)
        return cls(packed, layout, nibble_order == "high-first")

    @property
    def declaration(self) -> str:
        """The LAYOUT of a backend that returns what `read` gives."""
        return "packed" if self.layout == ROW_MAJOR else self.layout.name

    def conventions(self, pinned_layout: str | None, pinned_nibbles: str | None) -> list[str]:
        codes = "packed two to a byte" if self.packed else "one to an element"
        lines = [f"codes are {codes}, and scales {self.layout.words} ({basis(pinned_layout)})"]
        if self.packed:
            nibble = "high" if self.high_first else "low"
            lines.append(f"the even element is the {nibble} nibble ({'declared' if pinned_nibbles else 'assumed'})")
        return lines

    def read(
        self, recipe: Recipe, shape: tuple[int, ...], codes: np.ndarray, scales: np.ndarray, global_scale: Any
    ) -> Packed | tuple[Packed, np.ndarray]:
        """With a mask of the codes that are NaN floats, if there are any and the format cannot hold them."""
        scheme = recipe.scheme
        nans = np.isnan(codes) if codes.dtype.name in CAST_DTYPES and scheme.element.nan_code is None else np.zeros(0)
        data_shape = packed_shapes(recipe, shape, swizzled=False)[0] if self.packed else shape
        if codes.dtype.kind in "iu" and codes.nbytes == prod(data_shape):  # bytes may come four to an int32
            codes = np.ascontiguousarray(codes).view(np.uint8)
        data = _reshaped(as_bytes(codes, scheme.element, "codes"), data_shape, "codes", shape)
        if not self.packed and (largest := data.max(initial=0)) >> scheme.element.bits:
            raise BackendError(f"gave the code 0x{largest:02x}, which does not fit the bits of {scheme.element}")
        if scheme.element.bits == 4 and not self.packed:
            data = packing.pack_nibbles(data)
        elif self.packed and self.high_first:
            data = swapped_nibbles(data)
        stored = _reshaped(_scales(scheme, scales), self.layout.shape(scheme.scales_shape(shape)), "scales", shape)
        packed = Packed(data, stored, global_scale, recipe, shape, other_layout=self.layout)
        return (packed, nans.reshape(shape)) if nans.any() else packed


def layouts_of(scheme: Scheme) -> list[ScaleLayout]:
    return [ROW_MAJOR] if scheme.per_tensor else [layout for layout in scale_layouts().values() if layout.holds(scheme)]


def layouts_of_size(scheme: Scheme, shape: tuple[int, ...], size: int) -> list[ScaleLayout]:
    return [layout for layout in layouts_of(scheme) if prod(layout.shape(scheme.scales_shape(shape))) == size]


def layout_by_size(scheme: Scheme, shape: tuple[int, ...], scales: np.ndarray) -> ScaleLayout | None:
    """The layout whose padding alone gives it away, even if the scales are in the wrong order."""
    fitting = layouts_of_size(scheme, shape, scales.size)
    return fitting[0] if len(fitting) == 1 and fitting[0] != ROW_MAJOR else None


@np.errstate(all="ignore")
def _layout_by_order(scheme: Scheme, x: np.ndarray, scales: np.ndarray) -> ScaleLayout:
    """The layout in which the scales best rise and fall with their blocks."""
    fitting = layouts_of_size(scheme, x.shape, scales.size) or [ROW_MAJOR]
    if len(fitting) == 1:
        return fitting[0]
    maxima, stored = values_of(block_amax(x, scheme)), _scales(scheme, scales)

    def correlation(layout: ScaleLayout) -> float:
        loaded = values_of(layout.load(stored.reshape(layout.shape(maxima.shape)), maxima.shape), scheme.scale_format)
        known = np.isfinite(np.log2(loaded) + np.log2(maxima))
        if known.sum() < 2:
            return 0
        # Scales that are nearly all equal correlate poorly even in their true order.
        ascending = loaded[known][np.argsort(maxima[known])]
        if (np.diff(ascending) >= 0).all():
            return 1
        return float(np.nan_to_num(np.corrcoef(np.log2(maxima[known]), np.log2(loaded[known]))[0, 1]))

    best = max(fitting, key=correlation)
    return best if correlation(best) > FOLLOWS_ITS_BLOCKS else fitting[0]


def _scales(scheme: Scheme, scales: np.ndarray) -> np.ndarray:
    if scheme.scale_format is None:
        return scales.astype(np.float32)
    return as_bytes(scales, scheme.scale_format, "scales")


def _reshaped(array: np.ndarray, needed: tuple[int, ...], what: str, shape: tuple[int, ...]) -> np.ndarray:
    if array.size != prod(needed):
        raise BackendError(f"gave {what} of the wrong shape: {array.shape} for an input of {shape}, not {needed}")
    return array.reshape(needed)
