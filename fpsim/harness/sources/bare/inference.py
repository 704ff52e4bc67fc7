"""The scheme or the format of one answer, for a function that comes with no recipe."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

import numpy as np

from fpsim.blocks import block_amax
from fpsim.codec import decode, encode
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.errors import BackendError
from fpsim.harness.core.exhibits import listed
from fpsim.harness.sources.bare.adapter import is_mistyped
from fpsim.harness.sources.bare.arrays import Named
from fpsim.harness.sources.bare.parts import codes_in, parts_of
from fpsim.harness.sources.storage import Storage, as_bytes
from fpsim.quantizer import dequantize, quantize
from fpsim.records import FORMATS, SCHEMES, Scheme, get_recipe
from fpsim.records.arguments import CAST_DTYPES

_SIDES = (16, 32, 64, 128, 256)
_BLOCKS = [*(f"1x{n}" for n in _SIDES), *(f"{n}x{n}" for n in _SIDES), *(f"{n}x1" for n in _SIDES)]
_MX = ("mxfp4", "mxfp8-e4m3", "mxfp8-e5m2", "mxfp6-e2m3", "mxfp6-e3m2")
_FLOAT_SCALED = ("fp8-e4m3fn", "fp8-e5m2", "fp8-e4m3fnuz", "fp8-e5m2fnuz", "fp4-e2m1")
# The relative RMS error of FP4 is about 0.15, and of an answer that is read in the wrong way about 1.
READS_BACK = 0.35


@dataclass(frozen=True)
class _Reading:
    """`misfit` is in octaves: how far the largest values of the blocks are from the largest code."""

    scheme: Scheme
    error: float
    misfit: float
    is_plain: bool
    is_mostly_padding: bool


def _schemes(has_global_scale: bool) -> Iterator[Scheme]:
    names = ["nvfp4", "nvfp4-2d", "nvfp4-row"] if has_global_scale else ["nvfp4-1level", *_MX]
    if not has_global_scale:
        names += [f"{stem}-{block}" for stem, block in product(_FLOAT_SCALED, ("tensor", "row", "column", *_BLOCKS))]
        names += [f"{stem}-{block}" for stem, block in product(_MX, _BLOCKS)]
    return iter(dict.fromkeys(get_recipe(name).scheme for name in names))


@np.errstate(all="ignore")
def _reading(x: np.ndarray, answer: Named, scheme: Scheme) -> _Reading | None:
    parts = parts_of(answer, scheme, x.shape)
    codes, scales = answer[parts.codes], answer[str(parts.scales)]
    if is_mistyped(codes, scheme.element) or (scheme.scale_format and is_mistyped(scales, scheme.scale_format)):
        return None
    if scheme.global_per_row != (parts.global_scale is not None and answer[parts.global_scale].size > 1):
        return None
    storage = Storage.detected(scheme, x, codes, scales, None)
    stored: Any = storage.read(get_recipe(scheme), x.shape, codes, scales, None)
    q = (stored[0] if isinstance(stored, tuple) else stored).unpack()
    wide = values_of(x)
    elements = values_of(q.codes, scheme.element)
    ones = np.ones(x.shape[:-1] if scheme.global_per_row else (), np.float32)
    values = values_of(dequantize(replace(q, global_scale=ones) if scheme.two_level else q))
    if scheme.two_level:  # whatever the global scale is, and whichever way it is read
        axis = -1 if scheme.global_per_row else None
        values *= np.sqrt((wide**2).sum(axis, keepdims=True) / (values**2).sum(axis, keepdims=True))
    error = np.sqrt(np.mean(np.nan_to_num(values - wide, nan=1e30).clip(-1e30, 1e30) ** 2) / np.mean(wide**2))
    tops = block_amax(np.nan_to_num(elements).astype(np.float32), scheme)
    misfit = np.abs(np.log2(tops[tops > 0] / scheme.element.max)).mean() if tops.any() else np.inf
    as_stored = (scheme.scale_format is None) == (scales.dtype.name in CAST_DTYPES)
    is_plain = as_stored and scales.shape == scheme.scales_shape(x.shape)
    is_mostly_padding = not storage.repeated and prod(storage.layout.shape(q.scales.shape)) > 4 * q.scales.size
    return _Reading(scheme, float(error), float(misfit), is_plain, is_mostly_padding)


def _reads_back(x: np.ndarray, answer: Named, scheme: Scheme) -> bool:
    with suppress(BackendError, ValueError):
        reading = _reading(x, answer, scheme)
        return reading is not None and reading.error < READS_BACK / 2 ** (scheme.element.mantissa_bits - 1)
    return False


def other_scheme(x: np.ndarray, answer: Named, scheme: Scheme) -> list[str]:
    """A remark, if the answer makes no sense under the user's scheme, and does under another."""
    with suppress(BackendError):
        if not _reads_back(x, answer, scheme):
            other = scheme_of(x, answer, has_global_scale=scheme.two_level)
            if _reads_back(x, answer, other):
                turned = (
                    ", with blocks along the other axis" if other.block == scheme.block[::-1] != scheme.block else ""
                )
                return [f"its first answer reads back as {other}{turned}; if that is meant, give --recipe={other}"]
    return []


def scheme_of(x: np.ndarray, answer: Named, *, has_global_scale: bool) -> Scheme:
    """The one under which the answer reads back as `x`; or, for a wrong answer, the only one that its form allows."""
    codes = codes_in(answer, x.size)
    lone = [array for name, array in answer.items() if name != codes and array.size in (1, len(x))]
    has_global_scale |= len(answer) > 2 and any(array.dtype.name in CAST_DTYPES for array in lone)
    readings: list[_Reading] = []
    for scheme in (*_schemes(True), *_schemes(False)) if has_global_scale else _schemes(False):
        with suppress(BackendError, ValueError):
            readings += filter(None, [_reading(x, answer, scheme)])
    readings = [one for one in readings if not (has_global_scale and one.scheme.name == "nvfp4-1level")]
    if good := [one for one in readings if one.error < READS_BACK]:
        least = min(one.error for one in good)
        good = [one for one in good if one.error <= 1.1 * least]
        good = [one for one in good if not one.is_mostly_padding] or good
        # Tiles whose scales are repeated for each row read back as rows too, but rows do not fill their range.
        snug = min(one.misfit for one in good)
        return max((one for one in good if one.misfit <= snug + 0.01), key=lambda one: one.is_plain).scheme
    plain = [one.scheme for one in readings if one.is_plain] or [one.scheme for one in readings]
    usual = [scheme for scheme in plain if scheme.name in SCHEMES] or plain
    if len(usual) == 1:
        return usual[0]
    fitting = f"; its form suits {listed(scheme.name for scheme in usual)}" if usual else ""
    raise BackendError(f"its answer does not read back as its input under any scheme{fitting}")


def format_of(x: np.ndarray, codes: np.ndarray) -> str:
    """Of a cast, whose result may also be the values."""
    shares = {}
    for fmt in FORMATS.values():
        if not is_mistyped(codes, fmt):
            with suppress(BackendError):
                got = as_bytes(codes, fmt, "codes").reshape(x.shape)
                shares[fmt.name] = np.mean(got == encode(x, fmt)) * bool(decode(encode(x, fmt), fmt).any())
    if len(shares) != 1 and max(shares.values(), default=0) < 0.4:  # a wrong direction gets half
        raise BackendError("its answer is the cast of its input to no format")
    return max(shares, key=lambda name: shares[name])


def scheme_of_values(x: np.ndarray, values: np.ndarray, given: np.ndarray | None) -> Scheme | None:
    """Of a fake quantizer: the scheme under which some dialect gives most of these values."""
    shares: dict[Scheme, float] = {}
    for scheme in SCHEMES.values():
        if given is None or scheme.two_level:
            for dialect in scheme.dialects:
                q = quantize(x, f"{scheme}:{dialect}", global_scale=given)
                near = np.isclose(dequantize(q), values_of(values).reshape(x.shape), rtol=1e-6, atol=0)
                same = dequantize(q, values.dtype if values.itemsize == 2 else "float32") == values.reshape(x.shape)
                shares[scheme] = max(shares.get(scheme, 0), np.mean(near | same))
    best = max(shares, key=lambda scheme: shares[scheme])
    return best if shares[best] > 0.9 else None
