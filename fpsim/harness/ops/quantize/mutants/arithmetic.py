"""Quantizers with wrong arithmetic, and lawful ones that must not be mistaken for them."""

from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.codec import encode
from fpsim.dialects.base import FLT_MAX, ONE
from fpsim.harness.ops.mutants import Make, through
from fpsim.harness.ops.quantize.mutants.builders import afterwards, arithmetic, mutant, quantizer
from fpsim.quantizer import amax, quantize
from fpsim.records import Quantized

FP8 = "fp8-e4m3fn-1x128"


def _using(scales: Any = None, elements: Any = None) -> Make:
    """Block scales or elements are computed with `scales(g)` or `elements(g)` in place of the global scale."""
    return arithmetic(
        stored_scale=lambda right, a, g: right.stored_scale(a, scales(g) if scales else g),
        scaled=lambda right, x, a, s, g: right.scaled(x, a, s, elements(g) if elements else g),
    )


def _exponent(rule: Any) -> Make:
    return arithmetic(exponent=lambda right, a: rule(np.log2(a.astype(np.float64) / right.Q)))


def _nan_as_zero(x: np.ndarray, recipe: Any, g: Any) -> Quantized:
    return quantize(np.where(np.isnan(x), np.zeros_like(x), x), recipe, global_scale=g)


def _unguarded_global(x: np.ndarray, recipe: Any, g: Any) -> Quantized:
    q = quantize(x, recipe, global_scale=g)
    if g is not None or amax(x) > 0:
        return q
    return replace(q, scales=np.full_like(q.scales, 0x7F), global_scale=np.zeros((), np.float32))


def _shared(pick: Any) -> Make:
    return quantizer(
        lambda x, recipe, g: quantize(x, recipe, global_scale=g if np.ndim(g) == 0 else np.full_like(g, pick(g)))
    )


# fmt: off
MUTANTS = [
    mutant("global-not-on-elements", "zero-collapse", "nvfp4",
           "The global scale is applied to the block scales but not to the elements.", _using(elements=np.ones_like)),
    mutant("global-fixed-at-one", "zero-collapse", "nvfp4", "The global scale is always 1.",
           arithmetic(global_scale=lambda right, amax: np.ones_like(amax))),
    mutant("subnormal-scales-flushed", "zero-collapse", "nvfp4:te", "Subnormal block scales are flushed to zero.",
           arithmetic(ratio=lambda right, a, g: np.where(right.ratio(a, g) < 2.0**-6, 0 * a, right.ratio(a, g)))),
    mutant("global-has-floor", "zero-collapse", "nvfp4", "The global scale is held above 1e-8.",
           arithmetic(global_scale=lambda right, amax: np.maximum(right.global_scale(amax), 1e-8))),
    mutant("amax-has-floor", "zero-collapse", FP8, "The block amax is held above 0.01.",
           arithmetic(stored_scale=lambda right, a, g: right.stored_scale(np.maximum(a, 0.01), g))),
    mutant("global-ignored", "scale-dropped", "nvfp4", "The global scale is returned but never used.",
           _using(np.ones_like, np.ones_like)),
    mutant("global-not-on-scales", "scale-dropped", "nvfp4", "The block scales leave out the global scale.",
           _using(scales=np.ones_like)),
    mutant("block-scale-not-on-elements", "scale-dropped", "mxfp4", "Elements are not divided by their block scale.",
           arithmetic(scaled=lambda right, x, a, s, g: right.scaled(x, a, np.ones_like(s), g))),
    mutant("given-global-ignored", "scale-dropped", "nvfp4", "The caller's global scale is ignored.",
           quantizer(lambda x, recipe, g: quantize(x, recipe))),
    mutant("global-inverted", "scale-misapplied", "nvfp4", "The global scale multiplies where it should divide.",
           _using(np.reciprocal, np.reciprocal)),
    mutant("global-inverted-on-elements", "scale-misapplied", "nvfp4",
           "The elements get the inverse of the global scale.",
           _using(elements=np.reciprocal)),
    mutant("global-twice", "scale-misapplied", "nvfp4", "The global scale is applied twice.",
           _using(np.square, np.square)),
    mutant("global-twice-on-elements", "scale-misapplied", "nvfp4:te", "The elements get the global scale twice.",
           _using(elements=np.square)),
    mutant("global-without-six", "scale-misapplied", "nvfp4", "The global scale is amax/448, not amax/2688.",
           arithmetic(global_scale=lambda right, amax: np.maximum(amax / np.float32(448), 1e-45))),
    mutant("reciprocal-scale-stored", "scale-misapplied", FP8, "The reciprocal of the scale is stored.",
           afterwards(lambda q: replace(q, scales=1 / q.scales))),
    mutant("largest-expert-scale", "scale-shared", "nvfp4", "All experts get the largest global scale.",
           _shared(np.max)),
    mutant("first-expert-scale", "scale-shared", "nvfp4", "All experts get the first global scale.",
           _shared(lambda g: g[0])),
    mutant("unrounded-e4m3", "unrounded-scale", "nvfp4", "Elements are divided by the unrounded block scale.",
           arithmetic(scaled=lambda right, x, a, s, g: right.scaled(x, a, np.minimum(right.ratio(a, g), 448), g))),
    mutant("scale-raised-afterwards", "unrounded-scale", FP8,
           "Scales are raised to a power of two after the codes are made.",
           afterwards(lambda q: replace(q, scales=np.exp2(np.ceil(np.log2(q.scales)))))),
    mutant("unrounded-e8m0", "unrounded-scale", "mxfp8-e4m3",
           "Elements are divided by amax/max, not by the power of two.",
           arithmetic(scaled=lambda right, x, a, s, g: x / np.where(a > 1e-30, a / right.Q, s))),
    mutant("zero-tensor", "zero-amax", "nvfp4", "An all-zero tensor gets a zero global scale, and 0/0.",
           quantizer(_unguarded_global)),
    mutant("zero-block", "zero-amax", FP8, "An all-zero block gets a zero scale, and 0/0.",
           arithmetic(stored_scale=lambda right, a, g: a / right.Q)),
    mutant("reciprocal-overflows", "zero-amax", "fp8-e4m3fn-row", "The reciprocal of a tiny scale is infinite.",
           arithmetic(scaled=lambda right, x, a, s, g: x * (ONE / s))),
    mutant("floor-after-dividing", "e8m0-rule", "mxfp4", "The exponent is floor(log2(amax/max)), so block maxima clip.",
           _exponent(np.floor)),
    mutant("exponent-to-nearest", "e8m0-rule", "mxfp8-e4m3", "The exponent is log2(amax/max) rounded to nearest.",
           _exponent(np.rint)),
    mutant("emax-forgotten", "e8m0-rule", "mxfp6-e3m2", "The element's largest exponent is not subtracted.",
           arithmetic(exponent=lambda right, a: right.exponent(a) + right.element.max_exponent)),
    mutant("ceil-for-floor", "e8m0-rule", "mxfp4:ocp", "The exponent is rounded up, though the floor rule is declared.",
           quantizer(lambda x, recipe, g: quantize(x, f"{recipe.scheme}:torchao-ceil"))),
    mutant("least-scale", "e8m0-decode", "mxfp8-e4m3", "Under scale byte 0, elements are divided by 2^-126.",
           arithmetic(scaled=lambda right, x, a, s, g: x / np.maximum(s, 2.0**-126))),
    mutant("ties-away", "rounding", "nvfp4", "Element ties go away from zero.",
           arithmetic(codes=lambda right, v: encode(v, right.element, rounding="nearest-away"))),
    mutant("elements-truncated", "rounding", "mxfp6-e2m3", "Elements are truncated.",
           arithmetic(codes=lambda right, v: encode(v, right.element, rounding="toward-zero"))),
    mutant("scales-truncated", "rounding", "nvfp4", "Block scales are truncated to E4M3.",
           arithmetic(stored_scale=lambda right, a, g: encode(right.ratio(a, g), "e4m3fn", rounding="toward-zero"))),
    mutant("quotient-via-float16", "double-rounding", FP8, "Scaled elements pass through float16.",
           arithmetic(codes=lambda right, v: right.codes(through(v, "float16")))),
    mutant("subnormal-elements-flushed", "subnormal", "mxfp8-e4m3", "Elements that should be subnormal become zero.",
           arithmetic(codes=lambda right, v: right.codes(np.where(np.abs(v) < 2.0**-6, 0 * v, v)))),
    mutant("scale-not-clamped", "overflow", "nvfp4", "A block scale above 448 becomes NaN.",
           arithmetic(stored_scale=lambda right, a, g: encode(right.ratio(a, g), "e4m3fn", overflow="nonfinite"))),
    mutant("elements-not-clamped", "overflow", "mxfp8-e4m3", "Elements above the maximum become NaN.",
           arithmetic(codes=lambda right, v: encode(v, right.element, overflow="nonfinite"))),
    mutant("nan-dropped", "special-value", "mxfp4", "NaN is ignored by the maximum and encoded as zero.",
           quantizer(_nan_as_zero)),
    mutant("fnuz-signed-zero", "special-value", "fp8-e4m3fnuz-row",
           "A tiny negative keeps its sign, which is NaN in fnuz.",
           arithmetic(codes=lambda right, v: right.codes(v) | (v < 0) * np.uint8(right.element.sign_mask))),
    mutant("fn-maximum-for-fnuz", "wrong-format", "fp8-e4m3fnuz-1x128",
           "The scale is amax/448 for a format that ends at 240.",
           arithmetic(stored_scale=lambda right, a, g: right.stored_scale(a * (right.Q / 448), g))),
    mutant("scales-in-e5m2", "wrong-format", "nvfp4", "Block scales are encoded as e5m2.",
           arithmetic(stored_scale=lambda right, a, g: encode(right.ratio(a, g), "e5m2"))),
    mutant("elements-in-e4m3", "wrong-format", "mxfp8-e5m2", "Elements are encoded as e4m3fn.",
           arithmetic(codes=lambda right, v: encode(v, "e4m3fn"))),
    mutant("reciprocal-for-division", "operation-order", "nvfp4:modelopt",
           "A reciprocal replaces the declared division.",
           arithmetic(scaled=lambda right, x, a, s, g: x * (ONE / (s * g)))),
    mutant("bfloat16-multiplier", "operation-order", "nvfp4", "The multiplier is rounded to bfloat16.",
           arithmetic(scaled=lambda right, x, a, s, g: x * through(right.scaled(ONE, a, s, g)))),
    mutant("input-via-bfloat16", "operation-order", "fp8-e4m3fn-row", "float32 elements are rounded to bfloat16 first.",
           arithmetic(scaled=lambda right, x, a, s, g: right.scaled(through(np.clip(x, -3e38, 3e38)), a, s, g))),
]
# fmt: on


def _inexact_reciprocal(toward: float) -> Make:
    def scaled(right: Any, x: np.ndarray, a: np.ndarray, s: np.ndarray, g: np.ndarray) -> np.ndarray:
        return x * np.minimum(np.nextafter(ONE / (s * g), np.float32(toward)), FLT_MAX)

    return arithmetic(scaled=scaled)


LAWFUL = [
    mutant(f"reciprocal-an-ulp-{side}-{subject}", "", subject, "", _inexact_reciprocal(toward))
    for side, toward in (("high", np.inf), ("low", 0))
    for subject in ("nvfp4", "nvfp4-1level", FP8, "fp8-e5m2fnuz-row")
]
