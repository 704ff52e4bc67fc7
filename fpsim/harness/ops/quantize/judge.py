"""The judge of a quantizer's calls: live ones, rows, or the one in a dump."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fpsim.harness.core.calls import Violation
from fpsim.harness.core.exhibits import Example
from fpsim.harness.core.findings import Cause
from fpsim.harness.core.judges import Explained, Judge
from fpsim.harness.core.results import Result
from fpsim.harness.ops.quantize import laws, relations
from fpsim.harness.ops.quantize.call import LAWFUL_FLOOR, PIECE_ELEMENTS, Quantization
from fpsim.harness.ops.quantize.diagnosis import Diagnosis
from fpsim.harness.ops.quantize.examples import example_of, smallest
from fpsim.harness.ops.quantize.harm import severity, triggers
from fpsim.records import DIALECT_ALIASES, Packed, Recipe

Broken = list[Violation[Quantization]]

# A dialect is no longer compared once it has missed so many more calls than the closest, or so many in all.
MISSES_BEHIND, MOST_MISSES = 4, 32


class QuantizeJudge(Judge[Quantization]):
    """Answers are read as `recipe`. A qualified subject must have its bits; a bare one may be any of `dialects`."""

    diagnosis = Diagnosis

    def __init__(self, result: Result, recipe: Recipe, dialects: Iterable[Recipe], *, total: bool = False) -> None:
        super().__init__(result, total=total)
        self.recipe, self.qualified = recipe, ":" in result.subject
        self._misses = dict.fromkeys(dialects, 0)
        self._unlike: set[Recipe] = set()  # those that differ on some finite input, if only outside the core domain

    @property
    def closest(self) -> Recipe:
        """The dialect that stands as the reference."""
        return self.recipe if self.qualified else min(self._misses, key=lambda dialect: self._misses[dialect])

    def add(self, call: Quantization) -> Broken:
        found = super().add(call)
        if not self.qualified and not call.tags & relations.REPEATS.keys():
            self._count_misses(call)
        if call.x.size > PIECE_ELEMENTS:
            call.expected.clear()  # to be worked out again, if a diagnosis needs them
        return found

    @np.errstate(all="ignore")
    def _count_misses(self, call: Quantization) -> None:
        """A dialect that is out of the running is dropped, and a large call is compared only with those that fit."""
        fewest = min(self._misses.values())
        limit = 0 if call.x.size > PIECE_ELEMENTS else min(fewest + MISSES_BEHIND, MOST_MISSES)
        for dialect, misses in self._misses.items():
            if misses > limit:
                self._misses[dialect] += call.x.size <= PIECE_ELEMENTS
            elif not call.has_bits_of(call.reference(dialect)):
                self._misses[dialect] += any(piece.departures(dialect).any() for piece in call.pieces())
                if call.finite_input:
                    self._unlike.add(dialect)

    def broken_by(self, call: Quantization) -> Broken:
        twin = call.twin if isinstance(call.twin, Quantization) else None
        for tag, law in relations.REPEATS.items():
            if twin and tag in call.tags:
                wrong = call.differences_from(twin)
                detail = "The same input gives another result the second time"
                return [Violation(law, call, wrong, detail)] if wrong.any() else []
        broken = {} if self._is_reference(call) else self.broken_alone(call)
        broken |= {law: judge(twin, call) for law, judge in relations.RELATIONS.items() if twin and law in call.tags}
        found = [Violation(law, call, wrong) for law, wrong in broken.items() if wrong.any()]
        if self._shows_tie_rule(call) and not broken.keys() & laws.LAWS.keys():
            rule, wrong = relations.tie_rule(call)
            found += [Violation("ties", call, wrong, rule)] if wrong.any() else []
        for part, (padding, filler) in self._padding(call).items():
            if (stray := padding[padding != filler]).size:
                detail = f"The padding of the {part} is not {filler or 'zero'}: it holds 0x{stray[0]:02x}"
                found.append(Violation("padding", call, detail=detail))
        return found

    def _is_reference(self, call: Quantization) -> bool:
        """The simulator's own bits need no laws: `fpsim faults` holds each dialect to them, on the small cases."""
        trusted = self.qualified or (call.x.size > PIECE_ELEMENTS and not self._misses[self.closest])
        return trusted and bool(call.q.codes.any()) and call.has_bits_of(call.reference(self.closest))

    def broken_alone(self, call: Quantization) -> dict[str, np.ndarray]:
        broken = laws.broken_laws(call)
        if self.qualified:
            broken["dialect"] = call.piecewise(lambda piece: piece.departures(self.recipe, total=self.total))
        return broken

    def _shows_tie_rule(self, call: Quantization) -> bool:
        if "at-ties" not in call.tags or call.x.dtype != np.float32:
            return False
        beside = [other for other in self.calls if other.tags & {"under-ties", "over-ties"}]
        return relations.shows_tie_rule(call, [other for other in beside if np.array_equal(other.given, call.given)])  # type: ignore[arg-type]

    @staticmethod
    def _padding(call: Quantization) -> dict[str, tuple[np.ndarray, int]]:
        return laws.padding_of(stored) if isinstance(stored := call.outputs.get("stored"), Packed) else {}

    def laws_tested_by(self, call: Quantization) -> Iterator[str]:
        yield "finite" if call.finite_input else "nan-kept"
        if self.is_ordinary(call):
            yield from ("global-scale", "block-scale", "nearest-codes", "no-collapse", "error-bound", "dialect")
        if self._shows_tie_rule(call) or (self.qualified and "operation-order" in call.tags):
            yield "ties"
        if self._padding(call):
            yield "padding"

    def is_ordinary(self, call: Quantization) -> bool:
        return bool((call.domain & (call.block_amax > 0)).any())

    def passing_verdict(self) -> str:
        return "exact" if self.qualified or 0 in self._misses.values() else "lawful"

    def conclude(self, rerun: Any = None) -> Result:
        if "ordinary" in self.result.tested:
            self._name_dialect()
        if not self.qualified and any(self._shows_floor(call) for call in self.calls):
            self.result.note(f"blocks with an amax below {LAWFUL_FLOOR:.3g} get the scale of that one, as in vLLM")
        return super().conclude(rerun)

    @staticmethod
    def _shows_floor(call: Quantization) -> bool:
        return call.x.size <= PIECE_ELEMENTS and bool(
            (call.floored & call.domain & (call.block_amax < LAWFUL_FLOOR / 2)).any()
        )

    def _name_dialect(self) -> None:
        if self.qualified:
            if not any(violation.law == "dialect" for violation in self.violations):
                self.result.dialect = self.recipe.name
            return
        scheme = self.recipe.scheme
        named = set(scheme.all_dialects) - set(DIALECT_ALIASES[scheme.family])
        alike = [recipe for recipe, misses in self._misses.items() if not misses and recipe.dialect in named]
        # Some dialects differ only in their floors, which lie outside the core domain.
        fitting = [recipe.name for recipe in [r for r in alike if r not in self._unlike] or alike]
        # Blocks that are broken are not compared, so a kernel that breaks them all would fit any dialect.
        broken = (v.call for v in self.violations if v.law == "finite" and not v.call.intact.any())
        if fitting and not any(call.is_plain and self.is_ordinary(call) for call in broken):
            self.result.dialect = fitting[0]
            if fitting[1:]:
                self.result.note(f"the cases that ran fit {', '.join(fitting[1:])} as well")
        else:
            self._misses = {recipe: misses + 1 for recipe, misses in self._misses.items()}

    def explain(self, violations: Broken, rerun: Any) -> Iterable[Explained]:
        return self.diagnosis(self.calls, self.closest, self.broken_by, rerun).causes(violations)

    def severity(self, violation: Violation[Quantization]) -> str:
        return severity(violation, self.closest)

    def is_everyday(self, violation: Violation[Quantization]) -> bool:
        call = violation.call
        return call.is_plain and bool((violation.wrong & call.spread(call.domain & (call.block_amax > 0))).any())

    def trigger(self, violations: Broken, rerun: Any) -> Iterable[str]:
        return triggers(violations, self.calls, self.broken_by, rerun)

    def example(self, cause: Cause, violation: Violation[Quantization], rerun: Any) -> Example:
        return example_of(smallest(cause, violation, self.broken_by, rerun), self.closest)
