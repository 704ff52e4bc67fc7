"""The same quantized tensor in another storage: packed for a kernel, or in the fnuz sibling of its format."""

from dataclasses import replace

import numpy as np

from fpsim.codec import code_values
from fpsim.records import Packed, Quantized, get_recipe, packed_shapes, packing
from fpsim.records.formats import E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ
from fpsim.records.layouts import ROW_MAJOR, SWIZZLED, ScaleLayout, get_layout

_FNUZ_SIBLINGS = {E4M3FN: E4M3FNUZ, E5M2: E5M2FNUZ}


def pack(q: Quantized, *, swizzle: bool = False, layout: str | ScaleLayout = ROW_MAJOR) -> Packed:
    """The bytes a kernel reads; `Packed.unpack` is the inverse. `swizzle` is short for `layout="swizzled"`."""
    q, layout = q.checked(), SWIZZLED if swizzle else get_layout(layout)
    packed_shapes(q.recipe, q.shape, layout == SWIZZLED)  # refuses to swizzle float32 scales
    if not layout.holds(q.recipe.scheme):
        raise ValueError(f"the scales of {q.recipe.scheme} cannot be stored {layout.words}")
    data = packing.pack_nibbles(q.codes) if q.recipe.scheme.element.bits == 4 else q.codes
    return Packed(data, layout.store(q.scales), q.global_scale, q.recipe, q.shape, other_layout=layout)


def to_fnuz(q: Quantized) -> Quantized:
    """An e4m3fn or e5m2 tensor in the fnuz format, with the same values.

    The bias is one higher, so finite codes keep their bytes and the scales double. Negative zero's byte is NaN there,
    so it becomes zero. NaN stays NaN, and infinity, which fnuz lacks, becomes NaN.
    """
    q = q.checked()
    scheme = q.recipe.scheme
    if scheme.family != "fp8" or scheme.element not in _FNUZ_SIBLINGS:
        raise ValueError(f"only fp8-e4m3fn-* and fp8-e5m2-* tensors convert to fnuz, got {scheme}")
    target = _FNUZ_SIBLINGS[scheme.element]
    if (np.isfinite(q.scales) & (np.abs(q.scales) >= 2.0**127)).any():
        raise ValueError("a scale of 2^127 or more overflows float32 when doubled for fnuz")
    values = code_values(scheme.element)
    recode = np.select([~np.isfinite(values), values == 0], [target.sign_mask, 0], np.arange(256)).astype(np.uint8)
    sibling = get_recipe(scheme.name.replace(scheme.element.name, target.name)).scheme
    dialect = "rocm224" if (target, q.recipe.dialect) == (E4M3FNUZ, "plain") else q.recipe.dialect
    return Quantized(
        recode[q.codes], np.asarray(q.scales * 2), None, replace(q.recipe, scheme=sibling, dialect=dialect)
    )
