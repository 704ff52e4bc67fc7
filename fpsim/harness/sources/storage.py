"""Codes and scales as a kernel returns them or a job saves them: in any dtype, packing and layout."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from fpsim.blocks import block_amax
from fpsim.codec import code_values
from fpsim.golden.tensors import varied
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.errors import BackendError, WrongValues
from fpsim.harness.sources.declarations import basis, scale_layout_of
from fpsim.records import Format, Packed, Recipe, Scheme, packed_shapes, packing
from fpsim.records.arguments import CAST_DTYPES
from fpsim.records.formats import E8M0
from fpsim.records.layouts import ROW_MAJOR, SWIZZLED, ScaleLayout, scale_layouts
from fpsim.records.layouts.column_major import ColumnMajor, Ue8m0x4

# Scales in their true order correlate with their blocks' maxima at 0.7 or more, and in any other near 0.
FOLLOWS_ITS_BLOCKS = 0.5

Sample = tuple[np.ndarray, np.ndarray]  # an input, and the scales that it got


def awkward_input(scheme: Scheme, dtype: np.dtype) -> np.ndarray:
    """Whole blocks, in numbers that no layout's tiles divide."""
    down = 3 if scheme.tiled else 18
    across = 1 if scheme.per_tensor else 130 if scheme.block[1] == 1 else 5
    return varied("padding", scheme, (down * (scheme.block[0] or 1), across * (scheme.block[1] or 128)), dtype)


def swapped_nibbles(data: np.ndarray) -> np.ndarray:
    return data << 4 | data >> 4


def as_bytes(array: np.ndarray, fmt: Format, what: str) -> np.ndarray:
    """Codes or packed bytes, from any one-byte dtype, from wider integers, or from floats that the format holds."""
    if array.itemsize == 1:
        return array.view(np.uint8)
    if array.dtype.kind in "iu":
        if array.size and not 0 <= array.min() <= array.max() <= 255:
            raise WrongValues(f"gave {what} as {array.dtype}, with values that are not bytes; view them as uint8")
        return array.astype(np.uint8)
    table, values = code_values(fmt), array.astype(np.float32)
    order = np.argsort(table.view(np.uint32))
    codes = order[np.searchsorted(table.view(np.uint32)[order], values.view(np.uint32)).clip(0, table.size - 1)]
    codes = np.where(values == 0, np.signbit(values) * fmt.sign_mask * (fmt.specials != "fnuz"), codes)
    codes = np.where(np.isnan(values), fmt.max_code if fmt.nan_code is None else fmt.nan_code, codes)
    if (stray := (table[codes] != values) & ~np.isnan(values)).any():
        raise WrongValues(f"gave {what} as floats, and {values[stray][0]} is not a value of {fmt}")
    return codes.astype(np.uint8)


@dataclass(frozen=True)
class Storage:
    """`packed` is two FP4 codes to a byte, and `high_first` puts the even one in the high nibble.

    The scale of a tile is `repeated` if each of its rows has a copy. `samples` are what detection has seen.
    """

    packed: bool
    layout: ScaleLayout
    high_first: bool = False
    repeated: bool = False
    samples: tuple[Sample, ...] = field(default=(), repr=False, compare=False)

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
        return cls(packed, ROW_MAJOR, nibble_order == "high-first").refined(scheme, x, scales)

    def refined(self, scheme: Scheme, x: np.ndarray, scales: np.ndarray) -> "Storage":
        """By one more answer. Many layouts differ only in their padding, which `awkward_input` brings out."""
        samples = (*self.samples, (x, scales))
        forms = [
            replace(self, layout=layout, repeated=repeated, samples=samples)
            for repeated in _repetitions(scheme)
            for layout in layouts_of(scheme)
            if all(
                layout.describes(array, _stored_scheme(scheme, repeated).scales_shape(x.shape)) for x, array in samples
            )
        ]
        forms = [form for form in forms if form._is_shipped(scheme)]
        # One column of packed words may be in either order, and only one of the two has padding that is read.
        forms.sort(key=lambda form: (not form.shows_in_strides(scheme), isinstance(form.layout, Ue8m0x4)))
        agreement = [min(form._agreement(scheme, *sample) for sample in samples) for form in forms]
        if max(agreement, default=0) > FOLLOWS_ITS_BLOCKS:
            return forms[int(np.argmax(agreement))]
        return next((form for form in forms if form._is_evident(scheme)), self)

    def _is_evident(self, scheme: Scheme) -> bool:
        """Wrong scales follow no order, and some layout has almost any size. So a rare one must show in their shape."""
        x, scales = self.samples[0]
        stored_shape = self.layout.shape(_stored_scheme(scheme, self.repeated).scales_shape(x.shape))
        return self.layout in (ROW_MAJOR, SWIZZLED) or scales.shape == stored_shape or self.shows_in_strides(scheme)

    def _is_shipped(self, scheme: Scheme) -> bool:
        """No matmul reads a transposed array of one-byte scales for blocks along rows, so it must be pinned."""
        transposed = self.layout.name == "column-major" and not self.shows_in_strides(scheme)
        return not (transposed and scheme.scale_format and scheme.block[1] != 1)

    def shows_in_strides(self, scheme: Scheme) -> bool:
        """In any sample, since a single row or column of scales has no order."""
        layout, stored = self.layout, _stored_scheme(scheme, self.repeated)
        return isinstance(layout, ColumnMajor) and any(
            layout.is_view(scales, stored.scales_shape(x.shape)) and min(scales.shape[-2:]) > 1
            for x, scales in self.samples
        )

    @np.errstate(all="ignore")
    def _agreement(self, scheme: Scheme, x: np.ndarray, scales: np.ndarray) -> float:
        """How well the scales, read this way, rise and fall with their blocks."""
        try:
            stored = self._stored_scales(scheme, x.shape, scales)
        except BackendError:
            return 0
        maxima = values_of(block_amax(x, scheme))
        loaded = values_of(self.layout.read(stored, scheme, x.shape), scheme.scale_format)
        known = np.isfinite(np.log2(loaded) + np.log2(maxima))
        if known.sum() < max(2, np.isfinite(np.log2(maxima)).sum() / 2):  # most came from the padding
            return 0
        # Scales that are nearly all equal correlate poorly even in their true order.
        ascending = loaded[known][np.argsort(maxima[known])]
        if (np.diff(ascending) >= 0).all():
            return 1
        return float(np.nan_to_num(np.corrcoef(np.log2(maxima[known]), np.log2(loaded[known]))[0, 1]))

    @property
    def declaration(self) -> str:
        """The LAYOUT of a backend that returns what `read` gives."""
        return "packed" if self.layout == ROW_MAJOR else self.layout.name

    def conventions(self, pinned_layout: str | None, pinned_nibbles: str | None) -> list[str]:
        codes = "packed two to a byte" if self.packed else "one to an element"
        lines = [f"codes are {codes}, and scales {self.layout.words} ({basis(pinned_layout)})"]
        if self.repeated:
            lines.append("each row of a tile has a copy of its scale (detected)")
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
        data = as_bytes(_reshaped(codes, data_shape, "codes", shape), scheme.element, "codes")
        if not self.packed and (largest := data.max(initial=0)) >> scheme.element.bits:
            raise WrongValues(f"gave the code 0x{largest:02x}, which does not fit the bits of {scheme.element}")
        if scheme.element.bits == 4 and not self.packed:
            data = packing.pack_nibbles(data)
        elif self.packed and self.high_first:
            data = swapped_nibbles(data)
        stored = self._stored_scales(scheme, shape, scales)
        packed = Packed(data, stored, global_scale, recipe, shape, other_layout=self.layout)
        return (packed, nans.reshape(shape)) if nans.any() else packed

    def _stored_scales(self, scheme: Scheme, shape: tuple[int, ...], scales: np.ndarray) -> np.ndarray:
        """As a `Packed` holds them. A kernel may take a stack of matrices for one, and repeat the scales of tiles."""
        layout, needed = self.layout, scheme.scales_shape(shape)
        repeated = self.repeated or (True in _repetitions(scheme) and not layout.describes(scales, needed))
        rows = _stored_scheme(scheme, repeated)
        if repeated and layout.describes(scales, rows.scales_shape(shape)):
            copies = layout.read(_in_layout(layout, rows, shape, scales), rows, shape)
            return layout.write(_one_of_each_tile(copies, scheme.block[0] or 1))
        if len(shape) > 2 and layout != ROW_MAJOR and not scheme.tiled and scales.shape[:-1][:1] != shape[:1]:
            matrix = (prod(shape[:-1]), shape[-1])
            if layout.describes(scales, scheme.scales_shape(matrix)):
                return layout.write(
                    layout.read(_in_layout(layout, scheme, matrix, scales), scheme, matrix).reshape(needed)
                )
        return _in_layout(layout, scheme, shape, scales)


def layouts_of(scheme: Scheme) -> list[ScaleLayout]:
    return [ROW_MAJOR] if scheme.per_tensor else [layout for layout in scale_layouts().values() if layout.holds(scheme)]


def could_be_scales(scheme: Scheme, shape: tuple[int, ...], array: np.ndarray) -> bool:
    shapes = [_stored_scheme(scheme, repeated).scales_shape(shape) for repeated in _repetitions(scheme)]
    return any(layout.describes(array, scales_shape) for layout in layouts_of(scheme) for scales_shape in shapes)


def _repetitions(scheme: Scheme) -> tuple[bool, ...]:
    return (False, True) if min(side or 1 for side in scheme.block) > 1 else (False,)


def _stored_scheme(scheme: Scheme, repeated: bool) -> Scheme:
    return replace(scheme, block=(1, scheme.block[1])) if repeated else scheme


def _one_of_each_tile(copies: np.ndarray, height: int) -> np.ndarray:
    first = copies[..., ::height, :]
    if not np.array_equal(first[..., np.arange(copies.shape[-2]) // height, :], copies, equal_nan=True):
        raise WrongValues(f"gave a scale for each row, and they differ within a tile of {height} rows")
    return first


def _in_layout(layout: ScaleLayout, scheme: Scheme, shape: tuple[int, ...], scales: np.ndarray) -> np.ndarray:
    scales_shape = scheme.scales_shape(shape)
    needed, stored = layout.shape(scales_shape), layout.in_memory(scales, scales_shape)
    if stored.dtype.kind in "iu" and stored.nbytes == prod(needed):  # bytes may come four to an int32
        stored = np.ascontiguousarray(stored).reshape(-1).view(np.uint8)
    stored = _reshaped(stored, needed, "scales", shape)
    if fmt := scheme.scale_format or (E8M0 if layout.holds_exponents else None):
        return as_bytes(stored, fmt, "scales")
    if stored.dtype == np.uint8:  # UE8M0, which kernels widen by a shift
        return np.asarray(stored.astype(np.uint32) << 23).view(np.float32)
    return stored.astype(np.float32)


def _reshaped(array: np.ndarray, needed: tuple[int, ...], what: str, shape: tuple[int, ...]) -> np.ndarray:
    if array.size != prod(needed):
        raise BackendError(f"gave {what} of the wrong shape: {array.shape} for an input of {shape}, not {needed}")
    return array.reshape(needed)
