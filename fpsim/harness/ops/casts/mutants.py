"""Wrong casts."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.codec import decode, encode
from fpsim.golden.values import bell
from fpsim.harness.core.bits import values_of
from fpsim.harness.ops.mutants import Make, Mutant, through
from fpsim.records import Format, get_format


def encoder(cast: Callable[..., np.ndarray]) -> Make:
    """`cast(x, fmt, **policy)` stands for `fpsim.encode`."""

    def encode(x: np.ndarray, format: str, *, rounding: str = "nearest-even", **policy: Any) -> np.ndarray:
        return np.asarray(cast(x, get_format(format), rounding=rounding, **policy), np.uint8)

    return lambda subject: SimpleNamespace(FORMATS=[subject], encode=encode)


def decoder(cast: Callable[..., np.ndarray]) -> Make:
    def decode(codes: np.ndarray, format: str) -> np.ndarray:
        return np.asarray(cast(codes, get_format(format)), np.float32)

    return lambda subject: SimpleNamespace(FORMATS=[subject], decode=decode)


def _instead_of_nearest(mode: str) -> Any:
    return lambda x, fmt, rounding, **policy: encode(
        x, fmt, rounding=mode if rounding == "nearest-even" else rounding, **policy
    )


def _ties_up(x: np.ndarray, fmt: Format, rounding: str, **policy: Any) -> np.ndarray:
    moved = np.where(x == 0, values_of(x), np.nextafter(values_of(x), np.inf))
    return encode(
        np.where(np.abs(moved) < 2 * fmt.max, moved, x) if rounding == "nearest-even" else x,
        fmt,
        rounding=rounding,
        **policy,
    )


def _carry_lost(x: np.ndarray, fmt: Format, **policy: Any) -> np.ndarray:
    codes, floor = encode(x, fmt, **policy), encode(x, fmt, rounding="toward-zero")
    mantissa = np.uint8((1 << fmt.mantissa_bits) - 1)
    return np.where((codes == floor + 1) & (codes & mantissa == 0), floor & ~mantissa, codes)


def _low_half_ignored(x: np.ndarray, fmt: Format, **policy: Any) -> np.ndarray:
    kept = (x.view(np.uint32) & 0xFFFF0000).view(np.float32) if x.dtype == np.float32 else x
    return encode(np.where(np.isnan(x), x, kept), fmt, **policy)


def _where(select: Any, codes: Any) -> Any:
    """The right codes, except where `select(x, fmt)` holds."""
    return lambda x, fmt, **policy: np.where(select(values_of(x), fmt), codes(x, fmt), encode(x, fmt, **policy))


def _sign(x: np.ndarray, fmt: Format) -> np.ndarray:
    return np.signbit(x) * fmt.sign_mask


def _below_normal(x: np.ndarray, fmt: Format) -> np.ndarray:
    return np.abs(x) < 2.0**fmt.min_exponent


def _log2_ceiling(x: np.ndarray, fmt: Format, rounding: str, **policy: Any) -> np.ndarray:
    whole = np.exp2(np.ceil(np.log2(values_of(x)).astype(np.float32)).astype(np.float64))
    return encode(np.where(x > 0, whole, values_of(x)) if rounding == "up" else x, fmt, rounding=rounding, **policy)


def _implicit_one(codes: np.ndarray, fmt: Format) -> np.ndarray:
    values = decode(codes, fmt)
    return np.where(
        _below_normal(values, fmt) & (values != 0), (values + np.copysign(2.0**fmt.min_exponent, values)) / 2, values
    )


def _no_specials(codes: np.ndarray, fmt: Format) -> np.ndarray:
    return decode(codes, Format("finite", fmt.exponent_bits, fmt.mantissa_bits, fmt.bias))


def _encode(name: str, fault: str, subject: str, bug: str, cast: Any) -> Mutant:
    return Mutant(f"encode-{name}", fault, "encode", subject, bug, encoder(cast))


def _decode(name: str, fault: str, subject: str, bug: str, cast: Any) -> Mutant:
    return Mutant(f"decode-{name}", fault, "decode", subject, bug, decoder(cast))


# fmt: off
MUTANTS = [
    _encode("ties-away", "rounding", "e2m1", "Ties go away from zero, not to even.",
            _instead_of_nearest("nearest-away")),
    _encode("ties-up", "rounding", "e5m2", "Ties go up, as with floor(t + 0.5).", _ties_up),
    _encode("carry-lost", "rounding", "e4m3fn", "The mantissa's carry never reaches the exponent.", _carry_lost),
    _encode("truncates", "rounding", "e3m2", "Values are truncated, not rounded.", _instead_of_nearest("toward-zero")),
    _encode("via-bfloat16", "double-rounding", "e4m3fn", "The input is rounded to bfloat16 first.",
            lambda x, fmt, **policy: encode(through(x), fmt, **policy)),
    _encode("via-float16", "double-rounding", "e4m3fn", "The input is rounded to float16 first.",
            lambda x, fmt, **policy: encode(through(x, "float16"), fmt, **policy)),
    _encode("via-float32", "double-rounding", "e5m2", "float64 input is rounded to float32 first.",
            lambda x, fmt, **policy: encode(through(x, "float32"), fmt, **policy)),
    _encode("low-half-ignored", "double-rounding", "e2m3", "The low 16 bits of a float32 are ignored.",
            _low_half_ignored),
    _encode("flushes", "subnormal", "e4m3fn", "Values below the least normal are flushed.",
            _where(_below_normal, _sign)),
    _encode("never-saturates", "overflow", "e4m3fn", "Overflow gives NaN where it should saturate.",
            lambda x, fmt, **policy: encode(x, fmt, **policy | {"overflow": "nonfinite"})),
    _encode("top-binade-clamped", "overflow", "e4m3fn", "The whole top binade becomes the maximum.",
            _where(lambda x, fmt: (np.abs(x) > 2.0**fmt.max_exponent) & (np.abs(x) < fmt.max),
                   lambda x, fmt: _sign(x, fmt) | fmt.max_code)),
    _encode("infinity-kept", "overflow", "e5m2", "Infinity is not saturated.",
            _where(lambda x, fmt: np.isinf(x), lambda x, fmt: encode(x, fmt, overflow="nonfinite"))),
    _encode("signed-zero", "special-value", "e4m3fnuz", "The sign is kept on a zero, which spells NaN in fnuz.",
            lambda x, fmt, **policy: encode(x, fmt, **policy) | _sign(x, fmt)),
    _encode("clamp-drops-nan", "special-value", "e4m3fn", "A clamp with fmin and fmax turns NaN into a number.",
            _where(lambda x, fmt: np.isnan(x), lambda x, fmt: fmt.max_code)),
    _encode("fn-for-fnuz", "wrong-format", "e4m3fnuz", "The codes are those of e4m3fn.",
            lambda x, fmt, **policy: encode(x, "e4m3fn", **policy)),
    _encode("e8m0-truncates", "e8m0-rule", "e8m0", "Nearest E8M0 just takes the exponent field.",
            _instead_of_nearest("toward-zero")),
    _encode("e8m0-log2", "e8m0-rule", "e8m0", "Rounding up goes through a float32 log2.", _log2_ceiling),
    _encode("subnormals-truncated", "subnormal", "e5m2fnuz", "Subnormal results are truncated.",
            _where(_below_normal, lambda x, fmt: encode(x, fmt, rounding="toward-zero"))),
    _decode("implicit-one", "subnormal", "e5m2", "Subnormal codes get an implicit one.", _implicit_one),
    _decode("flushes", "subnormal", "e4m3fnuz", "Subnormal codes decode as zero.",
            lambda codes, fmt: np.where(_below_normal(decode(codes, fmt), fmt), 0, decode(codes, fmt))),
    _decode("nan-as-number", "special-value", "e4m3fn", "NaN codes decode as numbers.", _no_specials),
    _decode("top-binade-special", "overflow", "e4m3fn", "The top binade decodes as infinity and NaN, as in IEEE 754.",
            lambda codes, fmt: decode(codes, "e4m3ieee")),
    _decode("e5m2-as-e4m3", "wrong-format", "e5m2", "Codes are read as e4m3fn.",
            lambda codes, fmt: decode(codes, "e4m3fn")),
    _decode("fnuz-as-fn", "wrong-format", "e5m2fnuz", "Codes are read as e5m2.",
            lambda codes, fmt: decode(codes, "e5m2")),
    _decode("e8m0-shift", "e8m0-decode", "e8m0", "Decoding by a shift makes byte 0 a zero and byte 255 an infinity.",
            lambda codes, fmt: (codes.astype(np.uint32) << 23).view(np.float32)),
    _decode("e8m0-signed", "e8m0-decode", "e8m0", "The byte is read as signed.",
            lambda codes, fmt: np.exp2(codes.astype(np.int8) - 127.0)),
]
# fmt: on


def _gaussian(subject: str) -> np.ndarray:
    x = bell("usual", (256, 256)).astype(np.float32)
    return x if get_format(subject).signed else np.abs(x)


USUAL = {
    "encode": lambda backend, fmt: tuple(decode(cast(_gaussian(fmt), fmt), fmt) for cast in (backend.encode, encode)),
    "decode": lambda backend, fmt: tuple(cast(encode(_gaussian(fmt), fmt), fmt) for cast in (backend.decode, decode)),
}
