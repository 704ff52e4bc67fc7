"""The quantize judge, for values. Those that no lawful scale gives break the law of block scales."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np

from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.hypotheses import first_fit
from fpsim.harness.ops.fake_quantize.call import FakeQuantization
from fpsim.harness.ops.fake_quantize.diagnosis import reproduces, wrong_element_formats, wrong_formulas
from fpsim.harness.ops.fake_quantize.reading import under_any_scales
from fpsim.harness.ops.quantize.call import LEAST_NORMAL_SCALE, Quantization
from fpsim.harness.ops.quantize.diagnosis import Diagnosis, Violations
from fpsim.harness.ops.quantize.judge import QuantizeJudge
from fpsim.harness.ops.quantize.readings import dialects_like
from fpsim.records import Recipe

# Each of a hundred guesses is tried on every call, so larger calls are used only if no smaller one fails.
GUESSED_ELEMENTS = 1 << 13
# Guesses are held to such calls if any fails. Tails and further axes go wrong in ways of their own, and a caller's
# global scale may be meant the other way up.
_PLAINER: tuple[Callable[[Quantization], bool], ...] = (
    lambda call: "ragged" not in call.tags,
    lambda call: call.x.ndim == 2,
    lambda call: "given" not in call.tags,
)


def _scale_rules(recipe: Recipe) -> list[Recipe]:
    """Formulas allow for the order of operations, so only MX's dialects give them other scales."""
    return dialects_like(recipe) if recipe.scheme.family == "mx" else [recipe]


class FakeDiagnosis(Diagnosis):
    def by_stage(self, core: Violations, evidence: list[Quantization]) -> Cause:
        calls = sorted((call for call in evidence if isinstance(call, FakeQuantization)), key=lambda call: call.x.size)
        failing = [call for call in calls if call.unlawful.any()]
        if not failing:
            return super().by_stage(core, evidence)
        if all(np.array_equal(call.returned, call.x) for call in calls):
            return Cause("rounding", "Nothing is rounded: the input is returned as it is.")
        if not any(call.returned.any() for call in calls):
            return Cause("zero-collapse", "Every value that is returned is zero.")
        for is_plain in _PLAINER:
            if plain := list(filter(is_plain, failing)):
                calls, failing = list(filter(is_plain, calls)), plain
        calls = [call for call in calls if call.x.size <= max(GUESSED_ELEMENTS, failing[0].x.size)]
        dialects = [] if self.dialect.scheme.family == "nvfp4" else _scale_rules(self.dialect)
        for dialect in dict.fromkeys([self.dialect, *dialects]):
            if cause := first_fit(wrong_formulas(dialect), partial(reproduces, calls)):
                return cause
        return self._read_back(core, calls)

    @staticmethod
    def _misread_codes(edge: Violations) -> Cause | None:
        calls = [v.call for v in edge if v.law == "finite" and v.call.is_plain and v.call.x.size <= GUESSED_ELEMENTS]
        fakes = [call for call in calls if isinstance(call, FakeQuantization)]
        guesses = (guess for call in fakes[:1] for d in _scale_rules(call.recipe) for guess in wrong_element_formats(d))
        return first_fit(guesses, partial(reproduces, fakes))

    def _read_back(self, core: Violations, calls: list[FakeQuantization]) -> Cause:
        """The fault of a quantizer that gives the same values, if there are scales that explain them all."""
        lawful_scales = not any((call.off_grid & call.unlawful).any() for call in calls)
        lost = [call.any_in_block(call.unlawful) & ~call.any_in_block(call.values != 0) for call in calls]
        if all((call.unlawful <= call.spread(blocks)).all() for call, blocks in zip(calls, lost, strict=True)):
            ideal = np.concatenate([call.ideal_scales[blocks] for call, blocks in zip(calls, lost, strict=True)])
            if self.dialect.scheme.family == "nvfp4" and ideal.max() < LEAST_NORMAL_SCALE:
                return Cause("zero-collapse", "Blocks whose scale is below 2^-6, an E4M3 subnormal, become zero.")
        readings = list(takewhile(bool, (under_any_scales(call) if call.unlawful.any() else call for call in calls)))
        if len(readings) == len(calls):
            cause = super().by_stage(core, list(filter(None, readings)))
        elif lawful_scales:
            cause = super().by_stage(core, list(calls))
        else:
            return unclassified("The values are not codes times the scales that the recipe calls for")
        return replace(cause, sentence=f"Read back as codes and scales, the values show this. {cause.sentence}")


class FakeJudge(QuantizeJudge):
    diagnosis = FakeDiagnosis

    def broken_alone(self, call: Quantization) -> dict[str, np.ndarray]:
        assert isinstance(call, FakeQuantization)
        broken, off_grid = super().broken_alone(call), call.off_grid & call.spread(call.judged)
        return broken | {"block-scale": off_grid} if off_grid.any() else broken
