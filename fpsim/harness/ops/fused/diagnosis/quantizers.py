"""Wrong quantizers behind a right producer. Each hypothesis predicts whether a call could be that quantizer's."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from fpsim.codec import encode
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses import Hypothesis
from fpsim.harness.hypotheses.orders import Rearrange, nibble_orders, scale_orders
from fpsim.harness.hypotheses.powers import misuse, wrong_powers
from fpsim.harness.ops.fused import laws
from fpsim.harness.ops.fused.call import FusedCall
from fpsim.harness.ops.fused.intervals import BFLOAT16_ROUNDING, MOST_ROUNDINGS, Interval, lawful
from fpsim.harness.ops.quantize.diagnosis.block_scales import block_scale_cause
from fpsim.harness.ops.quantize.diagnosis.elements import UNROUNDED, element_cause
from fpsim.harness.ops.quantize.diagnosis.global_scale import global_scale_cause
from fpsim.harness.ops.quantize.laws import broken_laws
from fpsim.producers import Gate, Norm
from fpsim.records import Packed, Recipe
from fpsim.records.layouts import ROW_MAJOR

SLACK = MOST_ROUNDINGS * BFLOAT16_ROUNDING
_DIRECTIONS = {"toward-zero": "truncated toward zero", "down": "rounded down", "up": "rounded up"}
# A plain quantizer's diagnosis knows these by the low bits or by a likeness, which mean nothing on an interval.
_TOO_FINE = ("rounding", "double-rounding", "operation-order", "subnormal", "scale-index", "unclassified")


def quantizer_fault(cause: Cause) -> Cause:
    return replace(cause, sentence=f"The quantizer is at fault: {cause.sentence[0].lower()}{cause.sentence[1:]}")


def _interval(call: FusedCall) -> Interval:
    return lawful(call.formula, call)


def _holds(call: FusedCall) -> bool:
    return laws.holds(call, _interval(call))


def _keeps(law: Callable[[FusedCall, Interval], np.ndarray], call: FusedCall) -> bool:
    return not law(call, _interval(call)).any()


def wrong_quantizers(call: FusedCall) -> Iterator[Hypothesis]:
    """Those that suit this call's recipe and producer."""
    recipe, scheme = call.answer.recipe, call.answer.scheme
    if scheme.element.bits == 4:
        yield from nibble_orders(lambda rearrange, call: _holds(call.under(codes=rearrange(call.q.codes))))
    if scheme.two_level:
        yield from wrong_powers("global scale", "the block scales and the elements", _has_power)
    if call.answer.static is not None and scheme.scale_format is None:
        yield from wrong_powers("caller's scale", "the elements", _has_static_power)
    if recipe.facts.power_of_two:
        sentence = f"Scales are not rounded up to powers of two, as {recipe} has them."
        yield Hypothesis(Cause("e8m0-rule", sentence), _has_unrounded_scales)
    if scheme.scale_format is None:
        yield Hypothesis(misuse("block scale", -1, "the stored scales"), _stores_reciprocals)
    sentence = f"Elements that are subnormal in {scheme.element} are flushed to zero."
    yield Hypothesis(Cause("subnormal", sentence, "nearest-codes"), _flushes_subnormals)
    for rounding, words in _DIRECTIONS.items():
        sentence = f"Elements are {words}, not rounded to the nearest code."
        yield Hypothesis(Cause("rounding", sentence, "nearest-codes"), partial(_rounds, rounding))
    if scheme.family != "fp8" or recipe.facts.power_of_two:
        yield Hypothesis(UNROUNDED, _divides_by_unrounded)
    for words, values in _earlier_values(call).items():
        sentence = f"Block scales follow the maximum of {words}."
        yield Hypothesis(Cause("amax-window", sentence), partial(_takes_maximum_of, values))
    if isinstance(stored := call.outputs["stored"], Packed) and stored.layout != ROW_MAJOR:
        sentence = f"Scales are lost that lie past rows * blocks in the {stored.layout.words} order, as in a buffer"
        yield Hypothesis(Cause("padding", f"{sentence} that is not padded."), _has_short_buffer)
    if not scheme.per_tensor:
        yield from scale_orders("Block scales are in the wrong places", _has_order)


def _has_power(power: int, call: FusedCall) -> bool:
    used = np.asarray(call.q.global_scale) ** power
    return _holds(replace(call.under(global_scale=used), inputs=call.inputs | {"global_scale": used}))


def _has_static_power(power: int, call: FusedCall) -> bool:
    used = np.asarray(call.inputs.get("scales", call.q.scales) ** power)
    return _holds(replace(call.under(scales=used), inputs=call.inputs | {"scales": used}))


def _has_unrounded_scales(call: FusedCall) -> bool:
    recipe = call.answer.recipe
    others = [Recipe(recipe.scheme, name) for name in recipe.scheme.all_dialects]
    exact = tuple(other for other in others if not other.facts.power_of_two and other.element_max == recipe.element_max)
    return _holds(replace(call.under(recipe=exact[0]), dialects=exact))


def _rounds(rounding: str, call: FusedCall) -> bool:
    answer, interval = call.answer, _interval(call)
    fmt = answer.scheme.element
    low, high = (values_of(encode(end, fmt, rounding=rounding), fmt) for end in laws.scaled(call, interval))
    judged = answer.spread(laws.judged_blocks(call, interval) & (answer.scales != 0))
    return ((low <= answer.elements) & (answer.elements <= high))[judged].all() and _keeps(laws.block_scale, call)


def _divides_by_unrounded(call: FusedCall) -> bool:
    """On the blocks whose scale is near the ideal one: the others meet a floor or a clamp."""
    answer, interval = call.answer, _interval(call)
    gain = answer.scales / answer.ideal_scales
    near = answer.spread((gain > 0.5) & (gain < 2))
    moved = interval.times(answer.spread(gain))
    widened = Interval(moved.low - SLACK * moved.most, moved.high + SLACK * moved.most)
    wrong, unexplained = laws.nearest_codes(call, interval), laws.nearest_codes(call, widened)
    return (wrong & near).any() and not (unexplained & near).any() and _keeps(laws.block_scale, call)


def _earlier_values(call: FusedCall) -> dict[str, Callable[[FusedCall], np.ndarray]]:
    def unweighted(call: FusedCall) -> np.ndarray:
        ones = np.ones_like(call.operands["weight"])
        return call.formula(call.operands | {"weight": ones - call.producer.offset})

    formula = call.formula
    if isinstance(formula, Norm):
        return {
            "the values before they are multiplied by the weight": unweighted,
            "the input, before it is normalized": lambda call: formula.summed(call.operands),
        }
    if isinstance(formula, Gate):
        return {
            "the activation, before it is multiplied by up": lambda call: formula.activation(
                formula.clamped_gate(formula.split(call.operands["x"])[0])
            )
        }
    return {}


def _takes_maximum_of(values: Callable[[FusedCall], np.ndarray], call: FusedCall) -> bool:
    size = np.abs(values(call))
    wrong = laws.block_scale(call, Interval(size * (1 - SLACK), size * (1 + SLACK)))
    return not wrong.any() and _keeps(laws.nearest_codes, call)


def _has_short_buffer(call: FusedCall) -> bool:
    layout, shape, interval = call.outputs["stored"].layout, call.q.scales.shape, _interval(call)
    size = layout.store(call.q.scales).size
    past = (np.arange(size) >= call.q.scales.size).astype(np.uint8).reshape(layout.shape(shape))
    lost = layout.load(past, shape) > 0
    wrong = laws.block_scale(call, interval) | laws.nearest_codes(call, interval)
    return np.unique(call.q.scales[lost]).size == 1 and not (wrong & ~call.answer.spread(lost)).any()


def _has_order(rearrange: Rearrange, call: FusedCall) -> bool:
    """The places that a layout's padding fills hold anything. Scales that are right as they lie show no order."""
    low, high = map(rearrange, laws.scale_range(call, _interval(call)))
    scales, known = call.answer.scales, high > 0
    misplaced = call.answer.any_in_block(laws.block_scale(call, _interval(call)))
    return bool(((low <= scales) & (scales <= high) | np.isinf(high))[known].all() and (misplaced & known).any())


def _stores_reciprocals(call: FusedCall) -> bool:
    """An infinite scale would leave its block unjudged, so zeros stay zeros."""
    return _holds(call.under(scales=np.where(call.q.scales == 0, 0, 1 / call.q.scales).astype(np.float32)))


def _flushes_subnormals(call: FusedCall) -> bool:
    interval, fmt = _interval(call), call.answer.scheme.element
    wrong, least_normal = laws.nearest_codes(call, interval), 2.0**fmt.min_exponent
    flushed = (call.answer.elements == 0) & (interval.least < least_normal * call.answer.unit)
    has_subnormals = ((call.answer.elements != 0) & (np.abs(call.answer.elements) < least_normal)).any()
    return flushed[wrong].all() and not has_subnormals and _keeps(laws.block_scale, call)


def as_plain_quantizer(law: str, calls: list[FusedCall]) -> Cause | None:
    """What a plain quantizer's diagnosis says of the stage that breaks `law`, given room for the roundings."""
    stages = {"global-scale": global_scale_cause, "block-scale": block_scale_cause, "nearest-codes": element_cause}
    evidence = [replace(call.answer, slack=SLACK + call.slack) for call in calls if call.answer.judged.any()]
    if not any(law in broken_laws(answer) for answer in evidence):
        return None
    cause = stages[law](evidence)
    return None if cause.fault in _TOO_FINE else cause
