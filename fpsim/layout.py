"""The same quantized tensor in another storage: packed for a kernel, with a scale for each row, or in fnuz."""

from dataclasses import replace

import numpy as np

from fpsim.codec import code_values
from fpsim.records import Packed, Quantized, get_recipe, packing
from fpsim.records.formats import E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ
from fpsim.records.layouts import ROW_MAJOR, ScaleLayout
from fpsim.records.tensors import chosen_layout

_FNUZ_SIBLINGS = {E4M3FN: E4M3FNUZ, E5M2: E5M2FNUZ}


def pack(q: Quantized, *, swizzle: bool = False, layout: str | ScaleLayout = ROW_MAJOR) -> Packed:
    """The bytes a kernel reads; `Packed.unpack` is the inverse. `swizzle` is short for `layout="swizzled"`."""
    q, layout = q.checked(), chosen_layout(q.recipe, layout, swizzle)
    data = packing.pack_nibbles(q.codes) if q.recipe.scheme.element.bits == 4 else q.codes
    return Packed(data, layout.write(q.scales), q.global_scale, q.recipe, q.shape, other_layout=layout)


def untiled(q: Quantized) -> Quantized:
    """A tensor in tiles as one in blocks of a single row, with the same values: each scale is repeated for its rows.

    Matmuls that know only such blocks read 128x128, 32x32 and 16x16 tiles this way.
    """
    q = q.checked()
    scheme, (height, width) = q.recipe.scheme, q.recipe.scheme.block
    if not scheme.tiled or height is None:
        raise ValueError(f"{scheme} has no tiles")
    rows = get_recipe("nvfp4" if scheme.two_level else f"{scheme.name.rpartition('-')[0]}-1x{width}").scheme
    scales = q.scales[..., np.arange(q.shape[-2]) // height, :]
    return Quantized(q.codes, scales, q.global_scale, replace(q.recipe, scheme=rows))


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
