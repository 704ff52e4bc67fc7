"""Calling a backend's fake_quantize."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.golden.cases.summable import summable
from fpsim.golden.store import shipped
from fpsim.golden.tensors import BF16, F32, block_width, varied
from fpsim.harness.core.bits import as_array, as_result, values_of
from fpsim.harness.core.calls import Call
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.fake_quantize.call import FakeQuantization
from fpsim.harness.ops.fake_quantize.reading import read_back
from fpsim.harness.ops.quantize.call import Quantization
from fpsim.harness.ops.quantize.source import Quantizer, natural_scale
from fpsim.quantizer import quantize
from fpsim.records import Recipe


def summable_cases(check: Check, recipe: Recipe) -> Iterator[Call]:
    """Those of a layer's operands, on which every dialect gives the same values."""
    for case in shipped().cases("fake_quantize", recipe.scheme):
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
        if "BARE" in self.declared.constants and as_array(value).dtype in (F32, np.float64):
            value = value.astype(F32)  # a bare function may widen its input, and leave it so
        else:
            value = as_result(value, x.shape, x.dtype)
        outputs = {"returned": value, "values": as_result(value, x.shape, value.dtype)}
        reference = quantize(x, self.recipe, global_scale=case.inputs.get("global_scale"))
        call = FakeQuantization.answering(case, outputs | {"q": reference}, side_effect, slack=self.declared.slack)
        if self.scheme.family != "mx":  # the scales are known only as well as the laws fix them
            call.slack += 2 * call.scale_slack
        if call.has_bits_of(reference):
            return call
        readings = [read_back(piece, piece.returned) for piece in call.pieces()]
        codes, off_grid = (
            np.concatenate(parts) for parts in zip(*((r.q.codes, r.off_grid) for r in readings), strict=True)
        )
        scales = readings[0].q.scales if self.scheme.per_tensor else np.concatenate([r.q.scales for r in readings])
        stored = readings[0].q.global_scale if len(readings) == 1 else reference.global_scale
        q = replace(reference, codes=codes, scales=scales, global_scale=stored)
        return replace(call, outputs=outputs | {"q": q, "off-grid": off_grid})

    def dialects(self) -> list[Recipe]:
        """Values do not show which way a global scale is stored, unless the caller gives it."""
        if self.qualified or not self.scheme.two_level or self.declared.takes(self.function, "global_scale"):
            return super().dialects()
        return [Recipe(self.scheme, dialect) for dialect in self.scheme.dialects]

    def _scales_to_224(self) -> bool:
        """Under 240, a block's maximum comes back as it is too, but its other values lie on another grid."""
        call = self._trial(448)
        return bool((values_of(call.outputs["values"]) == call.under(call.reference(self._rocm224)).values).all())

    def _learn_global_scale(self) -> None:
        if self.declared.takes(self.function, "global_scale"):
            super()._learn_global_scale()

    def _global_convention(self, small: Quantization | None) -> tuple[bool, str]:
        """Under the wrong convention, a block of 12 saturates or vanishes."""
        multiplier = float(natural_scale(np.array(12, F32), self.recipe))
        errors = [
            np.abs(call.values - call.wide).max() for call in map(self._trial, (12, 12), (multiplier, 1 / multiplier))
        ]
        inverted = bool(errors[1] < errors[0])
        return (
            inverted != self.recipe.global_divides,
            "assumed: inverting it throughout would look the same; --global-scale pins it",
        )
