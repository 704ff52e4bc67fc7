"""Calling a backend's fake_quantize."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fpsim.golden.cases.summable import summable
from fpsim.golden.store import shipped
from fpsim.golden.tensors import BF16, F32, block_width, varied
from fpsim.harness.core.bits import as_array, as_result, values_of
from fpsim.harness.core.calls import Call
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.fake_quantize.call import FakeQuantization
from fpsim.harness.ops.fake_quantize.reading import under_lawful_scales
from fpsim.harness.ops.quantize.call import Quantization
from fpsim.harness.ops.quantize.readings import dialects_like, other_readings
from fpsim.harness.ops.quantize.source import Quantizer, natural_scale
from fpsim.quantizer import quantize
from fpsim.records import Recipe
from fpsim.records.arguments import CAST_DTYPES


def summable_cases(check: Check, recipe: Recipe) -> Iterator[Call]:
    """Those of a layer's operands, on which every dialect gives the same values."""
    for case in shipped().cases_or("fake_quantize", recipe.scheme, lambda _: ()):
        if any(variant.options["recipe"] == recipe.name for variant in case.variants):
            yield check.case(case.name, case.inputs, "ragged")
    shape = (32 * (recipe.scheme.block[0] or 1), 2 * block_width(recipe.scheme))
    yield check.case("aligned.bf16", {"x": summable("fake", recipe, shape, BF16)})
    yield check.case("varied", {"x": varied("fake", recipe.scheme, shape, F32)})


class FakeQuantizer(Quantizer):
    function = "fake_quantize"

    @np.errstate(all="ignore")
    def read(self, case: Call, value: Any, side_effect: str | None) -> FakeQuantization:
        x = case.inputs["x"]
        dtype = as_array(value).dtype
        if "BARE" not in self.declared.constants or dtype.name not in CAST_DTYPES:
            dtype = x.dtype  # only a bare function may choose its own
        value = as_result(value, x.shape, dtype)
        given = {name: case.inputs.get(name) for name in ("global_scale", "scales")}
        reference = quantize(x, self.recipe, **given)
        outputs = {"returned": value, "values": value.astype(F32) if dtype == np.float64 else value, "q": reference}
        call = FakeQuantization.answering(case, outputs, side_effect, slack=self.declared.slack)
        if self.scheme.family != "mx":  # the scales are known only as well as the laws fix them
            call.slack += 2 * call.scale_slack
        return call if call.has_bits_of(reference) else under_lawful_scales(call)

    def dialects(self) -> list[Recipe]:
        """Values do not show which way a global scale is stored, unless the caller gives it."""
        if self.qualified or not self.scheme.two_level or self.declared.takes(self.function, "global_scale"):
            return super().dialects()
        return dialects_like(self.recipe, either_way=True)

    def _rules_to_try(self) -> list[Recipe]:
        if self.declared.takes(self.function, "global_scale"):
            return super()._rules_to_try()
        return other_readings(self.recipe, either_way=True)

    def _broken_rules(self, call: Quantization, recipe: Recipe) -> set[str]:
        """Under each rule the values lie on another grid, so only one rule's are much nearer than the rounding."""
        values = Quantization.answering(call, {"q": call.reference(recipe)}).values
        returned = values_of(call.outputs["values"])
        is_near = np.abs(returned - values).sum() <= np.abs(returned - call.wide).sum() / 4
        return set() if is_near else {"nearest-codes"}

    def _learn_global_scale(self) -> None:
        if self.declared.takes(self.function, "global_scale"):
            super()._learn_global_scale()

    def _global_convention(self, small: Quantization | None) -> tuple[bool, str]:
        """Under the wrong convention, a block of 12 saturates or vanishes."""
        multiplier = float(natural_scale(np.array(12, F32), self.recipe))
        trials = (self._trial(12, given) for given in (multiplier, 1 / multiplier))
        # Sorted, so that values in the wrong order do not hide it.
        direct, inverted = (np.abs(np.sort(call.values) - np.sort(call.wide)).max() for call in trials)
        basis = "assumed: inverting it throughout would look the same; --global-scale pins it"
        return bool(inverted < direct) != self.recipe.global_divides, basis
