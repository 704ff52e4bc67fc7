"""Sorts a fused kernel's violations by cause: by which inputs fail, then by which formula gives the answers."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from fpsim.harness.core.bits import values_of
from fpsim.harness.core.calls import Rerun, Violation
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.core.judges import Explained, worst_first
from fpsim.harness.hypotheses import Hypothesis, patterns
from fpsim.harness.ops.fused import laws
from fpsim.harness.ops.fused.call import FusedCall
from fpsim.harness.ops.fused.diagnosis.blame import blame
from fpsim.harness.ops.fused.diagnosis.chains import is_telling
from fpsim.harness.ops.fused.diagnosis.formulas import producer_fault, wrong_formulas
from fpsim.harness.ops.fused.diagnosis.quantizers import quantizer_fault, wrong_quantizers
from fpsim.harness.ops.fused.intervals import lawful
from fpsim.harness.ops.quantize.call import PIECE_ELEMENTS

Violations = list[Violation[FusedCall]]
# Large calls are evidence only when no small one fails, and then only so many.
LARGE_CALLS = 2


def causes(violations: Violations, calls: list[FusedCall], rerun: Rerun[FusedCall] | None) -> Iterator[Explained]:
    def taken(*names: str) -> Violations:
        return [violation for violation in violations if violation.law in names]

    if residuals := taken("residual"):
        yield _residual_cause(residuals), residuals
    wrong, lost, padding = taken("global-scale", "block-scale", "nearest-codes"), taken("finite"), taken("padding")
    if wrong + lost and (cause := _by_input(wrong + lost, rerun)):
        yield cause, wrong + lost
    else:
        if wrong:
            cause = _by_input(wrong, rerun)
            cause, following = (cause, []) if cause else _by_formula(wrong, lost, calls, rerun)
            if cause.fault in ("nibble-order", "scale-index", "padding"):  # which also put data where padding should be
                following, padding = following + padding, []
            lost = [violation for violation in lost if violation not in following]
            yield cause, wrong + following
        if lost:
            yield _lost_cause(lost), lost
    if padding:
        yield Cause("padding", f"{padding[0].detail}, and a matmul may read it."), padding


def _by_input(violations: Violations, rerun: Rerun[FusedCall] | None) -> Cause | None:
    """Faults that show on one kind of tensor alone."""
    first = worst_first(violations)[0].call

    def only(tag: str) -> bool:
        return all(tag in violation.call.tags for violation in violations)

    if only("stride") and rerun:
        with suppress(*NO_ANSWER):
            copy = first.but()
            del copy.inputs["view"]
            if not laws.broken_laws(again := rerun(copy), lawful(again.formula, again)):
                return patterns.stride_cause(first.inputs["view"])
    if only("swizzle"):
        return quantizer_fault(Cause("scale-index", "Row-major scales are right, and swizzled ones are not."))
    if only("edge"):
        return Cause("special-value", "NaN or infinity in one row spoils other rows, whose input is finite.")
    return None


def _by_formula(
    wrong: Violations, lost: Violations, calls: list[FusedCall], rerun: Rerun[FusedCall] | None
) -> tuple[Cause, Violations]:
    """The cause, and those of the `lost` values that follow from it."""
    failing = list(dict.fromkeys(violation.call for violation in wrong))
    failing = [call for call in failing if "edge" not in call.tags and call.q.codes.ndim == 2] or failing
    small = [call for call in failing if call.size <= PIECE_ELEMENTS]
    evidence = small or sorted(failing, key=lambda call: call.size)[:LARGE_CALLS]
    passing = [call for call in calls if call not in failing and is_telling(call)]
    if hypothesis := _wrong_formula(evidence, passing):
        formula = hypothesis.predict()
        return hypothesis.cause, [v for v in lost if not laws.finite(v.call, lawful(formula, v.call)).any()]
    for hypothesis in wrong_quantizers(evidence[0]):
        if all(map(hypothesis.predict, evidence)):
            return quantizer_fault(hypothesis.cause), lost if hypothesis.cause.fault != "rounding" else []
    if all("ragged" in call.tags for call in failing):
        shape = list(failing[0].q.shape)
        return Cause(
            "ragged", f"Shape {shape}, which is not whole blocks, goes wrong, and all other shapes are right."
        ), []
    right = (call.q.codes.size for call in calls if not any(v.call is call for v in (*wrong, *lost)))
    if cause := patterns.wrapped_offset([v.wrong for v in wrong if v.law == wrong[0].law], right):
        return cause, lost
    cause = blame([violation for violation in wrong if violation.call in evidence], evidence, rerun)
    return cause, lost if cause.fault == "unclassified" else []


def _wrong_formula(failing: list[FusedCall], passing: list[FusedCall]) -> Hypothesis | None:
    """One that gives the passing calls too comes first; but a fault may lie in the path of a few shapes."""
    fitting = [guess for guess in wrong_formulas(failing[0].producer) if laws.fits(failing, lawful, guess.predict())]
    everywhere = (guess for guess in fitting if laws.fits(passing, lawful, guess.predict()))
    return next(everywhere, fitting[0] if len(fitting) == 1 else None)


def _lost_cause(lost: Violations) -> Cause:
    def only(blocks: str) -> bool:
        """Whether every lost value lies in a block of zeros, or of values that a dtype may flush."""
        limit = {"zero": 0, "tiny": 2.0**-13}[blocks]
        return all((v.call.answer.spread(v.call.answer.block_amax)[v.wrong] <= limit).all() for v in lost)

    def whole_rows_only() -> bool:
        return all(v.call.producer.kind == "norm" and not v.call.answer.x[v.wrong.any(axis=-1)].any() for v in lost)

    if only("zero"):
        who = (
            "as when a zero amax or a zero RMS is divided by"
            if whole_rows_only()
            else "as when a zero amax is divided by"
        )
        return Cause("zero-amax", f"Blocks of zeros come out as NaN or infinity, {who}.")
    if only("tiny"):
        return Cause(
            "zero-amax", "Blocks of zeros or tiny values come out as NaN or infinity, as when a scale underflows."
        )
    if all(v.call.producer.kind == "gate" and (_gates(v) > np.log(np.finfo(np.float16).max)).all() for v in lost):
        least = min(_gates(violation).min() for violation in lost)
        what = f"blocks with a gate of magnitude {least:.3g} or more come out as NaN, as when an exponential overflows"
        return producer_fault("overflow", what)
    return unclassified("Finite input comes out as NaN or infinity")


def _gates(violation: Violation[FusedCall]) -> np.ndarray:
    """For each lost value, the largest magnitude among the gates of its row."""
    call = violation.call
    gates = np.abs(call.formula.split(call.operands["x"])[0])  # type: ignore[attr-defined]
    return gates.max(axis=-1)[violation.wrong.any(axis=-1)]


def _residual_cause(violations: Violations) -> Cause:
    def equals(name: str) -> bool:
        calls = (violation.call for violation in violations)
        return all(np.array_equal(values_of(call.outputs["residual"]), call.operands[name], True) for call in calls)

    if equals("residual"):
        return producer_fault("residual", "the residual comes back unchanged, without x added to it")
    if equals("x"):
        return producer_fault("residual", "x comes back in place of x + residual")
    return producer_fault("residual", "what comes back as the residual is not x + residual, rounded once to nearest")
