"""Wrong formulas for a fake quantizer. Its scales cannot be seen, so each must give the very values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import ml_dtypes
import numpy as np

from fpsim.codec import encode
from fpsim.dialects import dialect_of
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses import Hypothesis
from fpsim.harness.hypotheses.formats import siblings
from fpsim.harness.hypotheses.orders import nibble_orders, scale_orders
from fpsim.harness.hypotheses.powers import MISUSES, misuse
from fpsim.harness.ops.fake_quantize.call import FakeQuantization
from fpsim.harness.ops.quantize.call import LARGEST_SCALE, LEAST_NORMAL_SCALE, SPAN
from fpsim.harness.ops.quantize.diagnosis.elements import JAX_BUG, UNROUNDED
from fpsim.records import Format, Recipe

# Kernels differ in ties, in their floors and in the order of operations, which moves a few elements.
NEARLY_ALL = 0.95
Change = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _as_stored(scales: np.ndarray, ideal: np.ndarray) -> np.ndarray:
    return scales


@dataclass(frozen=True)
class Formula:
    """A right fake quantizer, until a step is replaced.

    `powers` are those of the global scale in the block scales, the elements and the result. `divisor` and `factor` give
    the block scale of the elements and of the result, from the stored one and the ideal.
    """

    dialect: Recipe
    powers: tuple[int, int, int] = (1, 1, 1)
    global_gain: float = 1
    divisor: Change = _as_stored
    factor: Change = _as_stored
    element: Format | None = None
    rearrange: Callable[[np.ndarray], np.ndarray] = np.asarray

    def __call__(self, call: FakeQuantization) -> np.ndarray:
        """NaN where libraries floor the scale in ways of their own."""
        scheme, top = call.scheme, self.dialect.element_max
        for_scales, for_elements, for_result = ((call.right_multiplier * self.global_gain) ** p for p in self.powers)
        ideal = call.block_amax / (top * for_scales)
        if scheme.family == "nvfp4":
            ideal = np.where(ideal < LEAST_NORMAL_SCALE, np.nan, np.minimum(ideal, LARGEST_SCALE))
            scales = values_of(encode(ideal, scheme.scale_format), scheme.scale_format)
        else:
            arithmetic = dialect_of(self.dialect, call.x.dtype)
            stored = arithmetic.stored_scale(call.block_amax.astype(np.float32), np.ones((), np.float32))
            scales = values_of(arithmetic.scale_value(stored))
        scaled = np.clip(call.wide / call.spread(self.divisor(scales, ideal) * for_elements), -top, top)
        elements = values_of(
            self.rearrange(encode(np.nan_to_num(scaled), self.element or scheme.element)), scheme.element
        )
        return np.where(np.isnan(scaled), np.nan, elements * call.spread(self.factor(scales, ideal) * for_result))


def reproduces(formula: Callable[[FakeQuantization], np.ndarray], calls: list[FakeQuantization]) -> bool:
    """Nearly all the values, and nearly all of those that a right quantizer would not give."""
    explained = []
    for call in calls:
        got, predicted = values_of(call.returned), formula(call)
        room = (call.scale_slack + float(ml_dtypes.finfo(call.returned.dtype).eps)) * np.abs(got)
        compared = call.spread(call.judged) & np.isfinite(predicted)
        fits = np.abs(predicted - got) <= room
        if "operation-order" in call.tags or "at-ties" in call.tags or not compared.any():
            continue  # elements on midpoints go either way
        if fits[compared].mean() < 0.5:
            return False
        wrong = compared & ~(np.abs(call.under(call.reference()).values - got) <= room)
        explained.append((fits[compared], fits[wrong]))
    return bool(explained) and all(
        (fits := np.concatenate(part)).size and fits.mean() > NEARLY_ALL for part in zip(*explained, strict=True)
    )


def wrong_formulas(dialect: Recipe) -> Iterator[Hypothesis]:
    right, scheme = Formula(dialect), dialect.scheme
    if scheme.two_level:
        yield Hypothesis(JAX_BUG, replace(right, powers=(1, 0, 1)))
        yield from _wrong_global_scales(right)
    for power in MISUSES:
        raised = partial(lambda power, scales, ideal: scales**power, power)
        yield Hypothesis(misuse("block scale", power, "the elements"), replace(right, divisor=raised))
        yield Hypothesis(misuse("block scale", power, "the result"), replace(right, factor=raised))
    yield from _unrounded_scales(right)
    if scheme.element.bits == 4:
        yield from nibble_orders(lambda rearrange, call: replace(right, rearrange=rearrange)(call))
    for start, step in (
        ("Elements are multiplied by the wrong scales", "factor"),
        ("Elements are divided by the wrong scales", "divisor"),
    ):
        yield from scale_orders(start, partial(_with_moved_scales, right, step))
    for other in siblings(scheme.element):
        if other.signed:
            cause = Cause("wrong-format", f"Elements are encoded as {other}, and read as {scheme.element}.")
            yield Hypothesis(cause, replace(right, element=other))


def _with_moved_scales(right: Formula, step: str, rearrange: Callable, call: FakeQuantization) -> np.ndarray:
    return replace(right, **{step: lambda scales, ideal: rearrange(scales)})(call)  # type: ignore[arg-type]


def _wrong_global_scales(right: Formula) -> Iterator[Hypothesis]:
    for power in MISUSES:
        places = {
            "the elements": (1, power, 1),
            "the block scales": (power, 1, 1),
            "the block scales and the elements": (power, power, 1),
            "the result": (1, 1, power),
        }
        yield from (
            Hypothesis(misuse("global scale", power, place), replace(right, powers=p)) for place, p in places.items()
        )
    for divisor in (6, LARGEST_SCALE, 6 * 240):
        cause = Cause(
            "scale-misapplied",
            f"The values are those under a global scale of amax/{divisor}, not amax/{SPAN}.",
            "global-scale",
        )
        yield Hypothesis(cause, replace(right, global_gain=SPAN / divisor))


def _unrounded_scales(right: Formula) -> Iterator[Hypothesis]:
    def ideal(scales: np.ndarray, ideal: np.ndarray) -> np.ndarray:
        return ideal

    if right.dialect.scheme.scale_format is not None:
        yield Hypothesis(UNROUNDED, replace(right, divisor=ideal))
        sentence = "The block scale is never rounded, so no stored tensor has these values."
        yield Hypothesis(Cause("unrounded-scale", sentence), replace(right, divisor=ideal, factor=ideal))
        return
    for way, rounded in (("up", np.ceil), ("down", np.floor)):
        sentence = f"Elements are divided by the exact scale, and multiplied by it rounded {way} to a power of two."
        factor = partial(lambda rounded, scales, ideal: np.exp2(rounded(np.log2(scales))), rounded)
        yield Hypothesis(Cause("unrounded-scale", sentence), replace(right, factor=factor))
