"""A bare quantizer: it returns codes, scales and perhaps a global scale, in any order and any common layout."""

from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from fpsim.blocks import block_amax
from fpsim.golden.tensors import block_width, varied
from fpsim.harness.backend.declarations import Declarations
from fpsim.harness.backend.protocol import BackendError
from fpsim.harness.bare.calling import Caller, as_bytes, basis
from fpsim.harness.compare import values_of
from fpsim.harness.fitting import fit
from fpsim.records import Packed, Quantized, get_recipe, packed_shapes, packing
from fpsim.records.arguments import WIDE_DTYPES

_SCALE_NAMES = ("g", "gs", "sf", "alpha")


def swapped_nibbles(data: np.ndarray) -> np.ndarray:
    return data << 4 | data >> 4


def layout_conventions(packed: bool, swizzled: bool, pinned: str | None, nibble_order: str | None) -> list[str]:
    codes = "packed two to a byte" if packed else "one to an element"
    lines = [f"codes are {codes}, and scales {'swizzled 128x4' if swizzled else 'row-major'} ({basis(pinned)})"]
    nibble = "high" if nibble_order == "high-first" else "low"
    return lines + [f"the even element is the {nibble} nibble ({'declared' if nibble_order else 'assumed'})"] * packed


class BareQuantizer:
    def __init__(self, caller: Caller, declared: Declarations, layout: str | None, nibble_order: str | None) -> None:
        self.caller, self.subject, self.pinned = caller, declared.recipes[0], layout
        self.recipe = get_recipe(self.subject)
        self.scheme, self.high_first = self.recipe.scheme, nibble_order == "high-first"
        self.scale_parameter = self._find_scale_parameter() if self.scheme.two_level else None
        self.automatic = not self.scale_parameter or self._is_optional(self.scale_parameter)
        dtype = next((d for name, d in WIDE_DTYPES.items() if name in declared.dtypes), WIDE_DTYPES["float32"])
        aligned, short = (
            fit(
                varied("layout", self.scheme, (rows, max(256, 3 * block_width(self.scheme))), dtype),
                self.scheme,
                declared,
            )
            for rows in (256, 16)
        )
        self._detect(aligned, short)
        self.layout = "swizzled" if self.swizzled else "packed"
        self.conventions = layout_conventions(self.packed, self.swizzled, layout, nibble_order)

    def _is_optional(self, name: str) -> bool:
        parameter = self.caller.parameters[name]
        return parameter.default is not parameter.empty

    def _find_scale_parameter(self) -> str | None:
        others = [name for name in list(self.caller.parameters)[1:] if name != "recipe"]
        numeric = [n for n in others if not isinstance(self.caller.parameters[n].default, bool | str)]
        named = [n for n in numeric if n.lower() in _SCALE_NAMES or "scale" in n.lower() or "global" in n.lower()]
        return next(iter(named + [name for name in others if not self._is_optional(name)]), None)

    def _call(self, x: np.ndarray, given: np.ndarray | None) -> list[np.ndarray]:
        options = self.caller.named(recipe=self.subject)
        if given is None:
            result = self.caller(x, **options)
        elif self.scale_parameter is None:
            raise NotImplementedError("a caller's global scale, which it has no parameter for")
        elif list(self.caller.parameters)[1] == self.scale_parameter:
            result = self.caller(x, given, **options)
        else:
            result = self.caller(x, **options, **{self.scale_parameter: given})
        if isinstance(result, Quantized | Packed):
            result = (
                result.codes if isinstance(result, Quantized) else result.data,
                result.scales,
                result.global_scale,
            )
        if not isinstance(result, tuple | list) or len(
            parts := [np.asarray(p) for p in result if p is not None]
        ) not in (2, 3):
            raise BackendError(
                f"returned {type(result).__name__}, where (codes, scales) or (codes, scales, global_scale) is due"
            )
        return parts

    def _detect(self, aligned: np.ndarray, short: np.ndarray) -> None:
        def trial(x: np.ndarray) -> list[np.ndarray]:
            # Near 1, so that block scales follow their blocks whichever way it is read.
            return self._call(x, None if self.automatic else np.array(0.5, np.float32))

        parts = self.caller.settle(lambda: trial(aligned))
        if self.automatic and self.scheme.two_level and len(parts) == 2:
            if self.scale_parameter is None:
                raise BackendError("neither takes nor returns a global scale; without one the recipe is nvfp4-1level")
            self.automatic = False
            parts = trial(aligned)
        # Largest first: codes, scales, global scale.
        self.order = sorted(range(len(parts)), key=lambda place: -parts[place].size)
        codes, scales = (parts[place] for place in self.order[:2])
        self.packed = self.scheme.element.bits == 4 and (
            self.pinned != "unpacked" if self.pinned else codes.size < aligned.size
        )
        self.swizzled = self.pinned == "swizzled" and self.scheme.scale_format is not None
        if self.pinned or self.scheme.scale_format is None:
            return
        self.swizzled = self._looks_swizzled(aligned, scales)
        # With few rows the swizzle's padding gives it away, even if the scales are in the wrong order.
        with suppress(Exception):
            shape = self.scheme.scales_shape(short.shape)
            self.swizzled |= trial(short)[self.order[1]].size == prod(packing.swizzled_shape(shape)) != prod(shape)

    def _looks_swizzled(self, x: np.ndarray, scales: np.ndarray) -> bool:
        """Whether the scales rise and fall with their blocks once they are unswizzled."""
        a, fmt = block_amax(x, self.scheme), self.scheme.scale_format
        if fmt is None or scales.size != prod(packing.swizzled_shape(a.shape)):
            return False
        s = np.nan_to_num(values_of(packing.unswizzle(as_bytes(scales, fmt, "scales"), a.shape), fmt))
        return scales.size != a.size or bool(s.std() and np.corrcoef(a.ravel(), s.ravel())[0, 1] > 0.5)

    def __call__(self, x: np.ndarray, recipe: str, *, global_scale: np.ndarray | None = None) -> Packed:
        if global_scale is None and not self.automatic:
            raise NotImplementedError("it computes no global scale of its own")
        try:
            return self._read(self._call(x, global_scale), x.shape, global_scale)
        except NotImplementedError:
            raise
        except Exception as error:
            if x.ndim == 2:
                raise
            raise NotImplementedError("tensors that are not matrices, on which it raises") from error

    def _read(self, parts: list[np.ndarray], shape: tuple[int, ...], given: np.ndarray | None) -> Packed:
        places = (
            self.order if len(parts) == len(self.order) else [*np.argsort(np.argsort(self.order[:2])), 2][: len(parts)]
        )
        codes, scales, *returned = (parts[place] for place in places)
        element, scale_format = self.scheme.element, self.scheme.scale_format
        data_shape, scales_shape = packed_shapes(self.recipe, shape, self.swizzled)
        if self.packed and codes.dtype.kind in "iu":
            codes = np.ascontiguousarray(codes).view(np.uint8)
        data = _shaped(as_bytes(codes, element, "codes"), data_shape if self.packed else shape, "codes", shape)
        if element.bits == 4 and not self.packed:
            data = packing.pack_nibbles(data)
        elif self.packed and self.high_first:
            data = swapped_nibbles(data)
        scales = scales.astype(np.float32) if scale_format is None else as_bytes(scales, scale_format, "scales")
        g: Any = (returned[0] if returned else given) if self.scheme.two_level else None
        return Packed(data, _shaped(scales, scales_shape, "scales", shape), g, self.recipe, shape, self.swizzled)


def _shaped(array: np.ndarray, due: tuple[int, ...], what: str, shape: tuple[int, ...]) -> np.ndarray:
    if array.size != prod(due):
        raise BackendError(
            f"returned {what} of the wrong shape: {array.shape} for an input of {shape}, where {due} is due"
        )
    return array.reshape(due)
