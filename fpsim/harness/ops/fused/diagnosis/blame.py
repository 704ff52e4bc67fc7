"""Where no formula gives the answers: whether the producer or the quantizer is at fault."""

from contextlib import suppress
from typing import Any

import numpy as np

from fpsim.blocks import block_amax
from fpsim.golden.cases.fused import idle_operands
from fpsim.golden.values import midpoints
from fpsim.harness.core.calls import Rerun, Violation
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.ops.fused import laws
from fpsim.harness.ops.fused.call import FusedCall
from fpsim.harness.ops.fused.diagnosis.formulas import producer_fault
from fpsim.harness.ops.fused.diagnosis.quantizers import SLACK, as_plain_quantizer, quantizer_fault
from fpsim.harness.ops.fused.intervals import lawful

# An idle producer gives the quantizer blocks of these sizes, and so can clear it only of faults among them.
LEAST_MODERATE, LARGEST_MODERATE = 2.0**-6, 2.0**5


def blame(violations: list[Violation[FusedCall]], calls: list[FusedCall], rerun: Rerun[FusedCall] | None) -> Cause:
    """`calls` are the failing ones that are evidence."""
    broken = {violation.law for violation in violations}
    first = next(law for law in laws.LAWS if law in broken)
    if all(map(_is_blank, violations)):
        return Cause("unwritten", "Blocks have zero bits for their scale and all their codes, as if never written.")
    if "nearest-codes" not in broken and any(map(_keeps_values, violations)):
        right = unclassified("The values are right under the stored scales, but the scales are wrong")
        return quantizer_fault(as_plain_quantizer(first, calls) or right)
    if cause := _by_row_gains(calls):
        return cause
    if broken == {"nearest-codes"} and (cause := as_plain_quantizer(first, calls)):
        return cause if cause.fault in ("unwritten", "zero-collapse") else quantizer_fault(cause)
    if not any(call.q.codes[v.wrong].any() for v in violations if (call := v.call) and v.law == "nearest-codes"):
        return unclassified("Values that should be kept come out as zero, whether in the producer or the quantizer")
    moderate = next(filter(_is_moderate, violations), None)
    if rerun and moderate and moderate.call.producer.kind != "own":
        with suppress(*NO_ANSWER):
            idle = rerun(_idle_case(moderate.call))
            if not laws.broken_laws(idle, lawful(idle.formula, idle)):
                what = "no known formula gives its values, and like values are quantized rightly when it has no work"
                return producer_fault("unclassified", what)
    if broken == {"nearest-codes"}:
        return unclassified("The scales are right, and the codes are wrong under them")
    if all(map(_fills_range, calls)):
        return unclassified(
            "The values are not the producer's, though each block's codes fill their range as they should"
        )
    return unclassified("Scales and values are both wrong, whether in the producer or the quantizer")


def _is_blank(violation: Violation[FusedCall]) -> bool:
    """Under scales of a byte, zeros from the producer would look the same."""
    call = violation.call
    blocks = call.answer.any_in_block(violation.wrong)
    is_zero = not call.q.scales[blocks].any() and not call.q.codes[call.answer.spread(blocks)].any()
    return is_zero and call.answer.scheme.scale_format is None


def _fills_range(call: FusedCall) -> bool:
    answer = call.answer
    largest = block_amax(answer.elements.astype(np.float32), answer.scheme)
    return bool((largest >= answer.recipe.element_max / 2)[answer.block_amax >= LEAST_MODERATE].all())


def _keeps_values(violation: Violation[FusedCall]) -> bool:
    """Zeros would be right under any large scale, and so prove nothing about the producer."""
    return bool(violation.call.answer.values[violation.wrong].any())


def _is_moderate(violation: Violation[FusedCall]) -> bool:
    answer = violation.call.answer
    maxima = answer.spread(answer.block_amax)[violation.wrong]
    return bool(((maxima >= LEAST_MODERATE) & (maxima <= LARGEST_MODERATE)).any())


def _idle_case(call: FusedCall) -> FusedCall:
    y, producer = np.nan_to_num(call.answer.wide), call.producer
    idle = call.but(**idle_operands(producer, y, producer.operands, call.dtype, call.inputs.get("eps", 0)))
    if producer.kind == "norm":  # its output has another size now
        idle.inputs = {name: value for name, value in idle.inputs.items() if name not in ("global_scale", "scales")}
    return idle


def _row_gains(call: FusedCall) -> np.ndarray:
    """For each row, the middle of the factors that would make all its codes right; 1 if that is one of them."""
    answer, interval = call.answer, lawful(call.formula, call)
    fmt, unit = answer.scheme.element, answer.unit
    edges = np.concatenate([[0], midpoints(fmt), np.full(fmt.magnitude_mask + 1, np.inf)])
    codes = call.q.codes & fmt.magnitude_mask
    above = np.where(np.abs(answer.elements) < answer.recipe.element_max, edges[codes + 1], np.inf)
    known = (unit > 0) & (interval.least > 0) & np.isfinite(answer.values)
    least = np.where(known, edges[codes] * unit / interval.most, 0).max(axis=-1, keepdims=True)
    most = np.where(known, above * unit / interval.least, np.inf).min(axis=-1, keepdims=True)
    middle = np.where(np.isfinite(most), (least + most) / 2, least)
    return np.where(
        (least * (1 - SLACK) <= 1) & (most * (1 + SLACK) >= 1) & (np.abs(middle - 1) > SLACK * 4), 1, middle
    )


def _by_row_gains(calls: list[FusedCall]) -> Cause | None:
    """Each row is right but for a factor: the same for all, or one of its own."""
    gains = [_row_gains(call) for call in calls]

    def fit(factors: list[Any]) -> bool:
        pairs = zip(calls, factors, strict=True)
        return all(np.all(by > 0) and laws.holds(call, lawful(call.formula, call).times(by)) for call, by in pairs)

    telling = [gain[call.answer.values.any(axis=-1)].ravel() for call, gain in zip(calls, gains, strict=True)]
    found = np.concatenate(telling)
    if not (found := found[found != 1]).size:
        return None
    if fit([np.median(found)] * len(calls)):
        sentence = f"Every value is about {np.median(found):.3g} times what it should be"
        return Cause("scale-misapplied", f"{sentence}, whether by a factor in the producer or in the stored scales.")
    # With one scale a row, a wrong scale would look the same.
    if calls[0].producer.kind != "norm" or not any(call.q.scales.shape[-1:] > (1,) for call in calls) or not fit(gains):
        return None
    every = np.concatenate([gain[gain != 1] for gain in gains])
    span = f"{every.min():.3g} to {every.max():.3g}"
    return producer_fault("normalization", f"each row is right but for one factor, from {span}, so its RMS is wrong")
