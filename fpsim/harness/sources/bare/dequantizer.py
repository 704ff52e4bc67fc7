"""A bare dequantizer: f(codes, scales) or f(codes, scales, global_scale)."""

from dataclasses import replace
from math import prod

import numpy as np

from fpsim.golden.cases.dequantize import handmade
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.bare.calling import Caller, matrices_at_least
from fpsim.harness.sources.declarations import Declarations, Pins
from fpsim.harness.sources.fitting import fit_quantized
from fpsim.harness.sources.storage import Storage, layouts_of, swapped_nibbles
from fpsim.layout import pack
from fpsim.quantizer import dequantize
from fpsim.records import Packed, Quantized, get_recipe
from fpsim.records.layouts import ROW_MAJOR

# Loose enough for bfloat16 arithmetic: this only chooses a layout, and judges nothing.
ROUGHLY = 2.0**-6


class BareDequantizer:
    def __init__(self, caller: Caller, declared: Declarations, pins: Pins) -> None:
        self.caller, self.subject = caller, declared.recipes[0]
        scheme = get_recipe(self.subject).scheme
        q = fit_quantized(handmade("layout", scheme, (256, 256)), declared)
        q = replace(q, global_scale=np.array(1, np.float32)) if scheme.two_level else q
        others = [layout.name for layout in layouts_of(scheme) if layout != ROW_MAJOR]
        names = [pins.layout] if pins.layout else ["packed", "unpacked", *others]
        storages = {name: Storage.pinned(scheme, name, pins.nibble_order) for name in names}
        layout = caller.settle(lambda: self._best(q, storages))
        self.storage = storages[layout]
        self.conventions = self.storage.conventions(pins.layout, pins.nibble_order)
        self.members = {"dequantize": self.dequantize, "LAYOUT": layout}

    def _best(self, q: Quantized, storages: dict[str, Storage]) -> str:
        """Of the layouts on which the function runs, the one that gives the most right values."""
        share_right, errors = {}, []
        for name, storage in storages.items():
            try:
                out = self._call(q if name == "unpacked" else pack(q, layout=storage.layout), storage)
                share_right[name] = np.isclose(values_of(out), dequantize(q), rtol=ROUGHLY, atol=0).mean()
            except Exception as error:
                errors.append(error)
        if not share_right:
            raise errors[0]
        return max(share_right, key=lambda name: share_right[name])

    def _call(self, q: Quantized | Packed, storage: Storage) -> np.ndarray:
        data = q.codes if isinstance(q, Quantized) else q.data
        if storage.packed and storage.high_first:
            data = swapped_nibbles(data)
        scales = (q.scales,) if q.global_scale is None else (q.scales, q.global_scale)
        out = self.caller(data, *scales, **self.caller.named(recipe=self.subject, shape=q.shape))
        if not isinstance(out, np.ndarray) or out.size != prod(q.shape):
            raise BackendError(f"returned the wrong shape: {np.shape(out)}, not {q.shape}")
        return out.reshape(q.shape)

    def dequantize(self, q: Quantized | Packed, dtype: str = "float32") -> np.ndarray:
        if dtype != "float32":
            raise NotImplementedError("a choice of output dtype")
        with matrices_at_least(q.shape):
            out = self._call(q, self.storage)
        return out.astype(np.float32) if out.dtype == np.float64 else out
