"""Extra input rows, fixed by a label. Every one lies in the core domain."""

import ml_dtypes
import numpy as np

from fpsim.golden.cases.dequantize import handmade
from fpsim.golden.cases.quantize import in_convention
from fpsim.golden.rows.directed import refitted
from fpsim.golden.rows.layout import Table
from fpsim.golden.rows.ops import F32, Decode, Dequantize, Encode, Quantize
from fpsim.golden.tensors import filled, tie_blocks
from fpsim.golden.values import random_words, uniform


def encode_rows(op: Encode, label: str, count: int) -> Table:
    """Most lie in the format's range, a quarter at or beside a boundary, and one in sixteen anywhere finite."""
    fmt, info, word = op.format, ml_dtypes.finfo(op.dtype), np.dtype(f"u{op.dtype.itemsize}")
    bits, choice = random_words(label, (count,), word.name), random_words(label + "/exponent", (count,), "uint16")
    bias, top = info.maxexp - 1, 2 * info.maxexp - 2
    low, high = max(bias + fmt.min_exponent - fmt.mantissa_bits - 2, 0), min(bias + fmt.max_exponent + 1, top)
    field = low + choice % (high - low + 1)
    field[::16] = choice[::16] % (top + 1)
    magnitude = field.astype(word) << info.nmant | bits & ((1 << info.nmant) - 1)
    dropped = info.nmant - fmt.mantissa_bits - 1
    near = magnitude[1::4] >> dropped << dropped
    magnitude[1::4] = np.maximum(near, 1) + (bits[1::4] % 3).astype(word) - 1
    sign = bits & (1 << (info.bits - 1))
    x = (magnitude | sign if fmt.signed else np.maximum(magnitude, 1)).view(op.dtype)[:, None]
    if not op.random_bits:
        return {"x": x}
    return {"x": x, "random_bits": random_words(label + "/noise", x.shape, f"uint{op.random_bits}")}


def decode_rows(op: Decode, label: str, count: int) -> Table:
    return {"code": random_words(label, (count, 1), "uint8") >> (8 - op.format.bits)}


def quantize_rows(op: Quantize, label: str, count: int) -> Table:
    """One tensor: dense blocks of unequal size, alternating with blocks of elements beside midpoints."""
    scheme, half = op.scheme, op.dtype == np.float16
    reach = 0 if half or scheme.name == "nvfp4-1level" else 4
    size = np.ldexp(1 + uniform(label + "/size", ()), 8 + reach * (int(random_words(label + "/size", ())) % 4 - 2))
    maxima = np.ldexp(size * (1 + uniform(label + "/gain", (count,))), -(np.arange(count) // 2 % (2 if half else 7)))
    x = filled(label, maxima, op.lanes).astype(op.dtype)
    g = maxima.max() / 2688 if scheme.two_level else 1.0
    units = maxima[1::2] / scheme.element.max
    if scheme.scale_format is not None:
        fraction, exponent = np.frexp(units / g)
        steps = 2 << scheme.scale_format.mantissa_bits
        units = np.ldexp(np.floor(fraction * steps) / steps, exponent) * g
    x[1::2] = refitted(tie_blocks(label, scheme, units, op.dtype, 2 if op.dtype == F32 else 0), op.lanes)
    if not scheme.two_level:
        return {"x": x}
    return {"x": x, "global_scale": np.full((count, 1), in_convention(np.asarray(g), op.recipe.global_divides))}


def dequantize_rows(op: Dequantize, label: str, count: int) -> Table:
    made = handmade(label, op.scheme, (count, op.lanes))
    table = {"codes": made.codes, "scale": np.resize(made.scales, (count, 1))}
    if op.scheme.two_level:
        table["global_scale"] = np.full((count, 1), 0.05 + 3 * uniform(label + "/global", ()), F32)
    return table
