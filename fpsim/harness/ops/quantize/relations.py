"""The laws that relate a call to its twin. Each has a way to make the second case, and a way to judge the pair."""

from collections.abc import Callable, Sequence

import numpy as np

from fpsim.blocks import block_amax, spread
from fpsim.codec import encode
from fpsim.harness.core.bits import values_of
from fpsim.harness.hypotheses.patterns import is_power_of_two
from fpsim.harness.ops.quantize.call import LARGEST_SCALE, LEAST_NORMAL_SCALE, THRESHOLD_BLUR, Quantization
from fpsim.harness.ops.quantize.laws import LARGEST_SEARCHED
from fpsim.records import Recipe, Scheme


@np.errstate(over="ignore")
def times_power_of_two(x: np.ndarray, given: np.ndarray | None, recipe: Recipe, octaves: int) -> dict | None:
    """The inputs; None if the dtype cannot hold them exactly."""
    moved = np.ldexp(values_of(x), octaves)
    if (values_of(moved.astype(x.dtype)) != moved).any():
        return None
    step = np.float32(2.0 ** (-octaves if recipe.global_divides else octaves))
    return {"x": moved.astype(x.dtype), "global_scale": None if given is None else np.asarray(given * step)}


def with_other_neighbours(x: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Every third block stays, and so does the largest, which sets the global scale."""
    maxima = block_amax(x, scheme)
    largest = maxima.max(axis=-1, keepdims=True) if scheme.global_per_row else maxima.max()
    kept = (np.arange(maxima.size).reshape(maxima.shape) % 3 == 0) | (maxima == largest)
    return np.where(spread(kept, scheme, x.shape), values_of(x), values_of(x) * -0.375).astype(x.dtype)


def with_nan(x: np.ndarray, place: int) -> np.ndarray:
    spoiled = x.copy()
    spoiled.flat[place % x.size] = np.nan
    return spoiled


def _power_of_two(twin: Quantization, call: Quantization) -> np.ndarray:
    gain, scheme = call.tensor_amax / twin.tensor_amax, twin.scheme
    least_normal = 2.0**-14 if twin.x.dtype == np.float16 else 2.0**-126
    blocks = ~twin.any_in_block((twin.wide != 0) & (np.abs(twin.wide) * min(gain, 1) < least_normal))
    if twin.static is None:
        blocks &= twin.self_scaled & call.self_scaled
    if twin.recipe.facts.power_of_two:
        blocks &= np.abs(np.log2(twin.ideal_scales) - np.rint(np.log2(twin.ideal_scales))) > 2 * THRESHOLD_BLUR
    elif twin.recipe.facts.searches:
        blocks &= np.abs(np.log2([twin.block_amax, call.block_amax])).max(axis=0) < np.log2(LARGEST_SEARCHED)
    elif scheme.family == "mx":
        element, significand = scheme.element, 2 * np.frexp(twin.block_amax)[0]
        for threshold in (1, 2, 1.75, element.max / 2.0**element.max_exponent, 2 - 2.0 ** -(element.mantissa_bits + 1)):
            blocks &= np.abs(significand / threshold - 1) > THRESHOLD_BLUR
    elif scheme.family == "nvfp4" and not scheme.two_level:
        ideals = np.array([twin.ideal_scales, call.ideal_scales])
        blocks &= ((ideals >= LEAST_NORMAL_SCALE) & (ideals <= LARGEST_SCALE)).all(axis=0)
    return twin.changes(call, gain=gain) & twin.spread(blocks & twin.judged & call.judged)


def _sign(twin: Quantization, call: Quantization) -> np.ndarray:
    return twin.changes(call, sign=-1) & twin.spread(twin.judged & call.judged)


def _independence(twin: Quantization, call: Quantization) -> np.ndarray:
    kept = ~twin.any_in_block(twin.wide != call.wide)
    return twin.changes(call) & twin.spread(kept & twin.judged & call.judged)


RELATIONS: dict[str, Callable[[Quantization, Quantization], np.ndarray]] = {
    "power-of-two": _power_of_two,
    "sign": _sign,
    "independence": _independence,
}
# By tag, the laws under which a call must have its twin's very bits, and is judged by nothing else.
REPEATS = {"stride": "strides", "state": "purity", "index-overflow": "offsets"}


def _misrounded(call: Quantization, rounding: str, *, inward: bool = False) -> np.ndarray:
    exact = call.wide / call.unit
    codes = encode(np.nextafter(exact, 0) if inward else exact, call.scheme.element, rounding=rounding)
    return call.elements != values_of(codes, call.scheme.element)


def shows_tie_rule(on_ties: Quantization, beside: Sequence[Quantization]) -> bool:
    """Under scales that are powers of two, a multiplier that sends both neighbours the right way is exact."""
    exact_scales = all(is_power_of_two(call.unit)[call.wide != call.recipe.span].all() for call in (on_ties, *beside))
    return len(beside) > 1 and exact_scales and not any(_misrounded(call, "nearest-even").any() for call in beside)


def tie_rule(on_ties: Quantization) -> tuple[str, np.ndarray]:
    """Where ties go, in words, and the elements that break the law. In MX and FP4, libraries send all one way."""
    wrong, scheme = _misrounded(on_ties, "nearest-even"), on_ties.scheme
    must_be_even = scheme.family == "nvfp4" or (scheme.family == "fp8" and scheme.element.bits == 8)
    for words, inward in (("away from zero", False), ("toward zero", True)):
        if not _misrounded(on_ties, "nearest-away", inward=inward).any():
            return words, wrong & must_be_even
    return "by no single rule", wrong
