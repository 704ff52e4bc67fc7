"""Sorts a quantizer's violations by cause: by which inputs fail, then by which stage does, then by which formula."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fpsim.blocks import padded, whole_blocks
from fpsim.harness.core.calls import LARGE, Rerun, Violation
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.core.judges import Explained
from fpsim.harness.core.severity import MAJOR, SEVERITIES, worst
from fpsim.harness.hypotheses import patterns
from fpsim.harness.ops.quantize.call import PIECE_ELEMENTS, Quantization
from fpsim.harness.ops.quantize.diagnosis.block_scales import block_scale_cause
from fpsim.harness.ops.quantize.diagnosis.edges import (
    NEARBY,
    Violations,
    edge_causes,
    largest_wrong_block,
    obscurity,
    stands_alone,
)
from fpsim.harness.ops.quantize.diagnosis.elements import (
    dialect_cause,
    element_cause,
    other_element_format,
    other_nibble_order,
)
from fpsim.harness.ops.quantize.diagnosis.global_scale import global_scale_cause
from fpsim.harness.ops.quantize.harm import BrokenBy
from fpsim.harness.ops.quantize.laws import LAWS, broken_laws
from fpsim.records import Quantized, Recipe

# After one of these, nothing is where the other laws look for it.
_SCRAMBLING = ("nibble-order", "scale-index", "scale-shared", "unwritten", "wrong-format", "unclassified")
# These cost the low bits, so they do not explain a value that is lost.
_SLIGHT = ("rounding", "double-rounding", "operation-order")
# Beyond these tensor maxima, things overflow in ways of their own.
LEAST_MODERATE, LARGEST_MODERATE = 2.0**-16, 2.0**20
RETRIED_CALLS = 8
# A narrow type may lose the blocks below the one and above the other, but none between.
SMALL, HUGE = 2.0**-8, 2.0**16
# Fewer wrong blocks than this may lie at the edge by chance.
FEWEST_SHORT_BLOCKS = 8


def in_core(violation: Violation[Quantization]) -> bool:
    call = violation.call
    blocks = call.domain & call.intact if violation.law == "dialect" else call.judged
    return violation.law not in ("finite", "nan-kept") and bool((violation.wrong & call.spread(blocks)).any())


@dataclass
class Diagnosis:
    calls: list[Quantization]
    dialect: Recipe
    broken_by: BrokenBy
    rerun: Rerun[Quantization] | None

    def causes(self, violations: Violations) -> Iterator[Explained]:
        def taken(law: str) -> Violations:
            return [violation for violation in violations if violation.law == law]

        if offsets := taken("offsets"):
            yield Cause("index-overflow", "Rows past element 2^31 differ from the same rows alone."), offsets
        views, padding = taken("strides"), taken("padding")
        rest = [violation for violation in violations if violation.law not in ("offsets", "strides", "padding")]
        if self._depends_on_history(rest):
            yield patterns.HISTORY, rest + views
            return
        if views:
            yield patterns.stride_cause(views[0].call.inputs["view"]), views
        for cause, group in self._by_value(rest):
            if cause.fault in ("nibble-order", "scale-index"):  # which also put data where padding should be
                group, padding = group + padding, []
            yield cause, sorted(group, key=partial(obscurity, cause))
        if padding:
            yield Cause("padding", f"{padding[0].detail}, and a matmul may read it."), padding

    def _by_value(self, violations: Violations) -> Iterator[Explained]:
        core = [violation for violation in violations if in_core(violation)]
        edge = [violation for violation in violations if violation not in core]
        if cause := self._misread_codes(edge):
            yield cause, edge + core
            return
        if self._is_all_nan(edge):
            yield unclassified("Every value of an ordinary tensor comes out as NaN or infinity"), edge + core
            return
        apart = edge_causes(edge)
        for cause, group in self._core_causes(core):
            following = [entry for entry in apart if self._follows(cause, group, entry[1])]
            apart = [entry for entry in apart if entry not in following]
            yield cause, group + [violation for _, others in following for violation in others]
        yield from apart

    def _is_all_nan(self, edge: Violations) -> bool:
        lost = {v.call for v in edge if v.law == "finite" and v.wrong.all()}
        plain = [call for call in self.calls if call.is_plain and call.x.size and call.domain.all()]
        return len(plain) > 1 and lost.issuperset(plain)

    def _follows(self, cause: Cause, explained: Violations, edge: Violations) -> bool:
        """Whether failures outside the core domain are put down to a cause inside it. A lesser one hides no worse."""
        ranks = [SEVERITIES.index(worst(v.severity for v in group)) for group in (explained, edge)]
        return ranks[0] <= ranks[1] and (cause.fault in _SCRAMBLING or not any(map(stands_alone, edge)))

    def _core_causes(self, core: Violations) -> list[Explained]:
        if not core:
            return []
        gross = {violation.call for violation in core if violation.severity == MAJOR}
        worse, lesser = ([v for v in core if (v.call in gross) == kind] for kind in (True, False))
        if worse and lesser and not any(v.call.is_plain and "random" not in v.call.tags for v in worse[:1]):
            # Plain input is only slightly wrong, so what is badly wrong elsewhere may be another bug.
            slight = self._core_cause(lesser, [call for call in self.calls if call not in gross])
            if slight.fault in _SLIGHT and (other := self._core_cause(worse, [])).fault not in _SLIGHT:
                return [(other, worse), (slight, lesser)]
        return [(self._collapse_first(self._core_cause(core, self.calls), core), core)]

    def _core_cause(self, core: Violations, others: list[Quantization]) -> Cause:
        # A size is a trigger, which is reported beside the cause; a shape is the cause only if nothing fits better.
        if (by_shape := self._by_shape(core)) and not all(LARGE in violation.call.tags for violation in core):
            return by_shape
        by_stage = self.by_stage(core, self._evidence(core, others))
        return by_stage if by_shape is None or by_stage.fault == "amax-window" else by_shape

    def _evidence(self, core: Violations, others: list[Quantization]) -> list[Quantization]:
        """Read under the closest dialect. Large and extreme calls are evidence only when nothing else fails."""
        failing = {violation.call: violation.wrong for violation in reversed(core)}
        small = [call for call in dict.fromkeys([*(v.call for v in core), *others]) if call.x.size <= PIECE_ELEMENTS]
        calls = [call for call in small if not call.tags & {"stride", "state"}]
        if not failing.keys() & small:
            calls = [next(call.pieces_with(wrong))[0] for call, wrong in failing.items()][::-1][:RETRIED_CALLS]
        moderate = [c for c in calls if LEAST_MODERATE < c.tensor_amax < LARGEST_MODERATE and not c.by_expert]
        if any(v.call in moderate and v.law in LAWS for v in core):
            calls = moderate
        reread = (replace(call, outputs=call.outputs | {"q": self._as_closest(call)}) for call in calls)
        return [call for call in reread if call.judged.any()]

    def _as_closest(self, call: Quantization) -> Quantized:
        return (
            replace(call.q, recipe=self.dialect)
            if call.recipe.global_divides == self.dialect.global_divides
            else call.q
        )

    def by_stage(self, core: Violations, evidence: list[Quantization]) -> Cause:
        """Each stage is judged under what the backend itself stored, so the first wrong one is the culprit."""
        broken = {
            law for call in evidence for law, wrong in broken_laws(call).items() if in_core(Violation(law, call, wrong))
        }
        stages = {"global-scale": global_scale_cause, "block-scale": block_scale_cause, "nearest-codes": element_cause}
        for law, cause_in in stages.items():
            if law in broken:
                cause = cause_in(evidence)
                is_vague = law == "block-scale" and cause.fault in ("unclassified", "scale-misapplied")
                return (is_vague and self._ignored_global_scale(evidence)) or cause
        if "better-choice" in broken:
            sentence = "A block's amax is scaled to 4 where 6 loses less, or to 6 where 4 does, by every measure."
            return Cause("rounding", sentence, "block-scale")
        first = {violation.law: violation for violation in reversed(core)}
        if "ties" in first:
            return Cause("rounding", f"Elements on a midpoint go {first['ties'].detail}, not to even.", "ties")
        if "dialect" in first and evidence:
            return dialect_cause(evidence)
        if "no-collapse" in first:
            return Cause("zero-collapse", "Blocks become zero although their scales can be stored.")
        if "independence" in first:
            return Cause("scale-index", "A block's result changes with the contents of other blocks.", "independence")
        if "power-of-two" in first and (self.dialect.scheme.family == "mx" or self.dialect.facts.power_of_two):
            return Cause("e8m0-rule", "The scale exponent does not follow one rule at every magnitude.")
        if "sign" in first:
            return Cause("rounding", "Negating the input does not negate the result.", "sign")
        return unclassified(f"The {core[0].law} law is broken")

    def _ignored_global_scale(self, evidence: list[Quantization]) -> Cause | None:
        """It shows even where another bug hides the formula of the scales. Saturated scales would not move either."""
        telling = (c for c in evidence if c.given is not None and ((c.scales > 0.1) & (c.scales < 100)).any())
        if not self.rerun or (call := next(telling, None)) is None:
            return None
        with suppress(*NO_ANSWER):
            other = self.rerun(replace(call.but(global_scale=np.asarray(call.given) * 4), tags=call.tags | {"given"})).q
            if np.array_equal(other.scales, call.q.scales) and np.array_equal(other.codes, call.q.codes):
                sentence = "The global scale is ignored: one 4 times as large gives the same codes and block scales."
                return Cause("scale-dropped", sentence, "global-scale")
        return None

    @staticmethod
    def _collapse_first(cause: Cause, core: Violations) -> Cause:
        """A narrow type on the way costs low bits on most tensors and everything on small ones, which matters more."""
        lost = [largest_wrong_block(v) for v in core if v.law == "no-collapse"]
        lost = [amax for amax in lost if amax < HUGE]
        if not lost or max(lost) >= SMALL or cause.fault not in ("unclassified", *_SLIGHT):
            return cause
        if any(SMALL * NEARBY <= largest_wrong_block(v) < HUGE for v in core if v.severity == MAJOR):
            return cause
        sentence = f"Blocks with an amax of up to {max(lost):.3g} become zero, where the reference keeps them."
        return Cause("zero-collapse", sentence)

    @staticmethod
    def _misread_codes(edge: Violations) -> Cause | None:
        """Codes of another format can spell NaN in every block, which leaves no block for the other laws."""
        calls = [next(v.call.pieces_with(v.wrong))[0] for v in edge if v.law == "finite"]
        calls = [call for call in calls if (call.domain & (call.block_amax > 0)).any()]
        return other_element_format(calls) or other_nibble_order(calls)

    def _depends_on_history(self, violations: Violations) -> bool:
        """A failure that a freshly started backend does not repeat."""
        call = next((violation.call for violation in violations if violation.law in (*LAWS, "dialect")), None)
        # A kernel that leaves a tail unwritten returns whatever was in memory, which is another fault.
        if not self.rerun or not call or call.tags & {"ragged", LARGE}:
            return False

        def is_mended(fresh: Quantization) -> bool:
            return bool(call.differences_from(fresh).any()) and not self.broken_by(fresh)

        return self.rerun.afresh(call.but(), is_mended) is not None

    def _by_shape(self, core: Violations) -> Cause | None:
        """Faults that show only on some kinds of tensor."""
        failing, scheme = list(dict.fromkeys(violation.call for violation in core)), self.dialect.scheme
        if self.rerun and all(call.by_expert for call in failing):
            with suppress(*NO_ANSWER):
                if not self.broken_by(self.rerun(failing[0].but(global_scale=patterns.levelled(failing[0].given)))):
                    return patterns.SHARED_BY_EXPERTS
        if all("swizzle" in call.tags for call in failing):
            return Cause("scale-index", "Row-major scales are right, and swizzled ones are not.")
        right = (call.x.size for call in self.calls if LARGE in call.tags and call not in failing)
        if cause := patterns.wrapped_offset([v.wrong for v in core if v.law == core[0].law], right):
            return cause
        if not self.rerun:
            return _only_short_blocks(core)
        shapes = [whole_blocks(scheme, call.x.shape) for call in failing]
        if core[0].law in (*LAWS, "dialect") and all(
            s != call.x.shape for s, call in zip(shapes, failing, strict=True)
        ):
            with suppress(*NO_ANSWER):
                grown = (
                    self.rerun(c.but(x=padded(c.x, s))) for c, s in zip(failing[:RETRIED_CALLS], shapes, strict=False)
                )
                if not any(in_core(v) for call in grown for v in self.broken_by(call) if v.wrong.ndim):
                    return patterns.ragged_cause(scheme, core[0].wrong)
        return None


def _only_short_blocks(core: Violations) -> Cause | None:
    for violation in core:
        call = violation.call
        short = np.zeros(call.x.shape, bool)
        for axis, size in zip((-1, -2), call.scheme.block[::-1], strict=True):
            if size and size > 1:
                np.moveaxis(short, axis, 0)[call.x.shape[axis] // size * size :] = True
        if short.all() or (violation.wrong & ~short).any():
            return None
    if max(violation.call.any_in_block(violation.wrong).sum() for violation in core) < FEWEST_SHORT_BLOCKS:
        return None
    return Cause("ragged", "The short blocks at the edge of the tensor are wrong, and every whole block is right.")
