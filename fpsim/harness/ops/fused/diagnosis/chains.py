"""A closer look at answers that keep the laws: which chain of roundings gives them, or which slight fault."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fpsim.golden.values import midpoints, nudged
from fpsim.harness.core.calls import Violation
from fpsim.harness.core.findings import Cause
from fpsim.harness.ops.fused.call import FusedCall
from fpsim.harness.ops.fused.diagnosis.formulas import producer_fault, wrong_formulas
from fpsim.harness.ops.fused.intervals import (
    MOST_ROUNDINGS,
    Chain,
    Tolerance,
    chains,
    narrow_dtype,
    rounded,
    to_nearest,
)
from fpsim.harness.ops.fused.laws import broken_laws, fits
from fpsim.harness.ops.quantize.call import PIECE_ELEMENTS
from fpsim.producers import Formula

_CANCELLING = {
    "gate": "it passes only as a sigmoid through an approximate tanh, which keeps few bits of gates below -5",
    "own": "it passes only if terms of the producer are rounded and then cancel",
}


@dataclass
class CloserLook:
    notes: list[str] = field(default_factory=list)
    observed: dict[str, Any] = field(default_factory=dict)
    cause: Cause | None = None
    violations: list[Violation[FusedCall]] = field(default_factory=list)


def is_telling(call: FusedCall) -> bool:
    return call.size <= PIECE_ELEMENTS and "edge" not in call.tags and call.answer.tensor_amax > 0


def _truncated(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    nearest = value.astype(dtype)
    return np.where(np.abs(nearest.astype(float)) > np.abs(value), nudged(nearest, -1), nearest).astype(float)


def _stray_ties(call: FusedCall, tolerance: Tolerance) -> np.ndarray:
    """Under a power of two, a rounded y that crosses a boundary stops on it. Such ties must follow one rule."""
    answer = call.answer
    exact_scales = answer.scheme.family == "mx" or answer.recipe.facts.power_of_two
    if not (exact_scales and isinstance(tolerance, Chain) and "output" in tolerance.steps):
        return np.zeros(answer.x.shape, bool)
    interval, fmt = tolerance(call.formula, call), answer.scheme.element
    low, high = (to_nearest(end, narrow_dtype(call)) / answer.unit for end in (interval.low, interval.high))
    tied = (low == high) & np.isin(np.abs(low), midpoints(fmt)) & (np.abs(low) < answer.recipe.element_max)
    outward = np.abs(answer.elements) > np.abs(low)
    return min((tied & stray for stray in (call.q.codes % 2 == 1, outward, ~outward)), key=np.count_nonzero)


def _gives(calls: list[FusedCall], chain: Chain) -> bool:
    return fits(calls, chain, calls[0].formula) and not any(_stray_ties(call, chain).any() for call in calls)


def look_closer(calls: list[FusedCall], declared: Chain | None) -> CloserLook:
    """Only the first call's dtype is looked at, since a kernel may round float32 input at no step."""
    calls = [call for call in calls if call.dtype == calls[0].dtype and is_telling(call)]
    if not calls:
        return CloserLook()
    producer, formula = calls[0].producer, calls[0].formula
    fitting = [chain for chain in chains(producer) if _gives(calls, chain)]
    if fitting and (declared is None or declared in fitting):
        named = declared or fitting[0]
        also = "".join(f"; {other} fits too" for other in fitting if other != named)
        note = f"its chain of roundings to {narrow_dtype(calls[0])} is {named.in_words(producer)}{also}"
        return CloserLook([note], {"chain": str(named)})
    if fitting and declared:
        return _found(_other_chain(fitting[0], declared, calls[0]), calls, declared)
    is_close = fits(calls, rounded, formula)
    if slight := next(_slight_faults(calls, is_close), None):
        return _found(slight[0], calls, slight[1])
    if declared:
        sentence = f"The declared chain of roundings, {declared.in_words(producer)}, does not give these results"
        return _found(Cause("rounding-chain", f"{sentence}, and nor does any other."), calls, declared)
    note = f"no chain of roundings gives its results, which lie within {MOST_ROUNDINGS} roundings to bfloat16"
    return CloserLook([note if is_close else _CANCELLING[producer.kind]])


def _slight_faults(calls: list[FusedCall], is_close: bool) -> Iterator[tuple[Cause, Tolerance]]:
    """Wrong producers that fit a tolerance which the right one does not."""
    producer = calls[0].producer

    def is_closer(tolerance: Tolerance, formula: Formula) -> bool:
        return fits(calls, tolerance, formula) and not fits(calls, tolerance, calls[0].formula)

    for hypothesis in wrong_formulas(producer):
        if fits(calls, rounded, formula := hypothesis.predict()):
            tolerances: Iterator[Tolerance] = chains(producer) if is_close else iter([rounded])
            yield from ((hypothesis.cause, one) for one in tolerances if is_closer(one, formula))
    for chain in chains(producer):
        truncating = replace(chain, rounding=_truncated)
        if fits(calls, truncating, calls[0].formula) and not fits(calls, chain, calls[0].formula):
            values = " and ".join(producer.steps[step] for step in chain.steps)
            what = f"it truncates {values} to {narrow_dtype(calls[0])}, and does not round to nearest"
            yield producer_fault("rounding-chain", what), chain


def _other_chain(seen: Chain, declared: Chain, call: FusedCall) -> Cause:
    steps = call.producer.steps
    changes = [f"{steps[step]} is not rounded" for step in declared.steps if step not in seen.steps]
    changes += [f"{steps[step]} is rounded" for step in seen.steps if step not in declared.steps]
    what = f"{' and '.join(changes)} to {narrow_dtype(call)}, so its chain is {seen}, not the declared {declared}"
    return producer_fault("rounding-chain", what)


def _found(cause: Cause, calls: list[FusedCall], tolerance: Tolerance) -> CloserLook:
    violations = []
    for call in calls:
        broken = broken_laws(call, tolerance(call.formula, call))
        if (wrong := np.logical_or.reduce([_stray_ties(call, tolerance), *broken.values()])).any():
            violations.append(Violation("chain", call, wrong))
    return CloserLook(cause=cause, violations=violations)
