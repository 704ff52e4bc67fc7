"""A bare dequantizer: f(codes, scales) or f(codes, scales, global_scale)."""

from dataclasses import replace
from math import prod

import numpy as np

from fpsim.golden.cases.dequantize import handmade
from fpsim.harness.backend.declarations import Declarations
from fpsim.harness.backend.protocol import BackendError
from fpsim.harness.bare.calling import Caller
from fpsim.harness.bare.quantizer import layout_conventions, swapped_nibbles
from fpsim.harness.compare import values_of
from fpsim.harness.fitting import fit_quantized
from fpsim.layout import pack
from fpsim.quantizer import dequantize
from fpsim.records import Packed, Quantized, get_recipe


class BareDequantizer:
    def __init__(self, caller: Caller, declared: Declarations, layout: str | None, nibble_order: str | None) -> None:
        self.caller, self.subject, self.high_first = caller, declared.recipes[0], nibble_order == "high-first"
        scheme = get_recipe(self.subject).scheme
        self.fp4 = scheme.element.bits == 4
        q = fit_quantized(handmade("layout", scheme, (256, 256)), declared)
        q = replace(q, global_scale=np.array(1, np.float32)) if scheme.two_level else q
        layouts = [layout] if layout else ["packed", "unpacked", "swizzled"][: 2 + (scheme.scale_format is not None)]
        self.layout = caller.settle(lambda: self._best(q, layouts))
        packed = self.fp4 and self.layout != "unpacked"
        self.conventions = layout_conventions(packed, self.layout == "swizzled", layout, nibble_order)

    def _best(self, q: Quantized, layouts: list[str]) -> str:
        """Of the layouts on which the function runs, the one that gives the most right values."""
        right, errors = {}, []
        for layout in layouts:
            try:
                out = self._call(q if layout == "unpacked" else pack(q, swizzle=layout == "swizzled"))
                right[layout] = np.isclose(values_of(out), dequantize(q), rtol=2.0**-6, atol=0).mean()
            except Exception as error:
                errors.append(error)
        if not right:
            raise errors[0]
        return max(right, key=lambda layout: right[layout])

    def _call(self, q: Quantized | Packed) -> np.ndarray:
        data = (
            q.codes if isinstance(q, Quantized) else swapped_nibbles(q.data) if self.fp4 and self.high_first else q.data
        )
        scales = (q.scales,) if q.global_scale is None else (q.scales, q.global_scale)
        out = self.caller(data, *scales, **self.caller.named(recipe=self.subject, shape=q.shape))
        if not isinstance(out, np.ndarray) or out.size != prod(q.shape):
            raise BackendError(f"returned the wrong shape: {np.shape(out)}, where {q.shape} is due")
        return out.reshape(q.shape)

    def __call__(self, q: Quantized | Packed, dtype: str = "float32") -> np.ndarray:
        if dtype != "float32":
            raise NotImplementedError("a choice of output dtype")
        try:
            out = self._call(q)
        except Exception as error:
            if len(q.shape) == 2:
                raise
            raise NotImplementedError("tensors that are not matrices, on which it raises") from error
        return out.astype(np.float32) if out.dtype == np.float64 else out
