"""A closer look at answers that keep the laws: which chain of roundings gives them, or which slight fault."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fpsim.golden.values import nudged
from fpsim.harness.core.calls import Violation
from fpsim.harness.core.findings import Cause
from fpsim.harness.ops.fused.call import FusedCall
from fpsim.harness.ops.fused.diagnosis.formulas import producer_fault, wrong_formulas
from fpsim.harness.ops.fused.intervals import MOST_ROUNDINGS, Chain, Tolerance, chains, narrow_dtype, rounded
from fpsim.harness.ops.fused.laws import broken_laws, fits
from fpsim.harness.ops.quantize.call import PIECE_ELEMENTS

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


def look_closer(calls: list[FusedCall], declared: Chain | None) -> CloserLook:
    """Only the first call's dtype is looked at, since a kernel may round float32 input at no step."""
    calls = [call for call in calls if call.dtype == calls[0].dtype and is_telling(call)]
    if not calls:
        return CloserLook()
    producer, formula = calls[0].producer, calls[0].formula
    fitting = [chain for chain in chains(producer) if fits(calls, chain, formula)]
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
    for hypothesis in wrong_formulas(producer):
        if fits(calls, rounded, formula := hypothesis.predict()):
            tolerances: Iterator[Tolerance] = chains(producer) if is_close else iter([rounded])
            yield from ((hypothesis.cause, one) for one in tolerances if fits(calls, one, formula))
    for chain in chains(producer):
        if chain.steps and fits(calls, replace(chain, rounding=_truncated), calls[0].formula):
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
    broken = ((call, broken_laws(call, tolerance(call.formula, call))) for call in calls)
    violations = [Violation("chain", call, np.logical_or.reduce([*wrong.values()])) for call, wrong in broken if wrong]
    return CloserLook(cause=cause, violations=violations)
