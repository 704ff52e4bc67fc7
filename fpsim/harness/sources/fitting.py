"""Fitting inputs to what a backend says it takes."""

from dataclasses import replace
from math import lcm

import numpy as np

from fpsim.blocks import padded, whole_blocks
from fpsim.harness.core.errors import Unsupported
from fpsim.harness.sources.arguments import viewed
from fpsim.harness.sources.declarations import Declarations, scale_layout_of
from fpsim.layout import pack
from fpsim.records import Packed, Quantized, Scheme
from fpsim.records.layouts import ScaleLayout

# Bytes for the padding of scales: the NaN of E4M3, and of E8M0.
POISONS = (0x7F, 0xFF)


def require_dtype(declared: Declarations, dtype: np.dtype) -> None:
    if dtype.name not in declared.dtypes:
        raise Unsupported(f"{dtype.name} input, which the backend does not take")


def _aligned(declared: Declarations, scheme: Scheme, shape: tuple[int, ...], keep_shape: bool) -> tuple[int, ...]:
    rows, columns = (size or 1 for size in scheme.block) if declared.whole_blocks else declared.multiple_of
    if len(shape) != (declared.ndim or len(shape)) or len(shape) < 1 + (rows > 1):
        raise Unsupported("tensors that are not matrices")
    aligned = list(shape)
    for axis, multiple in ((-2, rows), (-1, columns)):
        if multiple > 1 and shape[axis] % multiple:
            if keep_shape:
                raise Unsupported(f"shapes that are not multiples of {rows}x{columns}")
            step = lcm(multiple, scheme.block[axis] or 1)
            aligned[axis] = -(-shape[axis] // step) * step
    return tuple(aligned)


def _repeated(array: np.ndarray, scheme: Scheme, shape: tuple[int, ...]) -> np.ndarray:
    """Whole blocks are repeated, since blocks of zeros would be a test of their own."""
    return padded(padded(array, tuple(map(min, whole_blocks(scheme, array.shape), shape))), shape, "wrap")


def fit(x: np.ndarray, scheme: Scheme, declared: Declarations, *, keep_shape: bool = False) -> np.ndarray:
    """`x`, grown to the backend's alignment. `keep_shape` is for cases that are about their shape."""
    require_dtype(declared, x.dtype)
    return _repeated(x, scheme, _aligned(declared, scheme, x.shape, keep_shape))


def _as_powers_of_two(q: Quantized) -> Quantized:
    if q.recipe.scheme.scale_format:
        return q
    return replace(q, scales=np.where(np.isnan(q.scales), q.scales, np.ldexp(np.float32(0.5), np.frexp(q.scales)[1])))


def fit_quantized(q: Quantized, declared: Declarations, *, keep_shape: bool = False) -> Quantized:
    scheme = q.recipe.scheme
    shape = _aligned(declared, scheme, q.shape, keep_shape)
    if scale_layout_of(declared.layout, scheme).holds_exponents:
        q = _as_powers_of_two(q)
    if shape == q.shape:
        return q
    scales = padded(q.scales, scheme.scales_shape(shape), "wrap")
    global_scale = padded(np.asarray(q.global_scale), shape[:-1], "wrap") if scheme.global_per_row else q.global_scale
    return Quantized(_repeated(q.codes, scheme, shape), scales, global_scale, q.recipe)


def laid_out(
    q: Quantized, layout: str | ScaleLayout, padding: int | None = 0, view: str | None = None
) -> Quantized | Packed:
    """As a backend with this LAYOUT takes it. `padding` fills the places with no scale; None repeats the first.

    0 leaves what the layout puts there.
    """
    if layout == "unpacked":
        return replace(q, codes=viewed(q.codes, view), scales=viewed(q.scales, view))
    order = scale_layout_of(layout, q.recipe.scheme) if isinstance(layout, str) else layout
    if order.holds_exponents and not np.array_equal(_as_powers_of_two(q).scales, q.scales, equal_nan=True):
        raise Unsupported(f"scales that are not powers of two, which {layout} cannot hold")
    packed = pack(q, layout=order)
    scales = packed.scales
    if padding != 0:
        filler = scales.flat[0] if padding is None else scales.dtype.type(padding)
        scales = np.where(packed.layout.padding(q.scales.shape), filler, scales)
    return replace(packed, data=viewed(packed.data, view), scales=viewed(scales, view))


def advice(scheme: Scheme, shape: tuple[int, ...], dtype: np.dtype | None = None) -> str:
    """For an error on an unusual input: how a backend says that it does not take such inputs."""
    if len(shape) != 2:
        return ". If it takes only matrices, say so: --ndim=2, or NDIM = 2"
    if whole_blocks(scheme, shape) != tuple(shape):
        return ". If it takes only whole blocks, say so: --multiple-of=block, or MULTIPLE_OF"
    if dtype is not None and dtype != np.float32:
        return ". If it takes only some dtypes, name each: --dtype=NAME, or DTYPES"
    return ""
