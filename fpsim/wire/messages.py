"""Between a tensor's elements and a message's bytes."""

from typing import Any

import numpy as np

from fpsim.codec import decode, encode
from fpsim.layout import pack
from fpsim.quantizer import dequantize, quantize
from fpsim.records import Packed, RecipeLike
from fpsim.records.arguments import as_input, to_numpy, wide_dtype
from fpsim.records.wire import FORWARD, HFP8_EPSILON, Hfp8, WireFormat, wire_format


def wire_encode(x: Any, codec: RecipeLike = FORWARD, *, row_dim: int = 256) -> np.ndarray:
    """The elements of `x` in row-major order, `row_dim` to a row, as flat bytes."""
    layout, values = wire_format(codec, row_dim), as_input(x, cast=False).reshape(-1)
    rows = np.zeros((layout.rows_for(values.size), row_dim), values.dtype)
    rows.reshape(-1)[: values.size] = values
    wire = np.zeros((len(rows), layout.row_bytes), np.uint8)
    if not values.size:
        return wire.reshape(-1)
    if isinstance(layout.codec, Hfp8):
        codes, scales = _hfp8_rows(rows.astype(np.float32), layout.codec)
    else:
        q = pack(quantize(rows[:, None], layout.codec))  # a matrix a row, so that no tile spans two
        codes, scales = q.data[:, 0], q.scales[:, 0]
        if q.global_scale is not None:
            wire[:, layout.global_scale] = _bytes(q.global_scale)
    wire[:, layout.codes], wire[:, layout.scales] = codes, _bytes(scales)
    wire[-1, layout.missing] = _bytes(np.array(rows.size - values.size, np.uint32))
    return wire.reshape(-1)


@np.errstate(all="ignore")
def _hfp8_rows(rows: np.ndarray, hfp8: Hfp8) -> tuple[np.ndarray, np.ndarray]:
    """FBGEMM's arithmetic. As in every recipe, a row with a non-finite element gets zero codes and a NaN scale."""
    a = np.abs(rows).max(axis=1, keepdims=True)
    multiplier = np.where(np.isfinite(a), np.float32(hfp8.top) / (np.float32(HFP8_EPSILON) + a), np.float32("nan"))
    return encode(rows * multiplier, hfp8.element) * np.isfinite(a), multiplier


@np.errstate(all="ignore")
def wire_decode(
    wire: Any, codec: RecipeLike = FORWARD, *, row_dim: int = 256, output_dtype: Any = "float32"
) -> np.ndarray:
    """The elements of one message, or of several end to end: computed in float32, then rounded to `output_dtype`."""
    layout, wire, dtype = wire_format(codec, row_dim), to_numpy(wire), wide_dtype(output_dtype)
    rows = wire.reshape(layout.rows_in(wire), layout.row_bytes)
    if not rows.size:
        return np.empty(0, dtype)
    if isinstance(layout.codec, Hfp8):
        values = decode(rows[:, layout.codes], layout.codec.element) / field(rows, layout.scales)
    else:
        values = dequantize(_packed(rows, layout))[:, 0]
    missing = field(rows, layout.missing, "<u4").astype(np.int64)
    return values.astype(dtype)[np.arange(row_dim) < row_dim - missing * (missing < row_dim)]


def _packed(rows: np.ndarray, layout: WireFormat) -> Packed:
    assert not isinstance(layout.codec, Hfp8)
    scheme = layout.codec.scheme
    scales = field(rows, layout.scales, "u1" if scheme.scale_format else "<f4")
    g = field(rows, layout.global_scale)[:, 0] if scheme.two_level else None
    return Packed(rows[:, None, layout.codes], scales[:, None], g, layout.codec, (len(rows), 1, layout.row_dim))


def field(rows: np.ndarray, where: slice, dtype: str = "<f4") -> np.ndarray:
    return rows[:, where].copy().view(dtype)


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).view(np.uint8)
