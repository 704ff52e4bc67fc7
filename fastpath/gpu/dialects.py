"""Each dialect's float32 arithmetic as device functions.

x is an element, a its block's largest magnitude, s the block's scale and g the global scale as the dialect stores it.
Division is never `/`, which compiles to an approximation.
"""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from fastpath.gpu.codec import Codec, codec_for
from fastpath.gpu.constant import Constant
from fastpath.gpu.numerics import SIGN, narrow, nearest_code, operand_value, widen
from fastpath.gpu.runtime import INTERPRETED
from fpsim.records import SCHEMES, Recipe

# Older interpreters round the product in `tl.fma`, and keep NaN in `tl.minimum`.
FUSED = tl.constexpr(not INTERPRETED or tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9))
FLT_MAX = tl.constexpr((2 - 2.0**-23) * 2.0**127)
SPAN = tl.constexpr(6.0 * 448)
SIXTH = tl.constexpr(1 / 6)

_SUPPORTED = {
    "nvfp4": ("torchao", "modelopt", "te", "compressed-tensors", "jax"),
    "mx": ("ocp", "round-up", "torchao-floor", "torchao-ceil", "torchao-even"),
    "fp8": ("plain", "rocm224"),
}
RECIPES = [
    Recipe(scheme, dialect).name
    for scheme in SCHEMES.values()
    for dialect in scheme.dialects
    if dialect in _SUPPORTED[scheme.family]
]


@dataclass(frozen=True)
class Rule(Constant):
    """What a kernel knows of a recipe at compile time."""

    family: str
    dialect: str  # NVFP4's; the other families' dialects differ by a number and share their kernels
    element: Codec
    scale: Codec | None
    element_max: float
    global_divides: bool


@cache
def rule_for(recipe: Recipe, target: GPUTarget | None) -> Rule:
    scheme = recipe.scheme
    return Rule(
        scheme.family,
        recipe.dialect if scheme.family == "nvfp4" else "",
        codec_for(scheme.element, target),
        None if scheme.scale_format is None else codec_for(scheme.scale_format, target),
        recipe.element_max,
        recipe.global_divides,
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
        choices = ", ".join(dialect for dialect in recipe.scheme.dialects if dialect in supported)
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
    if RULE.dialect == "te":
        g = tl.minimum(tl.div_rn(SPAN, amax), FLT_MAX)
    elif RULE.dialect == "compressed-tensors":
        reciprocal = tl.div_rn(1.0, amax)
        g = widen(narrow(widen(narrow(reciprocal, DTYPE)) * SPAN, DTYPE))
        g = tl.where(g <= FLT_MAX, g, tl.minimum(reciprocal * SPAN, FLT_MAX))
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
def nvfp4_scaled(
    x: tl.tensor, a: tl.tensor, g: tl.tensor, lift: tl.tensor, RULE: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The elements, ready to be rounded, and the stored scales. `a` broadcasts against `x`, which was of DTYPE."""
    a *= lift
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
    else:
        ratio = (a * tl.div_rn(1.0, g)) * SIXTH
    SCALE: tl.constexpr = RULE.scale
    stored = nearest_code(ratio, SCALE, SCALE.max).to(tl.uint8)
    s = operand_value(stored, SCALE)

    if RULE.dialect == "torchao":
        scaled = (x * lift) * tl.div_rn(tl.div_rn(1.0, g), s)
    elif RULE.dialect == "modelopt":
        scaled = _divided(x, lift, s * g, DTYPE, True)
    elif RULE.dialect == "te":
        scaled = (x * lift) * tl.minimum(tl.div_rn(1.0, s * tl.div_rn(1.0, g)), FLT_MAX) + 0.0  # -0 becomes +0
    elif RULE.dialect == "compressed-tensors":
        scaled = _divided(x, lift, tl.div_rn(s, g), DTYPE, True)
    else:
        scaled = ((x * lift) * tl.div_rn(1.0, g)) * tl.minimum(tl.div_rn(1.0, s), FLT_MAX)
    return scaled, stored


@triton.jit
def mx_scaled(x: tl.tensor, a: tl.tensor, carry: tl.tensor, RULE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    field = (a.to(tl.uint32, bitcast=True) + carry) >> 23
    stored = tl.maximum(field.to(tl.int32) - RULE.element.max_exponent, 0)
    # No scale exceeds 2^126, so its reciprocal is exact and a normal number.
    return x * ((254 - stored) << 23).to(tl.float32, bitcast=True), stored.to(tl.uint8)


@triton.jit
def fp8_scaled(x: tl.tensor, a: tl.tensor, RULE: tl.constexpr, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    s = tl.where(a == 0, 1.0, _above_zero(tl.div_rn(a, RULE.element_max)))
    return _divided(x, 1.0, s, DTYPE, False), s
