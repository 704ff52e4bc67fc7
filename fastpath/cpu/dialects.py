"""Each dialect's float32 arithmetic: from a block's largest magnitude `a` to its scale, and on to its elements."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numba.types import float32, float64, int32

from fastpath.cpu.floats import (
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
from fastpath.cpu.lanes import Lanes, maximum, minimum, switch, where
from fpsim.records import Recipe
from fpsim.records.formats import E4M3FN

LARGEST, LEAST = float(np.finfo(np.float32).max), 2.0**-149
SIXTH = float(np.float32(1 / 6))
FRACTION = (1 << 23) - 1
E4M3 = minifloat(E4M3FN)
TIES_TOWARD_ZERO, TIES_TO_EVEN, TIES_AWAY = -1, 0, 1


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


class Block(NamedTuple):
    a: Lanes
    g: Lanes
    dialect: Dialect
    input_type: Any

    def narrowed(self, value: Lanes) -> Lanes:
        """Rounded to the input's type."""
        return widen(narrow(value, self.input_type))


# The bits of the stored scale, and the factor for the block's elements.
Scale = tuple[Lanes, Lanes]


def _e4m3(ratio: Lanes) -> tuple[Lanes, Lanes]:
    code = round_magnitudes(ratio, E4M3).to(int32)
    return code, finite_values(code, E4M3)


def _nvfp4_torchao(b: Block) -> Scale:
    code, s = _e4m3(maximum(b.a / 6 / b.g, 2.0**-6))
    return code, 1 / b.g / s


def _nvfp4_modelopt(b: Block) -> Scale:
    ratio = b.a / (6 * b.g)
    code, s = _e4m3(where(ratio == 0, 1, maximum(ratio, 2.0**-9)))
    return code, s * b.g


def _nvfp4_te(b: Block) -> Scale:
    code, s = _e4m3(b.a * (b.g * SIXTH))
    return code, minimum(1 / (s * (1 / b.g)), LARGEST)


def _nvfp4_compressed_tensors(b: Block) -> Scale:
    ratio = b.narrowed(b.a / 6) * b.g
    code, s = _e4m3(where(ratio > 2.0**-10, ratio, 0.125))
    return code, s / b.g


def _nvfp4_jax(b: Block) -> Scale:
    code, s = _e4m3(b.a * (1 / b.g) * SIXTH)
    return code, minimum(1 / s, LARGEST)


def _e8m0(exponent: Lanes) -> Scale:
    """The reciprocal of a power of two is exact, so multiplying by it rounds as dividing would."""
    code = minimum(maximum(exponent + 127, 0), 254)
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


def _mx_threshold(b: Block) -> Scale:
    """a lands in the element's top binade, or in the one below if its fraction field is at the threshold or over."""
    field = (b.a.view(int32) + ((1 << 23) - b.dialect.threshold)) >> 23
    return _e8m0(field - (b.dialect.max_exponent + 127))


def _mx_rceil(b: Block) -> Scale:
    whole, logarithm = _log2_beside_whole(b.a / b.dialect.element_max)
    return _e8m0(whole + (logarithm > whole.to(float32)))


def _mx_gguf(b: Block) -> Scale:
    return _e8m0(_floor_log2(b.a) - 2)


def _mx_fbgemm(b: Block) -> Scale:
    return _e8m0(_floor_log2(minimum(b.a.view(int32) + (2**21 - 1), INFINITY).view(float32)) - 2)


def _fp8_plain(b: Block) -> Scale:
    s = where(b.a == 0, 1, maximum(b.a / b.dialect.element_max, LEAST))
    return s.view(int32), s


def _fp8_torchao(b: Block) -> Scale:
    s = b.narrowed(b.a / b.dialect.element_max)
    s = where(s == 0, _fp8_plain(b)[1], s)
    return s.view(int32), s


def _fp8_torchao_training(b: Block) -> Scale:
    multiplier = (b.dialect.element_max / maximum(b.a.to(float64), 1e-12)).to(float32)
    return (1 / multiplier).view(int32), multiplier


class _Steps(NamedTuple):
    rule: Callable[[Block], Scale]
    divides: bool = False
    unscales_first: bool = False
    zero: str = "kept"  # the sign of an exact zero: kept, "positive" or "negative"; "none" drops every -0
    ties: int = TIES_TO_EVEN


_STEPS = {
    ("nvfp4", "torchao"): _Steps(_nvfp4_torchao),
    ("nvfp4", "modelopt"): _Steps(_nvfp4_modelopt, divides=True, zero="positive"),
    ("nvfp4", "te"): _Steps(_nvfp4_te, zero="positive"),
    ("nvfp4", "compressed-tensors"): _Steps(_nvfp4_compressed_tensors, divides=True, zero="positive"),
    ("nvfp4", "jax"): _Steps(_nvfp4_jax, unscales_first=True),
    ("mx", "ocp"): _Steps(_mx_threshold),
    ("mx", "round-up"): _Steps(_mx_threshold),
    ("mx", "torchao-floor"): _Steps(_mx_threshold),
    ("mx", "torchao-ceil"): _Steps(_mx_threshold),
    ("mx", "torchao-even"): _Steps(_mx_threshold),
    ("mx", "compressed-tensors"): _Steps(_mx_threshold, zero="positive"),
    ("mx", "torchao-rceil"): _Steps(_mx_rceil),
    ("mx", "jax"): _Steps(_mx_threshold),
    ("mx", "modelopt"): _Steps(_mx_rceil, zero="negative", ties=TIES_TOWARD_ZERO),
    ("mx", "gguf"): _Steps(_mx_gguf, zero="none", ties=TIES_TOWARD_ZERO),
    ("mx", "fbgemm"): _Steps(_mx_fbgemm, ties=TIES_AWAY),
    ("fp8", "plain"): _Steps(_fp8_plain, divides=True),
    ("fp8", "rocm224"): _Steps(_fp8_plain, divides=True),
    ("fp8", "torchao"): _Steps(_fp8_torchao, divides=True),
    ("fp8", "torchao-training"): _Steps(_fp8_torchao_training),
}
_RULES = list(dict.fromkeys(steps.rule for steps in _STEPS.values()))


@lru_cache(maxsize=256)
def dialect_of(recipe: Recipe) -> Dialect:
    scheme, fmt = recipe.scheme, recipe.scheme.element
    steps = _STEPS[scheme.family, recipe.dialect]
    element = minifloat(fmt)._replace(ceiling=float32_bits(recipe.element_max))
    thresholds = {
        "round-up": (element.ceiling & FRACTION) + 1,
        "jax": (element.ceiling & FRACTION) + 1,
        "torchao-ceil": 1,
        "torchao-even": (1 << 23) - (1 << (22 - fmt.mantissa_bits)),
        "compressed-tensors": 3 << 21,
    }
    return Dialect(
        rule=_RULES.index(steps.rule),
        element=element._replace(unsigned_zero=fmt.sign_mask) if steps.zero == "none" else element,
        element_max=recipe.element_max,
        max_exponent=fmt.max_exponent,
        threshold=thresholds.get(recipe.dialect, 1 << 23),
        wide_scales=scheme.scale_format is None,
        nan_scale=scheme.scale_format.nan_code if scheme.scale_format else QUIET_NAN,
        global_divides=recipe.global_divides,
        divides=steps.divides,
        unscales_first=steps.unscales_first,
        zero_sign={"positive": 1, "negative": -1}.get(steps.zero, 0) if fmt.bits == 4 else 0,
        ties=steps.ties,
    )


def block_scale(block: Block) -> list[Lanes]:
    return switch(block.dialect.rule, [partial(rule, block) for rule in _RULES])


@np.errstate(over="ignore")
def automatic_scale(recipe: Recipe, tensor_amax: float, dtype: np.dtype) -> np.float32:
    """The global scale of a tensor of `dtype` whose largest finite magnitude is `tensor_amax`."""
    largest, span = np.float32(tensor_amax), np.float32(6 * 448)
    if tensor_amax == 0:
        return np.float32(1)
    if not recipe.global_divides:
        return max(largest / span, np.float32(LEAST))
    if recipe.dialect == "te":
        return min(span / largest, np.float32(LARGEST))
    inverse = 1 / largest
    narrowed = np.float32(dtype.type(np.float32(dtype.type(inverse)) * span))
    return narrowed if narrowed < np.inf else min(inverse * span, np.float32(LARGEST))
