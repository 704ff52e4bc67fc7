"""`cvt`. Of two sources, the first goes to the upper half of the result."""

from functools import cache

import ml_dtypes
import numpy as np

from fpsim.emulator.ieee import F32, F64, FLOATS, bits_of, has_nan, odd_sum, value_of
from fpsim.emulator.instructions.arithmetic import clamped
from fpsim.emulator.instructions.table import SCALAR_FLOAT, Run, elementwise, instruction
from fpsim.emulator.operands import U8, U16, U32, U64, join, split, storage

_INTEGER = r"([su](?:8|16|32|64))"
_TO_WHOLE: dict[str, np.ufunc] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_NARROW = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}


@instruction(rf"cvt(\.sat)?\.{_INTEGER}\.{_INTEGER}")
def _between_integers(saturates: str | None, to: str, source: str) -> Run:
    ranges = [np.iinfo(storage(kind)) for kind in (to, source)]
    least, most = max(each.min for each in ranges), min(each.max for each in ranges)
    return elementwise(lambda a: (np.clip(a, least, most) if saturates else a).astype(storage(to)), source)


@instruction(rf"cvt\.(r[nzmp])(?:\.ftz)?\.{SCALAR_FLOAT}\.{_INTEGER}")
def _from_integer(mode: str, to: str, source: str) -> Run | None:
    def convert(a: np.ndarray) -> np.ndarray:
        if a.itemsize < 8 or to == "f64":
            return bits_of(a.astype(F64), to, mode)
        return bits_of(odd_sum((a >> 32).astype(F64) * 2**32, (a & 0xFFFFFFFF).astype(F64)), to, mode)

    return None if to == "f64" and mode != "rn" else elementwise(convert, source)


@instruction(rf"cvt\.(r[nzmp]i)(\.ftz)?(?:\.sat)?\.{_INTEGER}\.{SCALAR_FLOAT}")
def _to_integer(mode: str, flush: str | None, to: str, source: str) -> Run:
    """It saturates. NaN gives zero, or only the top bit if either side has 64 bits."""
    dtype, limits = storage(to), np.iinfo(storage(to))
    for_nan = np.array([1 << limits.bits - 1 if "64" in to + source else 0], U64).astype(dtype)

    def convert(a: np.ndarray) -> np.ndarray:
        whole = _TO_WHOLE[mode](value_of(a, source, flush).astype(F64))
        inside = np.where(whole >= limits.max, limits.max, np.maximum(whole, limits.min).astype(dtype))
        return np.where(np.isnan(whole), for_nan, inside)

    return elementwise(convert, source)


@instruction(rf"cvt(?:\.(r[nzmp]i?))?(\.ftz)?(?:\.(sat|relu))?(\.satfinite)?\.{SCALAR_FLOAT}(?:x2)?\.{SCALAR_FLOAT}")
def _between_floats(
    rounding: str | None, flush: str | None, clamp: str | None, finite: str | None, to: str, source: str
) -> Run:
    if (to, source, flush, clamp) == ("f32", "bf16", None, None):  # a shift, which keeps a NaN's sign and payload
        return elementwise(lambda a: a.astype(U32) << 16, source)
    mode, largest = rounding or "rn", float(ml_dtypes.finfo(FLOATS[to]).max)

    def convert(a: np.ndarray) -> np.ndarray:
        values = clamped(value_of(a, source, flush and source == "f32"), clamp)
        if finite:
            values = np.clip(values, -largest, largest)
        if mode in _TO_WHOLE:
            return bits_of(_TO_WHOLE[mode](values), to)
        return bits_of(values, to, mode, flush and to == "f32")

    return elementwise(lambda *sources: join([convert(a) for a in reversed(sources)]), source)


def _values_of_pair(sources: tuple[np.ndarray, ...], kind: str) -> list[np.ndarray]:
    """The lower first."""
    halves = split(sources[0], 2) if kind.endswith("x2") else reversed(sources)
    return [value_of(half, kind.removesuffix("x2")) for half in halves]


@instruction(r"cvt\.rn\.satfinite(?:\.(relu))?\.(e4m3|e5m2|e2m3|e3m2|e2m1)x2\.(f32|b?f16x2)")
def _to_narrow(clamp: str | None, to: str, source: str) -> Run:
    """NaN gives the positive code that is all ones: NaN in FP8, and the largest value in the others."""
    info = ml_dtypes.finfo(_NARROW[to])
    largest, for_nan = float(info.max), np.uint8((1 << info.bits - 1) - 1)

    def encode(values: np.ndarray) -> np.ndarray:
        codes = clamped(values, clamp).clip(-largest, largest).astype(_NARROW[to]).view(U8)
        return np.where(np.isnan(values), for_nan, codes) if has_nan(values) else codes

    def convert(*sources: np.ndarray) -> np.ndarray:
        low, high = map(encode, _values_of_pair(sources, source))
        return low | high << 4 if to == "e2m1" else join([low, high])

    return elementwise(convert, source)


@instruction(r"cvt\.(rz|rp)(\.satfinite)?\.ue8m0x2\.(f32|bf16x2)")
def _to_exponent(mode: str, finite: str | None, source: str) -> Run:
    """Of the magnitude. Code 0 is 2^-127, which is subnormal in float32."""

    def encode(values: np.ndarray) -> np.ndarray:
        bits = np.abs(values).view(U32)
        codes = bits >> 23
        if mode == "rp":
            codes = codes + ((bits & 0x7FFFFF != 0) & (bits > 0x400000))
        return np.where(np.isnan(values), 255, np.minimum(codes, 254 if finite else 255)).astype(U8)

    return elementwise(lambda *sources: join(list(map(encode, _values_of_pair(sources, source)))), source)


@cache
def _widened(source: str, to: str, clamp: str | None) -> np.ndarray:
    """The result for every byte. Bits above a code's own do not count."""
    codes = np.arange(256).astype(U8) & (1 << ml_dtypes.finfo(_NARROW[source]).bits) - 1
    return bits_of(clamped(codes.view(_NARROW[source]).astype(F32), clamp), to).astype(U16)


@instruction(r"cvt\.rn(?:\.(relu))?\.(b?f16)x2\.(e4m3|e5m2|e2m3|e3m2|e2m1|ue8m0)x2")
def _from_narrow(clamp: str | None, to: str, source: str) -> Run:
    def convert(pair: np.ndarray) -> np.ndarray:
        codes = (pair, pair >> 4) if source == "e2m1" else split(pair, 2)
        return join([_widened(source, to, clamp).take(code) for code in codes])

    return elementwise(convert, "b8" if source == "e2m1" else "b16")
