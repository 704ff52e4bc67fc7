"""Wrong dequantizers."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.blocks import spread
from fpsim.codec import decode
from fpsim.golden.values import bell
from fpsim.harness.core.bits import values_of
from fpsim.harness.ops.mutants import Make, Mutant, through
from fpsim.layout import pack
from fpsim.quantizer import dequantize, quantize
from fpsim.records import Packed, Quantized, packing
from fpsim.records.arguments import wide_dtype

FP8 = "fp8-e4m3fn-1x128"


def dequantizer(function: Callable[..., np.ndarray], **declarations: Any) -> Make:
    """`function(q)` gives the float32 values."""

    def dequantize(q: Any, dtype: str = "float32") -> np.ndarray:
        return np.asarray(function(q), np.float32).astype(wide_dtype(dtype))

    return lambda subject: SimpleNamespace(RECIPES=[subject], dequantize=dequantize, **declarations)


def product(formula: Callable[..., np.ndarray]) -> Make:
    """A dequantizer that computes `formula(f)`. f has each element's `q`, `s` and `g`, its `code` and scale `byte`."""

    def values(q: Quantized) -> np.ndarray:
        scheme = q.recipe.scheme
        byte = spread(q.scales, scheme, q.shape)
        g = np.float32(1) if q.global_scale is None else q.global_scale.reshape((-1,) + (1,) * (q.codes.ndim - 1))
        elements, s = (
            values_of(*pair).astype(np.float32) for pair in ((q.codes, scheme.element), (byte, scheme.scale_format))
        )
        return formula(
            SimpleNamespace(q=elements, s=s, g=1 / g if q.recipe.global_divides else g, code=q.codes, byte=byte)
        )

    return dequantizer(values)


def _padding_read(packed: Packed) -> np.ndarray:
    real = packing.swizzle(np.ones_like(packed.unpack().scales)) == 1
    return dequantize(packed) + 0 * decode(packed.scales[~real], "e4m3fn").sum()


def _block_size_inferred(q: Quantized) -> np.ndarray:
    width = -(-q.shape[-1] // q.scales.shape[-1])
    return decode(q.codes, q.recipe.scheme.element) * q.scales[..., np.arange(q.shape[-1]) // width]


def _swizzle_ignored(packed: Packed) -> np.ndarray:
    shape = packed.recipe.scheme.scales_shape(packed.shape)
    return dequantize(replace(packed, scales=np.resize(packed.scales, shape), swizzled=False))


def _cached_scales(subject: str) -> Any:
    memory: dict[Any, np.ndarray] = {}
    return dequantizer(lambda q: dequantize(replace(q, scales=memory.setdefault(q.shape, q.scales))))(subject)


def _float16_wraps(where: Callable[[np.ndarray], np.ndarray], octaves: int) -> Make:
    def wrapping(q: Quantized, dtype: str = "float32") -> np.ndarray:
        y = dequantize(q)
        return np.where(where(np.abs(y)) & (dtype == "float16"), np.ldexp(y, octaves), y).astype(wide_dtype(dtype))

    return lambda subject: SimpleNamespace(RECIPES=[subject], dequantize=wrapping)


def _mutant(name: str, fault: str, subject: str, bug: str, make: Make) -> Mutant:
    return Mutant(f"dequantize-{name}", fault, "dequantize", subject, bug, make)


# fmt: off
MUTANTS = [
    _mutant("global-dropped", "scale-dropped", "nvfp4", "The global scale is never applied.",
           product(lambda f: f.q * f.s)),
    _mutant("scale-dropped", "scale-dropped", "fp8-e4m3fn-tensor", "Elements are widened without their scale.",
           product(lambda f: f.q * f.g)),
    _mutant("global-inverted", "scale-misapplied", "nvfp4", "The global scale is inverted.",
           product(lambda f: f.q * f.s / f.g)),
    _mutant("global-twice", "scale-misapplied", "nvfp4:te", "The global scale is applied twice.",
           product(lambda f: f.q * f.s * f.g * f.g)),
    _mutant("scale-divides", "scale-misapplied", FP8, "The scale divides.", product(lambda f: f.q / f.s * f.g)),
    _mutant("largest-expert-scale", "scale-shared", "nvfp4", "All experts get the largest global scale.",
           product(lambda f: f.q * f.s * f.g.max())),
    _mutant("small-scales-vanish", "zero-collapse", "nvfp4", "Subnormal block scales are read as zero.",
           product(lambda f: f.q * np.where(f.s < 2.0**-6, 0, f.s) * f.g)),
    _mutant("scales-folded-in-float16", "zero-collapse", "nvfp4",
           "The two scales are multiplied in float16, where small ones vanish.",
           product(lambda f: f.q * np.where(f.s * f.g < 2.0**-25, 0, f.s * f.g))),
    _mutant("e8m0-shift", "e8m0-decode", "mxfp4", "Decoding by a shift makes byte 0 a zero and byte 255 an infinity.",
           product(lambda f: f.q * (f.byte.astype(np.uint32) << 23).view(np.float32))),
    _mutant("e8m0-nan-by-value", "e8m0-decode", "mxfp8-e4m3", "The NaN test looks at the decoded scale, not the byte.",
           product(lambda f: f.q * np.where(f.byte == 134, np.nan, np.exp2(f.byte - np.float32(127))))),
    _mutant("e8m0-signed", "e8m0-decode", "mxfp6-e2m3", "The scale byte is read as signed.",
           product(lambda f: f.q * np.exp2(f.byte.astype(np.int8) - 127.0))),
    _mutant("scale-mantissa-dropped", "unrounded-scale", FP8, "Only the scale's exponent is used.",
           product(lambda f: f.q * np.exp2(np.floor(np.log2(f.s))))),
    _mutant("fnuz-as-fn", "wrong-format", "fp8-e4m3fnuz-row", "Elements are read as e4m3fn.",
           product(lambda f: decode(f.code, "e4m3fn") * f.s)),
    _mutant("scales-as-e5m2", "wrong-format", "nvfp4", "Block scales are read as e5m2.",
           product(lambda f: f.q * decode(f.byte, "e5m2") * f.g)),
    _mutant("subnormals-flushed", "subnormal", "mxfp8-e4m3", "Subnormal elements are read as zero.",
           product(lambda f: np.where(f.code & 0x78 == 0, 0, f.q) * f.s)),
    _mutant("float16-underflow-wraps", "subnormal", "nvfp4", "The output's exponent wraps below float16's range.",
           _float16_wraps(lambda size: size < 2.0**-15, 32)),
    _mutant("float16-overflow-wraps", "overflow", FP8, "The output's exponent wraps above float16's range.",
           _float16_wraps(lambda size: size >= 2.0**17, -32)),
    _mutant("scale-via-bfloat16", "operation-order", "nvfp4", "The combined scale is rounded to bfloat16.",
           product(lambda f: f.q * through(f.s * f.g))),
    _mutant("nan-as-number", "special-value", FP8, "NaN codes are read as 480.",
           product(lambda f: np.nan_to_num(f.q, nan=480) * f.s)),
    _mutant("nibbles-swapped", "nibble-order", "mxfp4", "The even element is read from the high nibble.",
           dequantizer(lambda p: dequantize(replace(p, data=p.data << 4 | p.data >> 4)), LAYOUT="packed")),
    _mutant("scales-column-major", "scale-index", FP8, "The scales are read as column-major.",
           dequantizer(lambda q: dequantize(replace(q, scales=q.scales.reshape(q.scales.shape[::-1]).T)))),
    _mutant("swizzle-ignored", "scale-index", "nvfp4", "Swizzled scales are read as row-major.",
           dequantizer(_swizzle_ignored, LAYOUT="swizzled")),
    _mutant("padding-read", "padding", "nvfp4", "The swizzle's padding takes part.",
           dequantizer(_padding_read, LAYOUT="swizzled")),
    _mutant("strides-ignored", "stride", "mxfp4", "The codes are read in memory order.",
           dequantizer(lambda q: dequantize(replace(q, codes=q.codes.ravel("K").reshape(q.shape))))),
    _mutant("block-size-inferred", "ragged", FP8, "The block size is derived from the number of scales.",
           dequantizer(_block_size_inferred)),
    _mutant("scales-cached-by-shape", "state", "mxfp4", "Scales are cached by shape.", _cached_scales),
]
# fmt: on


def _on_gaussians(backend: Any, subject: str) -> tuple[np.ndarray, np.ndarray]:
    q, layout = quantize(bell("usual", (256, 256)).astype(np.float32), subject), getattr(backend, "LAYOUT", None)
    return backend.dequantize(pack(q, swizzle=layout == "swizzled") if layout else q), dequantize(q)


USUAL = {"dequantize": _on_gaussians}
