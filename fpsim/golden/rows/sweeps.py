"""Rows that take a cast or a quantizer through every exponent, every sticky bit, every scale and every lane."""

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from fpsim.codec import code_values
from fpsim.golden.cases.dequantize import handmade
from fpsim.golden.model import Case
from fpsim.golden.rows.layout import F32, Table
from fpsim.golden.rows.ops import Dequantize, Encode, Quantize
from fpsim.golden.tensors import F16, filled
from fpsim.golden.values import both_signs, magnitudes, midpoints, nudged, random_words
from fpsim.records import Format

# The exponents of block maxima inside the core domain, by family; and of float16 ones, in any family.
_CORE_EXPONENTS = {"mx": range(-96, 127), "fp8": range(-13, 127)}
_FLOAT16_EXPONENTS = {"mx": range(-5, 15), "fp8": range(2, 15)}
# Long rows get fewer, so that files stay small.
MOST_SWEPT_ELEMENTS = 1 << 16


@np.errstate(all="ignore")
def cast_inputs(dtype: np.dtype, fmt: Format) -> dict[tuple[str, str, str], np.ndarray]:
    """By the name, the class and the reason of their case."""
    info, word = ml_dtypes.finfo(dtype), np.dtype(f"u{dtype.itemsize}")
    if info.bits == 16:
        return {("every-input", "rounding", "Every input."): np.arange(1 << 16, dtype=word).view(dtype)}
    fields, bits = np.arange(1 << info.nexp, dtype=word) << info.nmant, 1 << np.arange(info.nmant, dtype=word)
    binades = (fields[:, None] | np.array([0, 1, bits[-1], bits.sum()], word)).ravel()
    # The shift that aligns a subnormal result differs in each of its binades, and so does the place of each sticky bit.
    ties = midpoints(fmt)[[0, *(min(1 << place, fmt.max_code - 1) for place in range(1, fmt.mantissa_bits + 1))]]
    ties = np.append(ties, magnitudes(fmt)[-2:].sum() / 2).astype(dtype)
    sticky = nudged(ties[:, None], bits.astype(np.int64)).ravel()
    return {
        ("every-exponent", "overflow", "Both ends of each binade of the input."): both_signs(binades.view(dtype)),
        ("every-shift", "double-rounding", "Each low bit alone, on a tie at each alignment."): both_signs(sticky),
        ("every-payload", "special-value", "Each bit alone makes a NaN."): (fields[-1] | bits).view(dtype),
    }


def encode_pieces(op: Encode) -> Iterator[Case]:
    for (name, catches, why), x in cast_inputs(op.dtype, op.format).items():
        with np.errstate(invalid="ignore"):
            wide, fmt = x.astype(np.float64), op.format
        # The golden edge cases have the inputs that the format has no code for.
        x = x[np.where(np.isnan(wide), fmt.nan_code is not None, fmt.signed | (wide > 0))][:, None]
        noise = {"random_bits": random_words(name, x.shape, f"uint{op.random_bits}")} if op.random_bits else {}
        if x.size:
            yield Case(name, catches, why, {"x": x} | noise)


def _block_maxima(op: Quantize) -> np.ndarray:
    scheme = op.scheme
    if scheme.family == "nvfp4" and scheme.scale_format:
        scales = magnitudes(scheme.scale_format)[1 << scheme.scale_format.mantissa_bits :]
        return scheme.element.max * np.concatenate([scales, scales[:-1] + 0.75 * np.diff(scales)])[::-1]
    exponents = np.array((_FLOAT16_EXPONENTS if op.dtype == F16 else _CORE_EXPONENTS)[scheme.family])
    return np.ldexp([[1.0], [1.875]], exponents).ravel()


def _boundary_maxima(op: Quantize) -> np.ndarray:
    """Beside the maxima at which the stored scale changes: by the last bit, and by each other bit alone."""
    element, bits = op.scheme.element, 1 << np.arange(ml_dtypes.finfo(op.dtype).nmant - 4)
    if op.scheme.family == "nvfp4" and (fmt := op.scheme.scale_format):
        boundaries = element.max * midpoints(fmt)[: 1 << fmt.mantissa_bits : -1]
    else:  # where the rules for a power of two go one higher
        boundaries = 16 * np.array([1, element.max / 2.0**element.max_exponent])
    held = boundaries.astype(op.dtype)[:, None]
    return np.append(nudged(held, np.arange(-1, 2)), nudged(held[:2], bits[1:])).astype(np.float64)


def _outer_maxima(op: Quantize) -> np.ndarray:
    """In each binade of the input type that the core domain leaves out."""
    info, inside = ml_dtypes.finfo(op.dtype), np.frexp(_block_maxima(op))[1] - 1
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    return np.ldexp(1.375, exponents[(exponents < inside.min()) | (exponents > inside.max())])


def _unit_global_scale(op: Quantize | Dequantize, count: int) -> Table:
    return {"global_scale": np.ones((count, 1), F32)} if op.scheme.two_level else {}


def _blocks(op: Quantize, maxima: np.ndarray, count: int) -> Table:
    count = min(count, max(MOST_SWEPT_ELEMENTS // op.lanes, 2))
    maxima, rows = maxima[np.arange(count) * (maxima.size - 1) // (count - 1)], np.arange(count)
    x = filled(f"rows/{op.scheme}/every-scale", maxima, op.lanes)
    # Where the others are under half of it, a maximum that skips its lane gives another scale under any rule.
    x[rows % 3 == 0] *= 0.4375
    x[rows, rows * max(op.lanes // count, 1) % op.lanes] = maxima * np.resize([1, -1, -1, 1, -1], count)
    return {"x": x.astype(op.dtype)} | _unit_global_scale(op, count)


def quantize_pieces(op: Quantize) -> Iterator[Case]:
    inner, outer = _block_maxima(op), _outer_maxima(op)
    why = "Every scale, with the largest magnitude in each lane in turn."
    yield Case("every-scale", "scale-misapplied", why, _blocks(op, inner, max(inner.size, op.lanes)))
    why, beside = "Maxima on and beside each boundary between two scales.", _boundary_maxima(op)
    yield Case("scale-boundaries", "rounding", why, _blocks(op, beside, beside.size))
    why = "A block in each binade that is left, out to both ends of the input's range."
    yield Case("every-binade", "overflow", why, _blocks(op, outer, outer.size), domain="edge")


def dequantize_pieces(op: Dequantize) -> Iterator[Case]:
    scheme, element = op.scheme, op.scheme.element
    if scheme.scale_format is None:
        scales = np.resize(handmade(f"rows/{scheme}", scheme, (64, op.lanes)).scales, 64)
    else:
        scales = np.arange(scheme.scale_format.max_code + 1, dtype=np.uint8)
    codes = ((np.arange(scales.size)[:, None] + np.arange(op.lanes)) % (1 << element.bits)).astype(np.uint8)
    if scheme.scale_format:
        sizes = np.abs(code_values(element)[codes] * code_values(scheme.scale_format)[scales, None].astype(np.float64))
        codes[sizes > np.finfo(F32).max] = 1
    table = {"codes": codes, "scale": scales[:, None]} | _unit_global_scale(op, scales.size)
    yield Case("every-scale", "scale-misapplied", "Every scale code, and each element code in many lanes.", table)
