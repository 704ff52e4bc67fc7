"""quantize: the laws on every answer, and the bits of a dialect."""

from contextlib import suppress
from itertools import chain

import numpy as np
from hypothesis import strategies as st

from fpsim.golden.tensors import block_width, varied
from fpsim.harness.backend import BackendError, Declarations, Unsupported, View
from fpsim.harness.backend.protocol import Stacked
from fpsim.harness.check import Check, Operation
from fpsim.harness.diagnosis.quantize import findings
from fpsim.harness.fitting import advice, fit
from fpsim.harness.laws import pointwise, relations, strategies
from fpsim.harness.laws.sample import Sample, Violation, dialects_of
from fpsim.harness.laws.search import example_count, examples
from fpsim.harness.observations import observe_quantizer
from fpsim.harness.probes import Probe, golden_probes, seeded_probes, user_probes
from fpsim.harness.quantizing import Quantizer, read_result
from fpsim.records import DIALECT_ALIASES, Packed, Scheme
from fpsim.records.arguments import WIDE_DTYPES

# Diagnosis needs a few large examples, not a whole checkpoint in memory.
KEPT_ELEMENTS = 1 << 21
SMALL = 1 << 14
# A relative error of twice what FP4 gives on bell-shaped data.
LOST = 0.3


_LAWS = st.sampled_from(list(relations.RELATIONS))
_LAW_OPTIONS: dict[str, st.SearchStrategy] = {
    "power-of-two": st.sampled_from([-9, -1, 1, 3, 12]),
    "nan-kept": st.sampled_from(range(2048)),
    "strides": st.sampled_from([(kind,) for kind in View.KINDS]),
}


@st.composite
def _trials(draw: st.DrawFn, scheme: Scheme, dtypes: tuple[str, ...], divides: bool) -> tuple:
    """An input, perhaps a global scale, and a law that relates calls with its options."""
    x = draw(strategies.tensors(scheme, dtypes))
    given = draw(strategies.global_scales(x, divides=divides)) if scheme.two_level and draw(st.booleans()) else None
    law = draw(_LAWS)
    return x, given, law, [draw(_LAW_OPTIONS[law])] if law in _LAW_OPTIONS else []


class Examination:
    def __init__(self, check: Check) -> None:
        self.check, self.declared = check, check.declared
        self.quantize = Quantizer(check.backend, check.subject)
        self.scheme = self.quantize.scheme
        self.dtypes = tuple(name for name in ("float32", "bfloat16", "float16") if name in self.declared.dtypes)
        self.samples: list[Sample] = []
        self.violations: list[Violation] = []
        self.room = KEPT_ELEMENTS

    def run(self) -> None:
        check, quantize = self.check, self.quantize
        # A failure here will recur on the cases, which report it.
        with suppress(Unsupported, BackendError):
            quantize.learn_conventions()
        quantize.side_effects.clear()
        self.candidates = [quantize.recipe]
        if not quantize.qualified:
            alike = dialects_of(self.scheme, quantize.recipe.global_divides)
            self.candidates = [r for r in alike if r.element_max == quantize.recipe.element_max]
        self.misses = dict.fromkeys(self.candidates, 0)

        matrices = self.scheme.tiled or self.declared.ndim == 2 or self.declared.multiple_of[0] > 1
        own = user_probes(check, matrices=matrices)
        for probe in chain(golden_probes(quantize.recipe), seeded_probes(self.scheme, self.dtypes), own):
            self._probe(probe)
        if self.dtypes:
            self._relations()
            self._search()
        if check.settings.huge:
            self._huge()
        self._conclude()

    def _begin(self, name: str) -> bool:
        self.quantize.case = self.check.case_id(name)
        return self.check.wants(self.quantize.case)

    def _probe(self, probe: Probe) -> None:
        swizzles = self.declared.takes("quantize", "swizzle") and self.scheme.scale_format is not None
        for swizzle in (False, True)[: 1 + (swizzles and probe.name.startswith("seeded"))]:
            if not self._begin(probe.name + "-swizzled" * swizzle):
                continue
            with self.check.attempt(self.quantize.case, hint=advice(self.scheme, probe.x.shape, probe.x.dtype)):
                x = fit(probe.x, self.scheme, self.declared, keep_shape=probe.about_shape)
                try:
                    sample = self.quantize(x, probe.given, swizzle=swizzle)
                except BackendError as error:
                    if x.size or self.declared.total or not error.refusal:
                        raise
                    raise Unsupported("empty tensors, on which it raises") from error
                if x is probe.x and sample.given is probe.given:
                    sample.references = dict(probe.references)
                sample.extended = probe.extended
                self._judge(sample)

    def _judge(self, sample: Sample) -> None:
        found = self._broken_by(sample)
        if not self.quantize.qualified:
            for recipe in self.misses:
                self.misses[recipe] += bool(pointwise.departures(sample, sample.reference(recipe)).any())
        news = {violation.law for violation in found} - {violation.law for violation in self.violations}
        if sample.x.size <= self.room or news:
            self.room = max(self.room - sample.x.size, SMALL)
            self.samples.append(sample)
            self.violations += found

    def _broken_by(self, sample: Sample) -> list[Violation]:
        if self.quantize.qualified and sample.q.codes.any() and sample.equals(sample.reference()):
            return []  # the simulator's own bits, which `fpsim faults` holds to the laws
        found = pointwise.violations(sample)
        if self.quantize.qualified:
            wrong = pointwise.departures(sample, sample.reference(), total=self.declared.total)
            found += [Violation("dialect", sample, wrong)] * bool(wrong.any())
        return found

    def _relations(self) -> None:
        height, width = self.scheme.block[0] or 1, block_width(self.scheme)
        x = varied(f"{self.scheme}/relations", self.scheme, (height + 3, 3 * width), WIDE_DTYPES[self.dtypes[0]])
        for given in (None, np.array(2, np.float32))[: 1 + self.scheme.two_level]:
            if self._begin("law-ties"):
                with self.check.attempt(self.quantize.case, hint=advice(self.scheme, (1, width))):
                    self.violations += relations.ties(self.quantize, self.scheme, given)
        base = None
        for name, law in relations.RELATIONS.items():
            if self._begin(f"law-{name}"):
                with self.check.attempt(self.quantize.case, hint=advice(self.scheme, x.shape)):
                    base = base or self.quantize(x)
                    self.violations += law(self.quantize, base)
        if self._begin("law-nan-kept-large"):  # a vectorized maximum, which drops NaN, is only used on larger tensors
            with self.check.attempt(self.quantize.case):
                large = varied(f"{self.scheme}/relations", self.scheme, (max(height, 16), 256), x.dtype)
                for given in (None, self.quantize.natural_scale(large))[: 1 + self.scheme.two_level]:
                    self.violations += relations.nan_anywhere(self.quantize, self.quantize(large, given), 1)

    def _search(self) -> None:
        """Each example faces the laws of one call, and one of the laws that relate calls."""
        quantize = self.quantize

        if not self._begin("law-search"):
            return
        count = example_count(self.check.settings.examples, len(self.declared.recipes))
        for x, given, law, options in examples(
            count, _trials, self.scheme, self.dtypes, quantize.recipe.global_divides
        ):
            with self.check.attempt(quantize.case, hint=advice(self.scheme, x.shape, x.dtype)):
                self._judge(sample := quantize(x, given))
                self.violations += relations.RELATIONS[law](quantize, sample, *options)

    def _huge(self) -> None:
        """The last rows of a tensor of over 2^31 elements must be what they are alone."""
        if not self._begin("huge-offsets"):
            return
        with self.check.attempt(self.quantize.case):
            if self.scheme.block[0] != 1 or self.declared.layout == "swizzled" or not self.dtypes:
                raise Unsupported("--huge, which needs row-major scales that belong to one row")
            dtype = WIDE_DTYPES["bfloat16" if "bfloat16" in self.dtypes else self.dtypes[0]]
            body, tail = (varied(part, self.scheme, (128, 4096), dtype) for part in ("body", "tail"))
            alone = self.quantize(tail, self.quantize.natural_scale(tail) if self.scheme.two_level else None)
            got = self.quantize.last_rows(Stacked(body, tail, 2**19 + 128), alone.given, len(tail))
            if isinstance(got, Packed):
                got = Packed(got.data, got.scales, got.global_scale, got.recipe, tail.shape)
            last = Sample(tail, alone.given, read_result(got, alone.recipe, tail.shape), case=alone.case)
            if (wrong := relations.unequal(last, alone.q)).any():
                self.violations.append(Violation("offsets", last, wrong, alone.q))

    def _conclude(self) -> None:
        check, result, quantize = self.check, self.check.result, self.quantize
        if not result.checked:
            return
        result.notes += filter(
            None, [quantize.convention, quantize.needs_scale * "the suite supplied the global scale"]
        )
        if any(sample.judged.any() for sample in self.samples):
            self._name_dialect()
        self.violations += quantize.side_effects
        if self.violations:
            for finding in findings(check, quantize, self.samples, self.violations, self._broken_by):
                check.report(finding, distinct=True)
        # A total backend's edge cases are already compared bit for bit, so only a report has a use for its range.
        if not check.settings.cases and (check.settings.report or not self.declared.total):
            result.observed |= observe_quantizer(quantize, self.dtypes)
            result.notes += _range_ends(result.observed.get("error_by_magnitude", []))

    def _name_dialect(self) -> None:
        result, quantize = self.check.result, self.quantize
        if quantize.qualified:
            if not any(v.law == "dialect" for v in self.violations):
                result.dialect = quantize.recipe.name
            return
        quantize.recipe = min(self.misses, key=lambda recipe: self.misses[recipe])  # the closest stands as reference
        aliases = DIALECT_ALIASES[self.scheme.family]
        fitting = [
            r.name for r, n in self.misses.items() if not n and r.dialect in set(self.scheme.dialects) - set(aliases)
        ]
        if not fitting:
            self.check.verdict = "lawful"
            return
        result.dialect = fitting[0]
        if fitting[1:]:
            result.notes.append(f"the cases that ran fit {', '.join(fitting[1:])} as well")


def _range_ends(curve: list[list]) -> list[str]:
    """Outside the laws' domain, where values are lost is something to report and not to fail."""
    lost = [octave for octave, error, _ in curve if error is None or error > LOST]
    below, above = [octave for octave in lost if octave < 0], [octave for octave in lost if octave > 0]
    ends = [f"from 2^{max(below)} down"] if below else []
    ends += [f"from 2^{min(above)} up"] if above else []
    return [f"its range ends: tensors lose their values {' and '.join(ends)}"] if ends and 0 not in lost else []


def _subjects(declared: Declarations) -> tuple[str, ...]:
    return declared.recipes if "quantize" in declared.functions else ()


OPERATIONS = [Operation("quantize", _subjects, lambda check: Examination(check).run())]
