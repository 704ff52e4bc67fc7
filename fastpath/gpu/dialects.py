"""Each dialect's float32 arithmetic as device functions.

x is an element, a its block's largest magnitude, s the block's scale and g the global scale as the dialect stores it.
Division is never `/`, which compiles to an approximation.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from fastpath.gpu.codec import Codec, codec_for
from fastpath.gpu.constant import Constant
from fastpath.gpu.numerics import INFINITY, SIGN, narrow, nearest_code, operand_value, widen
from fastpath.gpu.runtime import INTERPRETED
from fpsim.records import RECIPES as ALL_RECIPES
from fpsim.records import Recipe

# Older interpreters round the product in `tl.fma`, and keep NaN in `tl.minimum`.
FUSED = tl.constexpr(not INTERPRETED or tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9))
FLT_MAX = tl.constexpr((2 - 2.0**-23) * 2.0**127)
SPAN = tl.constexpr(6.0 * 448)
SIXTH = tl.constexpr(1 / 6)
FLT_MIN = tl.constexpr(2.0**-126)
LOG2_E = tl.constexpr(1.4426950408889634)


@dataclass(frozen=True)
class Wide(Constant):
    """A dialect with float32 scales."""

    scale: str = "quotient"  # a/Q; or "plain", which keeps that above zero; "product", a * (1/Q); or "te", 1/(Q/a)
    element: str = "divided"  # by s; or times its "reciprocal"; or times a "multiplier", Q/a
    least_amax: float = 0.0
    least_scale: float = 0.0
    power: str = ""  # how s is brought up to a power of two: by its "bits", or by a float32 "log2"


def _with_ue8m0(name: str, wide: Wide, power: str, **changes: Any) -> dict[str, Wide]:
    return {name: wide, f"{name}-ue8m0": replace(wide, power=power, **changes)}


_VLLM_FLOOR = 1 / 512  # of a, which gives the bits of its floor of 1/(512 Q) on s
_WIDE = {
    "plain": Wide("plain"),
    "rocm224": Wide("plain"),
    "ue8m0": Wide("plain", power="bits"),
    **_with_ue8m0("deepgemm", Wide(element="reciprocal", least_amax=1e-4), "bits"),
    **_with_ue8m0("deepseek", Wide(least_amax=1e-4), "log2"),
    **_with_ue8m0("vllm", Wide(least_amax=_VLLM_FLOOR), "log2"),
    "vllm-token": Wide(element="reciprocal", least_amax=_VLLM_FLOOR),
    **_with_ue8m0("vllm-cuda", Wide(element="reciprocal", least_amax=1e-10), "bits", least_scale=1e-10),
    **_with_ue8m0("vllm-triton", Wide("product", least_amax=1e-10), "log2"),
    **_with_ue8m0("sglang", Wide("product", "multiplier", least_amax=1e-10), "bits", element="reciprocal"),
    **_with_ue8m0("te", Wide("te", "multiplier"), "bits"),
}
_SUPPORTED = {
    "nvfp4": ("torchao", "modelopt", "te", "compressed-tensors", "jax", "vllm", "vllm-cuda", "flashinfer"),
    "mx": ("ocp", "round-up", "torchao-floor", "torchao-ceil", "torchao-even"),
    "fp8": tuple(_WIDE),
}
RECIPES = [name for name, recipe in ALL_RECIPES.items() if recipe.dialect in _SUPPORTED[recipe.scheme.family]]


@dataclass(frozen=True)
class Rule(Constant):
    """What a kernel knows of a recipe at compile time."""

    family: str
    dialect: str  # NVFP4's; the other families' dialects differ by their numbers, and share kernels where those agree
    element: Codec
    scale: Codec | None
    element_max: float
    global_divides: bool
    wide: Wide | None
    bound: float | None
    ties_toward_zero: bool  # and there is no -0


@cache
def rule_for(recipe: Recipe, target: GPUTarget | None) -> Rule:
    scheme = recipe.scheme
    wide = _WIDE.get(recipe.dialect) if scheme.family == "fp8" else None
    return Rule(
        scheme.family,
        recipe.dialect if scheme.family == "nvfp4" else "",
        codec_for(scheme.element, target),
        None if scheme.scale_format is None else codec_for(scheme.scale_format, target),
        recipe.element_max,
        recipe.global_divides,
        wide and replace(wide, least_amax=max(wide.least_amax, recipe.floor or 0.0)),
        recipe.bound,
        recipe.dialect.startswith("deepgemm") and scheme.element.bits == 4,
    )


def mx_carry(recipe: Recipe) -> int:
    """What, added to a's bit pattern, carries into its exponent just where an MX dialect goes one binade higher."""
    element = recipe.scheme.element
    dropped = 23 - element.mantissa_bits
    carries = {"torchao-ceil": 0x7FFFFF, "round-up": ~(element.max_code << dropped) & 0x7FFFFF}
    return 1 << (dropped - 1) if recipe.dialect == "torchao-even" else carries.get(recipe.dialect, 0)


def check_quantizes(recipe: Recipe) -> None:
    supported = _SUPPORTED[recipe.scheme.family]
    if recipe.dialect not in supported:
        choices = ", ".join(dialect for dialect in recipe.scheme.all_dialects if dialect in supported)
        raise NotImplementedError(f"no Triton kernel quantizes to {recipe}; use fpsim.quantize, or one of {choices}")


@triton.jit
def _above_zero(x: tl.tensor) -> tl.tensor:
    """A magnitude raised to at least the least float32."""
    return tl.maximum(x.to(tl.int32, bitcast=True), 1).to(tl.float32, bitcast=True)


@triton.jit
def _divided(x: tl.tensor, lift: tl.tensor, divisor: tl.tensor, DTYPE: tl.constexpr, NVFP4: tl.constexpr) -> tl.tensor:
    """A value with the element code of (x * lift) / divisor. For NVFP4, whose dialects do so, -0 becomes +0.

    A product with the reciprocal, corrected once, costs a third of a division. For the short significands of 16-bit
    floats it is the rounded quotient, once a small divisor is boosted so that the residual cannot underflow. Overflow,
    which only an NVFP4 global scale can cause, gives a NaN that `nearest_code` saturates.
    """
    if FUSED and DTYPE.primitive_bitwidth == 16:
        boost = tl.where(divisor < 2.0**-40, 2.0**63, 1.0)
        x, divisor = x * (lift * boost), divisor * boost
        reciprocal = tl.div_rn(1.0, divisor)
        rough = x * reciprocal
        quotient = tl.fma(tl.fma(rough, divisor, x * -1.0), reciprocal * -1.0, rough)  # these signs keep -0
        if NVFP4:
            # Negative unless the quotient rounds to zero, which it does up to 2^-150.
            sign = tl.fma(x, 2.0**100, divisor * 2.0**-50).to(tl.int32, bitcast=True) & SIGN
            quotient = (sign | tl.abs(quotient).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    else:
        quotient = tl.div_rn(x * lift, divisor)
        if NVFP4:
            quotient += 0.0
    return quotient


@triton.jit
def automatic_scale(amax: tl.tensor, RULE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The NVFP4 global scale of a tensor of DTYPE."""
    if RULE.dialect == "compressed-tensors":
        reciprocal = tl.div_rn(1.0, amax)
        g = widen(narrow(widen(narrow(reciprocal, DTYPE)) * SPAN, DTYPE))
        g = tl.where(g <= FLT_MAX, g, tl.minimum(reciprocal * SPAN, FLT_MAX))
    elif RULE.global_divides:
        g = tl.minimum(tl.div_rn(SPAN, amax), FLT_MAX)
    else:
        g = _above_zero(tl.div_rn(amax, SPAN))
    return tl.where(amax == 0, 1.0, g)


@triton.jit
def lifted(g: tl.tensor, RULE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """An extreme global scale moved to mid-range, and the power of two that moves the elements with it."""
    if RULE.global_divides:
        lift = tl.where(g > 2.0**110, 2.0**64, tl.where(g < 2.0**-120, 2.0**-64, 1.0))
        g *= tl.where(g > 2.0**110, 2.0**-64, tl.where(g < 2.0**-120, 2.0**64, 1.0))
    else:
        lift = tl.where(g < 2.0**-110, 2.0**64, tl.where(g > 2.0**120, 2.0**-64, 1.0))
        g *= lift
    return g, lift


@triton.jit
def _nvfp4_scale(a: tl.tensor, g: tl.tensor, RULE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if RULE.dialect == "torchao":
        ratio = tl.maximum(tl.div_rn(tl.div_rn(a, 6.0), g), 2.0**-6)
    elif RULE.dialect == "modelopt":
        ratio = tl.div_rn(a, 6.0 * g)
        ratio = tl.where(ratio == 0, 1.0, tl.maximum(ratio, 2.0**-9))
    elif RULE.dialect == "te":
        ratio = a * (g * SIXTH)
    elif RULE.dialect == "compressed-tensors":
        ratio = g * widen(narrow(tl.div_rn(a, 6.0), DTYPE))
        ratio = tl.where(ratio <= 2.0**-10, 0.125, ratio)
    elif RULE.dialect == "jax":
        ratio = (a * tl.div_rn(1.0, g)) * SIXTH
    else:
        ratio = g * (a * SIXTH)
    SCALE: tl.constexpr = RULE.scale
    return nearest_code(ratio, SCALE, SCALE.max).to(tl.uint8)


@triton.jit
def nvfp4_scaled(
    x: tl.tensor, a: tl.tensor, given: tl.tensor, g: tl.tensor, lift: tl.tensor, RULE: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The elements, ready to be rounded, and the stored scales, which are those `given` unless that is None.

    `a` broadcasts against `x`, which was of DTYPE.
    """
    stored = _nvfp4_scale(a * lift, g, RULE, DTYPE) if given is None else given
    SCALE: tl.constexpr = RULE.scale
    s = operand_value(stored, SCALE)
    SOURCE: tl.constexpr = DTYPE if given is None else tl.float32  # a caller's scale may be zero, so it is divided by

    if RULE.dialect == "torchao":
        scaled = (x * lift) * tl.div_rn(tl.div_rn(1.0, g), s)
    elif RULE.dialect == "modelopt":
        scaled = _divided(x, lift, s * g, SOURCE, True)
    elif RULE.dialect == "compressed-tensors":
        scaled = _divided(x, lift, tl.div_rn(s, g), SOURCE, True)
    elif RULE.dialect == "jax":
        scaled = ((x * lift) * tl.div_rn(1.0, g)) * tl.minimum(tl.div_rn(1.0, s), FLT_MAX)
    else:
        factor = tl.minimum(tl.div_rn(1.0, s * tl.div_rn(1.0, g)), FLT_MAX)
        if RULE.dialect == "vllm" or RULE.dialect == "vllm-cuda":
            factor = tl.where(s == 0, 1e-8 if RULE.dialect == "vllm" else 0.0, factor)
        scaled = (x * lift) * factor
        if RULE.dialect == "te" or RULE.dialect == "vllm":
            scaled += 0.0  # -0 becomes +0
    if given is not None:
        zero = x * 0.0 if RULE.dialect == "torchao" or RULE.dialect == "vllm-cuda" else 0.0
        scaled = tl.where(scaled != scaled, zero, scaled)
    return scaled, stored


@triton.jit
def mx_scaled(
    x: tl.tensor, a: tl.tensor, given: tl.tensor, carry: tl.tensor, RULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if given is None:
        field = (a.to(tl.uint32, bitcast=True) + carry) >> 23
        stored = tl.maximum(field.to(tl.int32) - RULE.element.max_exponent, 0)
        reciprocal = (254 - stored) << 23  # no scale exceeds 2^126, so this is a normal number
    else:
        stored = given.to(tl.int32)
        reciprocal = tl.maximum((254 - stored) << 23, 1 << 22)
    return x * reciprocal.to(tl.float32, bitcast=True), stored.to(tl.uint8)


@triton.jit
def _power_above(s: tl.tensor, BY_LOG2: tl.constexpr) -> tl.tensor:
    """The least normal power of two that is at least s. A float32 logarithm loses an excess of a few ulp."""
    bits = tl.maximum(s, FLT_MIN).to(tl.int32, bitcast=True)
    fraction = bits & 0x7FFFFF
    if BY_LOG2:
        whole = ((bits >> 23) - 127).to(tl.float32)
        above = whole + fraction.to(tl.float32) * (LOG2_E * 2.0**-23) > whole  # the first term decides it
    else:
        above = fraction != 0
    return ((bits - fraction) + (above.to(tl.int32) << 23)).to(tl.float32, bitcast=True)


@triton.jit
def _float32(VALUE: tl.constexpr) -> tl.tensor:
    return tl.full([], VALUE, tl.float32)


@triton.jit
def _wide_scale(a: tl.tensor, RULE: tl.constexpr, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The stored scale, and the multiplier of a dialect that has one."""
    WIDE: tl.constexpr = RULE.wide
    if RULE.bound is not None:
        a = tl.minimum(a, _float32(RULE.bound))
    if WIDE.least_amax > 0:
        a = tl.maximum(a, _float32(WIDE.least_amax))
    multiplier = tl.div_rn(RULE.element_max, a) if WIDE.element == "multiplier" else a
    if WIDE.scale == "te":
        LARGEST: tl.constexpr = 65504.0 if DTYPE.is_fp16() else (2 - 2.0**-7) * 2.0**127 if DTYPE.is_bf16() else FLT_MAX
        multiplier = tl.where(a == 0, 1.0, tl.where(multiplier > FLT_MAX, LARGEST, multiplier))
        if WIDE.power != "":
            multiplier = (multiplier.to(tl.int32, bitcast=True) & INFINITY).to(tl.float32, bitcast=True)
        s = tl.div_rn(1.0, multiplier)
    else:
        s = a * _float32(1 / RULE.element_max) if WIDE.scale == "product" else tl.div_rn(a, RULE.element_max)
        if WIDE.scale == "plain":
            s = tl.where(a == 0, 1.0, _above_zero(s))
        if WIDE.least_scale > 0:
            s = tl.maximum(s, _float32(WIDE.least_scale))
        if WIDE.power != "":
            s = _power_above(s, WIDE.power == "log2")
    return s, multiplier


@triton.jit
def fp8_scaled(
    x: tl.tensor, a: tl.tensor, given: tl.tensor, RULE: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    WIDE: tl.constexpr = RULE.wide
    if given is None:
        s, multiplier = _wide_scale(a, RULE, DTYPE)
    else:
        s = given
    if given is None and WIDE.element == "multiplier":
        scaled = x * multiplier
    elif WIDE.element != "divided" or (given is None and WIDE.power != ""):  # whose reciprocal is exact
        scaled = x * tl.minimum(tl.div_rn(1.0, s), FLT_MAX)
    else:
        # A quotient can overflow only under a bound or a caller's scale, and then takes a true division.
        scaled = _divided(x, 1.0, s, DTYPE if given is None and RULE.bound is None else tl.float32, False)
    return scaled, s
