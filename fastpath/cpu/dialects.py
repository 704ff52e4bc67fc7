"""Each dialect's float32 arithmetic: from a block's largest magnitude `a` to its scale, and on to its elements."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numba.types import float32, float64, int32

from fastpath.cpu.floats import (
    BFLOAT16,
    FLOAT16,
    INFINITY,
    QUIET_NAN,
    Minifloat,
    finite_values,
    float32_bits,
    minifloat,
    narrow,
    round_magnitudes,
    widen,
)
from fastpath.cpu.lanes import Lanes, full, maximum, minimum, switch, when, where
from fpsim.records import Recipe
from fpsim.records.formats import E4M3FN

LARGEST, LEAST = float(np.finfo(np.float32).max), 2.0**-149
SIXTH = float(np.float32(1 / 6))
FRACTION = (1 << 23) - 1
E4M3 = minifloat(E4M3FN)
TIES_TOWARD_ZERO, TIES_TO_EVEN, TIES_AWAY = -1, 0, 1
UNROUNDED, BY_BITS, BY_LOG2 = range(3)  # how a float32 scale is brought up to a power of two
_INPUT_TYPES = {float32: np.float32, BFLOAT16: ml_dtypes.bfloat16, FLOAT16: np.float16}


class Dialect(NamedTuple):
    """A recipe as numbers that a kernel can take."""

    rule: Any  # an index into `_RULES`
    element: Minifloat
    element_max: Any
    max_exponent: Any
    threshold: Any  # for `_mx_threshold`
    wide_scales: Any  # whether they are float32
    nan_scale: Any
    global_divides: Any
    divides: Any  # whether an element is divided by its block's factor, and not multiplied
    unscales_first: Any  # whether it is multiplied by 1/g before that
    zero_sign: Any  # of an element that is exactly zero once scaled: 1 or -1, or 0 if it keeps its own
    ties: Any
    narrows: Any  # whether a scaled element is rounded to the input's type, and only then multiplied by g
    power: Any
    least_amax: Any
    largest_amax: Any
    least_scale: Any  # for `_fp8_floored`
    factor_of_zero: Any  # for `_nvfp4_cuda`, under a scale of zero
    nan_code: Any  # an element's; 0 if it has none


class Level(NamedTuple):
    """An extreme global scale is moved to mid-range, and the elements are lifted by the same power of two."""

    g: Lanes
    lift: Lanes


def level_of(g: Lanes, divides: Lanes) -> Level:
    small, large = where(divides, g > 2.0**110, g < 2.0**-110), where(divides, g < 2.0**-120, g > 2.0**120)
    lift = where(small, 2.0**64, where(large, 2.0**-64, full(1, float32)))
    return Level(where(divides, g / lift, g * lift), lift)


class Block(NamedTuple):
    a: Lanes
    g: Lanes
    dialect: Dialect
    input_type: Any
    static: Lanes  # whether the caller chose the scale,
    given: Lanes  # and then its bits

    def chosen(self, own: Lanes) -> Lanes:
        return where(self.static, self.given.view(own.dtype), own)

    def narrowed(self, value: Lanes) -> Lanes:
        """Rounded to the input's type."""
        return widen(narrow(value, self.input_type))


# The bits of the stored scale, and the factor for the block's elements.
Scale = tuple[Lanes, Lanes]


def _e4m3(b: Block, ratio: Lanes) -> tuple[Lanes, Lanes]:
    code = b.chosen(round_magnitudes(ratio, E4M3).to(int32))
    return code, finite_values(code, E4M3)


def _nvfp4_torchao(b: Block) -> Scale:
    code, s = _e4m3(b, maximum(b.a / 6 / b.g, 2.0**-6))
    return code, 1 / b.g / s


def _nvfp4_modelopt(b: Block) -> Scale:
    ratio = b.a / (6 * b.g)
    code, s = _e4m3(b, where(ratio == 0, 1, maximum(ratio, 2.0**-9)))
    return code, s * b.g


def te_factor(s: Lanes, g: Lanes) -> Lanes:
    return minimum(1 / (s * (1 / g)), LARGEST)


def _nvfp4_te(b: Block) -> Scale:
    code, s = _e4m3(b, b.a * (b.g * SIXTH))
    return code, te_factor(s, b.g)


def _nvfp4_cuda(b: Block) -> Scale:
    code, s = _e4m3(b, b.a * SIXTH * b.g)
    return code, where(s == 0, b.dialect.factor_of_zero, te_factor(s, b.g))


def _nvfp4_compressed_tensors(b: Block) -> Scale:
    ratio = b.narrowed(b.a / 6) * b.g
    code, s = _e4m3(b, where(ratio > 2.0**-10, ratio, 0.125))
    return code, s / b.g


def _nvfp4_jax(b: Block) -> Scale:
    code, s = _e4m3(b, b.a * (1 / b.g) * SIXTH)
    return code, minimum(1 / s, LARGEST)


def _nvfp4_mlx(b: Block) -> Scale:
    code, s = _e4m3(b, b.a / 6)
    return code, where(s == 0, np.inf, s)


def _nvfp4_mlx_experts(b: Block) -> Scale:
    code, s = _e4m3(b, b.narrowed(b.a / 6) * b.g)
    return code, where(s == 0, np.inf, s)


def _e8m0(b: Block, exponent: Lanes) -> Scale:
    """The reciprocal of a power of two is exact, so multiplying by it rounds as dividing would."""
    code = b.chosen(minimum(maximum(exponent + 127, 0), 254))
    return code, maximum((254 - code) << 23, 1 << 22).view(float32)


def _normalized(value: Lanes) -> Lanes:
    """float32 bits with the bias taken out of the exponent, subnormals too."""
    raised = (value * 2.0**24).view(int32) - (24 << 23)
    return where(value < 2.0**-126, raised, value.view(int32)) - (127 << 23)


def _log2_beside_whole(value: Lanes) -> tuple[Lanes, Lanes]:
    """A whole number n within 1 of log2(value), and a float32 that is above, at or below n as the rounded log2 is.

    Rounding reaches n only within 2^-17 of 2^n, and that close the logarithm's first term decides it.
    """
    bits = _normalized(value)
    whole = (bits + (1 << 22)) >> 23
    excess = (bits - (whole << 23) + (127 << 23)).view(float32) - 1
    return whole, excess * float(np.float32(1 / np.log(2))) + whole.to(float32)


def _floor_log2(value: Lanes) -> Lanes:
    whole, logarithm = _log2_beside_whole(value)
    return whole - (logarithm < whole.to(float32))


def _ceil_log2(value: Lanes) -> Lanes:
    whole, logarithm = _log2_beside_whole(value)
    return whole + (logarithm > whole.to(float32))


def _threshold_exponent(b: Block) -> Lanes:
    """a lands in the element's top binade, or in the one below if its fraction field is at the threshold or over."""
    field = (b.a.view(int32) + ((1 << 23) - b.dialect.threshold)) >> 23
    return field - (b.dialect.max_exponent + 127)


def _mx_threshold(b: Block) -> Scale:
    return _e8m0(b, _threshold_exponent(b))


def _mx_triton_kernels(b: Block) -> Scale:
    return _e8m0(b, where(b.a == 0, -127, maximum(_threshold_exponent(b), -126)))


def _mx_rceil(b: Block) -> Scale:
    return _e8m0(b, _ceil_log2(b.a / b.dialect.element_max))


def _mx_gguf(b: Block) -> Scale:
    return _e8m0(b, _floor_log2(b.a) - 2)


def _mx_fbgemm(b: Block) -> Scale:
    return _e8m0(b, _floor_log2(minimum(b.a.view(int32) + (2**21 - 1), INFINITY).view(float32)) - 2)


def _rounded_up(b: Block, s: Lanes) -> Lanes:
    normal = maximum(s, 2.0**-126)
    ways = [
        lambda: [s],
        lambda: [((normal.view(int32) + FRACTION) & INFINITY).view(float32)],
        lambda: [((_ceil_log2(normal) + 127) << 23).view(float32)],
    ]
    return switch(b.dialect.power, ways)[0]


def _by_scale(b: Block, s: Lanes) -> Scale:
    s = b.chosen(_rounded_up(b, s))
    return s.view(int32), when(~b.dialect.divides, lambda: minimum(1 / s, LARGEST), s)


def _by_multiplier(b: Block, s: Lanes, multiplier: Lanes) -> Scale:
    """The multiplier is worked out from a, so under a caller's scale its reciprocal takes over."""
    s = b.chosen(s)
    return s.view(int32), when(b.static, lambda: minimum(1 / s, LARGEST), multiplier)


def _plain_scale(b: Block) -> Lanes:
    return where(b.a == 0, 1, maximum(b.a / b.dialect.element_max, LEAST))


def _narrow_scale(b: Block) -> Lanes:
    s = b.narrowed(b.a / b.dialect.element_max)
    return where(s == 0, _plain_scale(b), s)


def _product_scale(b: Block) -> Lanes:
    return b.a * (1 / b.dialect.element_max.to(float32))


def _fp8_plain(b: Block) -> Scale:
    return _by_scale(b, _plain_scale(b))


def _fp8_torchao(b: Block) -> Scale:
    return _by_scale(b, _narrow_scale(b))


def _fp8_compressed_tensors(b: Block) -> Scale:
    return _by_scale(b, where(b.a == 0, float(ml_dtypes.finfo(_INPUT_TYPES[b.input_type]).eps), _narrow_scale(b)))


def _fp8_floored(b: Block) -> Scale:
    return _by_scale(b, maximum(b.a / b.dialect.element_max, b.dialect.least_scale))


def _fp8_product(b: Block) -> Scale:
    return _by_scale(b, _product_scale(b))


def _fp8_sglang(b: Block) -> Scale:
    return _by_multiplier(b, _product_scale(b), b.dialect.element_max / b.a)


def _fp8_torchao_training(b: Block) -> Scale:
    multiplier = (b.dialect.element_max / maximum(b.a.to(float64), 1e-12)).to(float32)
    return _by_multiplier(b, 1 / multiplier, multiplier)


def _fp8_te(b: Block) -> Scale:
    multiplier, largest = b.dialect.element_max / b.a, float(ml_dtypes.finfo(_INPUT_TYPES[b.input_type]).max)
    multiplier = where(b.a == 0, 1, where(multiplier > LARGEST, largest, multiplier))
    multiplier = where(b.dialect.power == UNROUNDED, multiplier, (multiplier.view(int32) & INFINITY).view(float32))
    return _by_multiplier(b, 1 / multiplier, multiplier)


def _fp8_transformers(b: Block) -> Scale:
    multiplier = where(b.a == 0, 1, minimum(1 / b.a * b.dialect.element_max, LARGEST))
    s = _rounded_up(b, 1 / multiplier)
    return _by_multiplier(b, s, where(b.dialect.power == UNROUNDED, multiplier, 1 / s))


class _Steps(NamedTuple):
    rule: Callable[[Block], Scale]
    divides: bool = False
    unscales_first: bool = False
    zero: str = "kept"  # the sign of an exact zero: kept, "positive" or "negative"; "none" drops every -0
    ties: int = TIES_TO_EVEN
    fp4_only: bool = False  # whether `zero` and `ties` are the usual ones in other formats
    power: int = UNROUNDED
    least_amax: float = 0.0
    least_scale: float = 0.0
    least_scale_over_max: float = 0.0  # the same, as a multiple of 1/Q
    factor_of_zero: float = LARGEST


def _with_ue8m0(name: str, steps: _Steps, power: int, **changes: Any) -> dict[tuple[str, str], _Steps]:
    return {("fp8", name): steps, ("fp8", f"{name}-ue8m0"): steps._replace(power=power, **changes)}


_DEEPGEMM = _Steps(_fp8_floored, zero="none", ties=TIES_TOWARD_ZERO, fp4_only=True, least_amax=1e-4)
_STEPS = {
    ("nvfp4", "torchao"): _Steps(_nvfp4_torchao),
    ("nvfp4", "modelopt"): _Steps(_nvfp4_modelopt, divides=True, zero="positive"),
    ("nvfp4", "quark"): _Steps(_nvfp4_modelopt, divides=True, zero="none"),
    ("nvfp4", "te"): _Steps(_nvfp4_te, zero="positive"),
    ("nvfp4", "compressed-tensors"): _Steps(_nvfp4_compressed_tensors, divides=True, zero="positive"),
    ("nvfp4", "jax"): _Steps(_nvfp4_jax, unscales_first=True),
    ("nvfp4", "vllm"): _Steps(_nvfp4_cuda, zero="positive", factor_of_zero=1e-8),
    ("nvfp4", "vllm-cuda"): _Steps(_nvfp4_cuda, factor_of_zero=0.0),
    ("nvfp4", "flashinfer"): _Steps(_nvfp4_cuda),
    ("nvfp4", "mlx"): _Steps(_nvfp4_mlx, divides=True),
    ("nvfp4", "mlx-experts"): _Steps(_nvfp4_mlx_experts, divides=True),
    ("mx", "ocp"): _Steps(_mx_threshold),
    ("mx", "round-up"): _Steps(_mx_threshold),
    ("mx", "torchao-ceil"): _Steps(_mx_threshold),
    ("mx", "torchao-even"): _Steps(_mx_threshold),
    ("mx", "quark"): _Steps(_mx_threshold, zero="none"),
    ("mx", "compressed-tensors"): _Steps(_mx_threshold, zero="positive", fp4_only=True),
    ("mx", "triton-kernels"): _Steps(_mx_triton_kernels, ties=TIES_AWAY),
    ("mx", "torchao-rceil"): _Steps(_mx_rceil),
    ("mx", "modelopt"): _Steps(_mx_rceil, zero="negative", ties=TIES_TOWARD_ZERO),
    ("mx", "gguf"): _Steps(_mx_gguf, zero="none", ties=TIES_TOWARD_ZERO),
    ("mx", "fbgemm"): _Steps(_mx_fbgemm, ties=TIES_AWAY),
    ("fp8", "plain"): _Steps(_fp8_plain, divides=True),
    ("fp8", "rocm224"): _Steps(_fp8_plain, divides=True),
    ("fp8", "ue8m0"): _Steps(_fp8_plain, divides=True, power=BY_BITS),
    ("fp8", "torchao"): _Steps(_fp8_torchao, divides=True),
    ("fp8", "torchao-training"): _Steps(_fp8_torchao_training),
    ("fp8", "compressed-tensors"): _Steps(_fp8_compressed_tensors, divides=True, zero="positive"),
    ("fp8", "vllm-token"): _Steps(_fp8_floored, least_scale_over_max=1 / 512),
    **_with_ue8m0("deepgemm", _DEEPGEMM, BY_BITS),
    **_with_ue8m0("deepseek", _Steps(_fp8_floored, divides=True, least_amax=1e-4), BY_LOG2),
    **_with_ue8m0("vllm", _Steps(_fp8_floored, divides=True, least_scale_over_max=1 / 512), BY_LOG2),
    **_with_ue8m0("vllm-cuda", _Steps(_fp8_floored, least_amax=1e-10), BY_BITS, least_scale=1e-10),
    **_with_ue8m0("vllm-triton", _Steps(_fp8_product, divides=True, least_amax=1e-10), BY_LOG2),
    **_with_ue8m0("sglang", _Steps(_fp8_sglang, least_amax=1e-10), BY_BITS, rule=_fp8_product),
    **_with_ue8m0("te", _Steps(_fp8_te), BY_BITS),
    **_with_ue8m0("transformers", _Steps(_fp8_transformers), BY_LOG2),
}
_RULES = list(dict.fromkeys(steps.rule for steps in _STEPS.values()))


@lru_cache(maxsize=256)
def dialect_of(recipe: Recipe) -> Dialect:
    scheme, fmt = recipe.scheme, recipe.scheme.element
    name = "te" if recipe.facts.searches else recipe.facts.alias or recipe.dialect  # `searching` chooses the scales
    steps = _STEPS[scheme.family, name]
    if steps.fp4_only and fmt.bits != 4:
        steps = steps._replace(zero="kept", ties=TIES_TO_EVEN)
    element = minifloat(fmt)._replace(ceiling=float32_bits(recipe.element_max))
    thresholds = {
        "round-up": (element.ceiling & FRACTION) + 1,
        "triton-kernels": (element.ceiling & FRACTION) + 1,
        "torchao-ceil": 1,
        "torchao-even": (1 << 23) - (1 << (22 - fmt.mantissa_bits)),
        "quark": 3 << 21,
        "compressed-tensors": 3 << 21,
    }
    return Dialect(
        rule=_RULES.index(steps.rule),
        element=element._replace(unsigned_zero=fmt.sign_mask) if steps.zero == "none" else element,
        element_max=recipe.element_max,
        max_exponent=fmt.max_exponent,
        threshold=thresholds.get(name, 1 << 23),
        wide_scales=scheme.scale_format is None,
        nan_scale=scheme.scale_format.nan_code if scheme.scale_format else QUIET_NAN,
        global_divides=recipe.global_divides,
        divides=steps.divides,
        unscales_first=steps.unscales_first,
        zero_sign={"positive": 1, "negative": -1}.get(steps.zero, 0),
        ties=steps.ties,
        narrows=recipe.facts.narrows_elements,
        power=steps.power,
        least_amax=max(steps.least_amax, float(recipe.floor or 0)),
        largest_amax=float(recipe.bound or np.inf),
        least_scale=max(steps.least_scale, steps.least_scale_over_max / recipe.element_max),
        factor_of_zero=steps.factor_of_zero,
        nan_code=fmt.nan_code or 0,
    )


def block_scale(block: Block) -> list[Lanes]:
    block = block._replace(a=maximum(minimum(block.a, block.dialect.largest_amax), block.dialect.least_amax))
    return switch(block.dialect.rule, [partial(rule, block) for rule in _RULES])


@np.errstate(over="ignore")
def automatic_scale(recipe: Recipe, tensor_amax: float, dtype: np.dtype) -> np.float32:
    """The global scale of a tensor of `dtype` whose largest finite magnitude is `tensor_amax`."""
    largest, span = np.float32(tensor_amax), np.float32(recipe.span)
    if tensor_amax == 0:
        return np.float32(1)
    if not recipe.global_divides:
        return max(largest / span, np.float32(LEAST))
    if recipe.dialect != "compressed-tensors":
        return min(span / largest, np.float32(LARGEST))
    inverse = 1 / largest
    narrowed = np.float32(dtype.type(np.float32(dtype.type(inverse)) * span))
    return narrowed if narrowed < np.inf else min(inverse * span, np.float32(LARGEST))
