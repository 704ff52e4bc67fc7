"""quantize_stochastic. Hardware draws its own random bits, so rounding is judged by its distribution.

A backend that has our generator's very bits is `exact`, and one that declares TOTAL must.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import lcm
from typing import Any

import numpy as np

from fpsim.codec import decode
from fpsim.golden.cases.quantize import fields
from fpsim.golden.cases.training import along_every_gap
from fpsim.golden.store import shipped
from fpsim.golden.tensors import BF16, F32, varied
from fpsim.golden.values import magnitudes
from fpsim.harness.core.bits import same
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.exhibits import Example, shown
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.core.judges import SHOWN_ELEMENTS, ArrayJudge
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.quantize import laws
from fpsim.harness.ops.quantize.call import Quantization
from fpsim.harness.ops.quantize.examples import part_at
from fpsim.harness.ops.quantize.readings import dialects_of
from fpsim.harness.ops.quantize.source import read_result
from fpsim.harness.ops.training.distribution import rounding_cause
from fpsim.harness.sources.fitting import fit
from fpsim.harness.sources.live import LiveSource
from fpsim.records.formats import E2M1, E4M3FN
from fpsim.records.training import PRETRAINING_ROWS

# Zero, which some kernels take for "no noise", and seeds that differ only in their low or high word.
SEEDS = (0, 1, 1 << 32)
VARIED_SHAPE = (32, 128)
_OBSERVED = {
    "global-scale": "The global scale is not that of rounding to nearest",
    "scales": "The scales are not those of rounding to nearest",
}


def cases(check: Check) -> Iterator[Call]:
    keys = [{"seed": seed} for seed in SEEDS]
    if check.declared.takes("quantize_stochastic", "stream"):
        keys.append({"seed": SEEDS[0], "stream": 1})
    x = along_every_gap().astype(F32 if "float32" in check.declared.dtypes else BF16)
    yield check.case("distribution", {"x": x, "keys": keys})
    shape = tuple(lcm(side, multiple) for side, multiple in zip(VARIED_SHAPE, check.declared.multiple_of, strict=True))
    x = varied("stochastic/varied", PRETRAINING_ROWS.scheme, shape, x.dtype)
    yield check.case("varied", {"x": x, "keys": keys[:1]}, "varied")
    for case in shipped().cases("quantize_stochastic", check.subject):
        for variant in case.variants:
            yield check.golden(case, {"keys": [variant.options]}, variant.outputs)


class StochasticQuantizer(LiveSource[Call]):
    """A case is asked under each of its "keys". The outputs are the first answer, and the values of all the "draws"."""

    def __call__(self, case: Call) -> Call:
        x = fit(case.inputs["x"], PRETRAINING_ROWS.scheme, self.declared, keep_shape=True)
        replies = [self.backend.request("quantize_stochastic", x, **key) for key in case.inputs["keys"]]
        results = [read_result(reply.value, PRETRAINING_ROWS, x.shape) for reply in replies]
        side_effect = next(filter(None, (reply.side_effect for reply in replies)), None)
        outputs: dict[str, Any] = fields(results[0]) | {"draws": [decode(q.codes, E2M1) for q in results]}
        if "varied" not in case.tags:
            return Call.answering(case, outputs, side_effect)
        # The result's own recipe says which way its global scale is stored.
        recipe = dialects_of(PRETRAINING_ROWS.scheme, replies[0].value.recipe.global_divides)[0]
        outputs["q"] = replace(results[0], recipe=recipe)
        return Quantization.answering(case, outputs, side_effect, slack=self.declared.slack)


def _not_neighbours(call: Quantization) -> np.ndarray:
    """The elements that are neither of the two values around x, under the stored scales."""
    grid, sizes = magnitudes(E2M1), np.abs(call.wide / call.unit)
    least, most = (np.minimum(sizes * (1 + side * call.code_slack), E2M1.max) for side in (-1, 1))
    low, high = grid[np.searchsorted(grid, least, "right") - 1], grid[np.searchsorted(grid, most)]
    rounded = call.elements * np.sign(call.wide)
    return np.asarray((rounded < low) | (rounded > high))


def _broken_on_varied(call: Quantization) -> list[Violation[Call]]:
    """The first law only: each rests on those before it."""
    every = np.ones(call.block_amax.shape, bool)
    for name, law in (("global-scale", laws.global_scale), ("scales", laws.block_scale)):
        if (wrong := law(call, every)).any():
            return [Violation(name, call, wrong)]
    return [Violation("neighbours", call, wrong)] if (wrong := _not_neighbours(call)).any() else []


class StochasticJudge(ArrayJudge):
    def laws_tested_by(self, call: Call) -> Iterable[str]:
        return ["generator" if call.expected else "neighbours" if "varied" in call.tags else "distribution"]

    def broken_by(self, call: Call) -> list[Violation[Call]]:
        if call.expected:
            return super().broken_by(call) if self.total else []
        if isinstance(call, Quantization):
            return _broken_on_varied(call)
        if found := rounding_cause(along_every_gap(), call.outputs["draws"]):
            return [Violation("distribution", call, found[1])]
        wrong = call.outputs["scales"] != E4M3FN.max_code
        return [Violation("scales", call, wrong)] if wrong.any() else []

    def passing_verdict(self) -> str:
        matches = [same(call.outputs[name], call.expected[name]) for call in self.calls for name in call.expected]
        return "exact" if matches and all(matches) else "lawful"

    def cause(self, violation: Violation[Call], rerun: Any) -> Cause:
        if violation.call.expected:
            return Cause("stochastic", "The bits are not the reference generator's.", "generator")
        if violation.law == "neighbours":
            return Cause("stochastic", "Not a neighbour: where scales differ, values go to neither code around them.")
        found = violation.law == "distribution" and rounding_cause(along_every_gap(), violation.call.outputs["draws"])
        return found[0] if found else unclassified(_OBSERVED[violation.law])

    def example(self, cause: Cause, violation: Violation[Call], rerun: Any) -> Example:
        call, wrong = violation.call, violation.wrong
        if isinstance(call, Quantization):
            elements, scale = part_at(call.scheme, wrong)
            return Example({"x": shown(call.x[elements])}, call.exhibit(elements, scale))
        if violation.law != "distribution":
            return super().example(cause, violation, rerun)
        x, got = (shown(array[wrong][:SHOWN_ELEMENTS]) for array in (call.inputs["x"], call.outputs["draws"][0]))
        return Example({"x": x}, {"values": got}, {"values": "the two neighbours of x, with x as their mean"})
