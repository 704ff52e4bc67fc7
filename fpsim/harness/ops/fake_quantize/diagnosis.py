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
from fpsim.harness.hypotheses.formats import other_formats
from fpsim.harness.hypotheses.orders import Rearrange, nibble_orders, scale_orders
from fpsim.harness.hypotheses.powers import MISUSES, misuse
from fpsim.harness.ops.fake_quantize.call import FakeQuantization
from fpsim.harness.ops.quantize.call import LARGEST_SCALE, LEAST_NORMAL_SCALE, SPAN
from fpsim.harness.ops.quantize.diagnosis.elements import JAX_BUG, UNROUNDED
from fpsim.harness.ops.quantize.laws import nearest_codes
from fpsim.records import Format, Recipe
from fpsim.records.formats import E4M3FN

# What amax is divided by when 6, 448 or both are left out of a global scale, or fnuz's 240 is taken for 448.
WRONG_SPANS = (LARGEST_SCALE, 6, 1, 6 * 240)
# From the stored block scales and the ideal ones.
Change = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _as_stored(scales: np.ndarray, ideal: np.ndarray) -> np.ndarray:
    return scales


def _unrounded(scales: np.ndarray, ideal: np.ndarray) -> np.ndarray:
    return ideal


def _raised(power: int, scales: np.ndarray, ideal: np.ndarray) -> np.ndarray:
    return scales**power


def _changed(change: Rearrange) -> Change:
    return lambda scales, ideal: change(scales)


@dataclass(frozen=True)
class Formula:
    """A right fake quantizer, until a step is replaced.

    `powers` are those of the global scale in the block scales, the elements and the result. `divisor` and `factor` give
    the block scale of the elements and of the result. Codes are made in one format, and read in the right one.
    """

    dialect: Recipe
    global_scale: Callable[[FakeQuantization], np.ndarray | float] = lambda call: call.right_multiplier
    powers: tuple[int, int, int] = (1, 1, 1)
    divisor: Change = _as_stored
    factor: Change = _as_stored
    scale_format: Format = E4M3FN
    element: Format | None = None
    rearrange: Rearrange = np.asarray

    def __call__(self, call: FakeQuantization) -> np.ndarray:
        """Two tensors, with ties sent down and up. They are NaN in a block on whose scale kernels differ."""
        scheme, top = call.scheme, self.dialect.element_max
        for_scales, for_elements, for_result = (np.power(self.global_scale(call), float(p)) for p in self.powers)
        ideal, nudges = call.block_amax / (top * for_scales), (1 - call.scale_slack, 1 + call.scale_slack)
        if scheme.family == "nvfp4":
            low, high = (values_of(encode(ideal * nudge, self.scale_format), E4M3FN) for nudge in nudges)
            scales = np.where((low == high) & (ideal >= LEAST_NORMAL_SCALE), low, np.nan)
            ideal = np.where(np.isnan(scales), np.nan, np.minimum(ideal, LARGEST_SCALE))
        else:
            arithmetic = dialect_of(self.dialect, call.x.dtype)
            stored = arithmetic.stored_scale(call.block_amax.astype(np.float32), np.ones((), np.float32))
            scales = values_of(arithmetic.scale_value(stored))
        if call.static is not None:
            scales = ideal = values_of(call.static, scheme.scale_format)
        scaled = call.wide / call.spread(self.divisor(scales, ideal) * for_elements)
        unit = np.where(np.isnan(scaled), np.nan, call.spread(self.factor(scales, ideal) * for_result))
        codes = encode(np.clip(np.multiply.outer(nudges, scaled), -top, top), self.element or scheme.element)
        return values_of(self.rearrange(codes), scheme.element) * unit


def reproduces(calls: list[FakeQuantization], formula: Callable[[FakeQuantization], np.ndarray]) -> bool:
    """Every value that the formula predicts, and among those some that are wrong."""
    explains = False
    for call in calls:
        got, limits = values_of(call.returned), ml_dtypes.finfo(call.returned.dtype)
        room = (call.scale_slack + float(limits.eps)) * np.abs(got) + float(limits.smallest_subnormal)
        predicted = formula(call)
        compared = call.spread(call.domain & (call.block_amax > 0)) & np.isfinite(predicted).all(axis=0)
        if (compared & ~(np.abs(predicted - got) <= room).any(axis=0)).any():
            return False
        explains = explains or bool((compared & (call.off_grid | nearest_codes(call, call.domain))).any())
    return explains


def wrong_formulas(dialect: Recipe) -> Iterator[Hypothesis]:
    right, scheme = Formula(dialect), dialect.scheme
    if scheme.two_level:
        yield from _wrong_global_scales(right)
    for power in MISUSES:
        raised = partial(_raised, power)
        yield Hypothesis(misuse("block scale", power, "the elements"), replace(right, divisor=raised))
        yield Hypothesis(misuse("block scale", power, "the result"), replace(right, factor=raised))
    yield from _unrounded_scales(right)
    if scheme.family == "nvfp4":
        yield from other_formats(
            E4M3FN, "Block scales are stored", lambda f, call: replace(right, scale_format=f)(call)
        )
    if scheme.element.bits == 4:
        yield from nibble_orders(lambda move, call: replace(right, rearrange=move)(call))
    start = "Elements are {} by the wrong scales"
    yield from scale_orders(start.format("multiplied"), lambda move, call: replace(right, factor=_changed(move))(call))
    yield from scale_orders(start.format("divided"), lambda move, call: replace(right, divisor=_changed(move))(call))
    yield from wrong_element_formats(dialect)
    if dialect.dialect == "ocp":
        for step in (-1, 1, scheme.element.max_exponent):
            cause = Cause("e8m0-rule", f"The values are those under a scale exponent of the floor rule's {step:+d}.")
            moved = _changed(partial(np.multiply, 2.0**step))
            yield Hypothesis(cause, replace(right, divisor=moved, factor=moved))


def wrong_element_formats(dialect: Recipe) -> Iterator[Hypothesis]:
    start = "Elements are encoded"
    return other_formats(dialect.scheme.element, start, lambda fmt, call: Formula(dialect, element=fmt)(call))


def _wrong_global_scales(right: Formula) -> Iterator[Hypothesis]:
    yield Hypothesis(JAX_BUG, replace(right, powers=(1, 0, 1)))
    sentence = (
        "No global scale is used, so the E4M3 block scales carry the whole magnitude, and small tensors are lost."
    )
    yield Hypothesis(Cause("zero-collapse", sentence), replace(right, powers=(0, 0, 0)))
    for power in MISUSES:
        places = {
            "the elements": (1, power, 1),
            "the block scales": (power, 1, 1),
            "the block scales and the elements": (power, power, 1),
            "the result": (1, 1, power),
        }
        for place, powers in places.items():
            yield Hypothesis(misuse("global scale", power, place), replace(right, powers=powers))

    def from_amax(span: int, call: FakeQuantization) -> np.ndarray | float:
        return call.tensor_amax / span if call.given is None else call.right_multiplier

    for span in WRONG_SPANS:
        sentence = f"The values are those under a global scale of amax/{span}, not amax/{SPAN}."
        cause = Cause("scale-misapplied", sentence, "global-scale")
        yield Hypothesis(cause, replace(right, global_scale=partial(from_amax, span)))
    sentence = "The caller's global scale is ignored, and one from the tensor's amax is used."
    cause = Cause("scale-dropped", sentence, "global-scale")
    yield Hypothesis(cause, replace(right, global_scale=lambda call: call.tensor_amax / SPAN))


def _unrounded_scales(right: Formula) -> Iterator[Hypothesis]:
    if right.dialect.scheme.scale_format is not None or right.dialect.facts.power_of_two:
        yield Hypothesis(UNROUNDED, replace(right, divisor=_unrounded))
        sentence = "The block scale is never rounded, so no stored tensor has these values."
        yield Hypothesis(Cause("unrounded-scale", sentence), replace(right, divisor=_unrounded, factor=_unrounded))
        return

    def to_power_of_two(rounded: Rearrange, scales: np.ndarray, ideal: np.ndarray) -> np.ndarray:
        return np.exp2(rounded(np.log2(scales)))

    for way, rounded in (("up", np.ceil), ("down", np.floor)):
        sentence = f"Elements are divided by the exact scale, and multiplied by it rounded {way} to a power of two."
        yield Hypothesis(Cause("unrounded-scale", sentence), replace(right, factor=partial(to_power_of_two, rounded)))
