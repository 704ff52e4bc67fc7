"""Device functions that round and decode. Codes are int32 here, and only their low byte counts.

Triton's interpreter gets FP8 and bfloat16 casts wrong, so these work on bit patterns. Where a float operation does the
rounding, any product in it is exact: the result is the same whether or not `tl.fma` is fused.
"""

import triton
import triton.language as tl

from fastpath.gpu import runtime
from fastpath.gpu.codec import Cast

INTERPRETED = tl.constexpr(runtime.INTERPRETED)
SIGN = tl.constexpr(-0x80000000)
MAGNITUDE = tl.constexpr(0x7FFFFFFF)
INFINITY = tl.constexpr(0x7F800000)
QUIET_NAN = tl.constexpr(0x7FC00000)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """float32 from float32, float16 or bfloat16. A GPU's convert drops the sign of a float16 NaN."""
    if x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """float32 rounded to nearest-even in float32, float16 or bfloat16."""
    if INTERPRETED and DTYPE.is_bf16():
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x != x, QUIET_NAN, bits + 0x7FFF + ((bits >> 16) & 1))
        result = (rounded >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def nearest_code(x: tl.tensor, FORMAT: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """The nearest-even code of float32 `x` clamped to +-LIMIT, in an ordinary format. In software NaN saturates."""
    if FORMAT.native and FORMAT.max == LIMIT:
        code = x.to(tl.float8e4nv if FORMAT.mantissa_bits == 3 else tl.float8e5).to(tl.uint8, bitcast=True).to(tl.int32)
    else:
        DROPPED: tl.constexpr = 23 - FORMAT.mantissa_bits
        LEAST_FIELD: tl.constexpr = 127 + FORMAT.min_exponent
        magnitude = tl.minimum(tl.abs(x), LIMIT)
        binade = tl.maximum(magnitude.to(tl.int32, bitcast=True) & INFINITY, LEAST_FIELD << 23)
        # Adding a float whose last place is the format's spacing rounds to that spacing, and leaves the number of
        # steps in the low bits. Those start at an even offset, which cancels the difference between the two biases.
        OFFSET: tl.constexpr = 256 - (LEAST_FIELD << FORMAT.mantissa_bits) % 256
        ADDEND: tl.constexpr = (1 << DROPPED) * (1.0 + OFFSET / (1 << 23))
        steps = tl.fma(binade.to(tl.float32, bitcast=True), ADDEND, magnitude).to(tl.int32, bitcast=True)
        code = steps + (binade >> DROPPED)
        sign = (x.to(tl.int32, bitcast=True) >> (32 - FORMAT.bits)) & FORMAT.sign_mask
        if FORMAT.specials == "fnuz":
            sign &= code + FORMAT.magnitude_mask  # carries into the sign's place unless the code is zero
        code |= sign
    return code


@triton.jit
def _is_negative(x: tl.tensor) -> tl.tensor:
    """The sign bit, which must be read before `widen` for NaN."""
    return x.to(tl.core.get_int_dtype(x.dtype.primitive_bitwidth, True), bitcast=True) < 0


@triton.jit
def with_nans(code: tl.tensor, x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The format's NaN in place of `code` where `x`, which has not been widened, is NaN."""
    wide = widen(x)
    nan_code = FORMAT.nan_code
    if FORMAT.specials == "fn" or FORMAT.specials == "ieee":
        nan_code = tl.where(_is_negative(x), FORMAT.nan_code | FORMAT.sign_mask, FORMAT.nan_code)
    return tl.where(wide != wide, nan_code, code)


@triton.jit
def saturated_code(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """`encode` with its defaults, into an ordinary format, of anything that `widen` takes."""
    return with_nans(nearest_code(widen(x), FORMAT, FORMAT.max), x, FORMAT)


@triton.jit
def rounded_code(x: tl.tensor, random_bits: tl.tensor, cast: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    """`encode` of any wide float under any `codec.Cast`. `random_bits` is unsigned, and None unless stochastic."""
    DOUBLE: tl.constexpr = x.dtype == tl.float64
    PLACES: tl.constexpr = 52 if DOUBLE else 23
    BIAS: tl.constexpr = 1023 if DOUBLE else 127
    TOP: tl.constexpr = (2 * BIAS + 1) << PLACES
    cast = Cast(*[tl.cast(number, tl.int32) for number in cast])
    negative = _is_negative(x)
    bits = x.to(tl.int64, bitcast=True) if DOUBLE else widen(x).to(tl.int32, bitcast=True)
    magnitude = bits & (TOP + (1 << PLACES) - 1)

    # A format without subnormals has no zero: less than its least value becomes that, which may be 2^-127.
    least_field = (cast.subnormals - cast.bias + BIAS).to(bits.dtype)
    clamped = tl.maximum(magnitude, tl.maximum(least_field << PLACES, 1 << (PLACES - 1)) * (1 - cast.subnormals))
    field = tl.maximum(clamped >> PLACES, 1)
    significand = clamped - ((field - 1) << PLACES)
    binade = tl.maximum(clamped >> PLACES, least_field)
    dropped = binade - field + (PLACES - cast.mantissa_bits)
    shift = tl.minimum(dropped, PLACES + 2)  # any further, and all of it is still under half a step
    steps = significand >> shift
    rest = significand - (steps << shift)
    code = ((binade + (cast.bias - BIAS - 1)) << cast.mantissa_bits) + steps

    if ROUNDING == "nearest-even":
        odd = tl.where(cast.subnormals != 0, code, steps) & 1
        code += ((2 * rest + odd - 1) >> shift) > 0
    elif ROUNDING == "nearest-away":
        code += (2 * rest) >> shift
    elif ROUNDING == "stochastic":
        WIDTH: tl.constexpr = random_bits.dtype.primitive_bitwidth
        excess = (dropped - WIDTH).to(tl.int64)
        fraction = (rest.to(tl.int64) << tl.maximum(-excess, 0)) >> tl.minimum(tl.maximum(excess, 0), 63)
        code += ((fraction + random_bits.to(tl.int64)) >> WIDTH).to(code.dtype)
    elif ROUNDING == "toward-zero":
        code = tl.minimum(code, cast.max_code)
    else:
        outward = negative if ROUNDING == "down" else ~negative
        code = tl.where(outward, code + (rest != 0), tl.minimum(code, cast.max_code))

    code = code.to(tl.int32)
    code = tl.where(magnitude == TOP, cast.infinity_code, tl.where(code > cast.max_code, cast.overflow_code, code))
    signed = code | tl.where(code == 0, cast.zero_sign, cast.sign)
    code = tl.where(negative, tl.where((magnitude != 0) & (cast.sign == 0), cast.negative_code, signed), code)
    return tl.where(magnitude > TOP, tl.where(negative, cast.nan_code | cast.nan_sign, cast.nan_code), code)


@triton.jit
def finite_value(code: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The float32 value of an int32 code, read as if no code were special."""
    placed = (code & FORMAT.magnitude_mask) << (23 - FORMAT.mantissa_bits)
    if FORMAT.ordinary:
        sign = (code & FORMAT.sign_mask) << (32 - FORMAT.bits)
        value = (placed | sign).to(tl.float32, bitcast=True) * (2.0 ** (127 - FORMAT.bias))
    else:
        # Only 2^-127 is a normal number here and a subnormal one in float32.
        value = tl.maximum(placed + ((127 - FORMAT.bias) << 23), 1 << 22).to(tl.float32, bitcast=True)
        if FORMAT.subnormals:
            STEP_FIELD: tl.constexpr = 127 + FORMAT.min_exponent - FORMAT.mantissa_bits
            step = tl.full([], STEP_FIELD << 23 if STEP_FIELD else 1 << 22, tl.int32).to(tl.float32, bitcast=True)
            value = tl.where(placed >> 23 == 0, (code & FORMAT.magnitude_mask).to(tl.float32) * step, value)
        if FORMAT.sign_mask != 0:
            sign = (code & FORMAT.sign_mask) << (32 - FORMAT.bits)
            value = (value.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    return value


@triton.jit
def code_value(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """`decode`: the float32 value of each code. A NaN has its code's sign."""
    code = codes.to(tl.int32)
    value = finite_value(code, FORMAT)
    if FORMAT.specials != "none":
        magnitude = code & FORMAT.magnitude_mask
        special = QUIET_NAN | ((code & FORMAT.sign_mask) << (32 - FORMAT.bits))
        if FORMAT.specials == "ieee":
            special = tl.where(magnitude == FORMAT.max_code + 1, special ^ (QUIET_NAN - INFINITY), special)
        is_special = code == FORMAT.nan_code if FORMAT.specials == "fnuz" else magnitude > FORMAT.max_code
        value = tl.where(is_special, special.to(tl.float32, bitcast=True), value)
    return value


@triton.jit
def operand_value(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """`code_value` of uint8 codes for use in arithmetic, where any NaN will do. With no FORMAT they are float32."""
    if FORMAT is None:
        value = codes
    elif FORMAT.native:
        value = codes.to(tl.float8e4nv if FORMAT.mantissa_bits == 3 else tl.float8e5, bitcast=True).to(tl.float32)
    else:
        value = code_value(codes, FORMAT)
    return value
