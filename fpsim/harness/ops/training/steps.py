"""linear_step: one forward and backward pass of a quantized layer."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from math import lcm
from typing import Any

import numpy as np

from fpsim.golden.cases.summable import linear_inputs
from fpsim.golden.cases.training import PRETRAINING
from fpsim.golden.store import shipped
from fpsim.golden.tensors import BF16, F32, block_width
from fpsim.gradients.linear import Step, as_rows, fake_quantize, linear_step, pretraining_operands
from fpsim.harness.core.bits import as_result, is_alike, same, values_of
from fpsim.harness.core.calls import Call, Violation
from fpsim.harness.core.errors import NO_ANSWER, BackendError
from fpsim.harness.core.findings import Cause
from fpsim.harness.core.judges import form_of
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.quantize.cases import training_recipes
from fpsim.harness.ops.training.sums import SumJudge, pattern, resembles
from fpsim.harness.sources.declarations import Declarations
from fpsim.harness.sources.fitting import fit, require_dtype
from fpsim.harness.sources.live import LiveSource
from fpsim.quantizer import dequantize, quantize
from fpsim.records import Recipe, get_recipe
from fpsim.records.training import PRETRAINING_ROWS, PRETRAINING_TILES

NOUNS = {"grad_input": "input", "grad_weight": "weight", "grad_bias": "bias"}
# Scales and their products round this many times at most, beside the sum.
SCALE_ROUNDINGS = 8


def subjects(declared: Declarations) -> list[str]:
    return [*training_recipes(declared), *([PRETRAINING] if declared.takes("linear_step", "seed") else [])]


def cases(check: Check) -> Iterator[Call]:
    if check.subject == PRETRAINING:
        for case in shipped().cases("linear_step", PRETRAINING):
            options = case.variants[0].options | {"reading": PRETRAINING_ROWS}
            yield check.golden(case, options, case.variants[0].outputs)
        return
    recipe = _reading(check)
    yield _aligned(check, recipe)
    for case in shipped().cases_or("linear_step", recipe.scheme, lambda _: ()):
        for variant in case.variants:
            if variant.options["recipe"] == recipe.name:
                yield check.case(case.name, case.inputs | {"reading": recipe}, "ragged", expected=variant.outputs)
    inputs, expected = _seeded(recipe, (2, 9, block_width(recipe.scheme) + 5), 19, BF16)
    yield check.case("batched.bf16", inputs, "ragged", expected=expected)


@lru_cache(maxsize=64)
def _seeded(recipe: Recipe, shape: tuple[int, ...], outputs: int, dtype: np.dtype) -> tuple[dict, dict]:
    inputs: dict[str, Any] = linear_inputs(recipe, recipe, shape, outputs, dtype)
    return inputs | {"reading": recipe}, linear_step(recipe=recipe, **inputs)._asdict()


def _aligned(check: Check, recipe: Recipe) -> Call:
    rows = lcm(32, recipe.scheme.block[0] or 1, *check.declared.multiple_of)
    dtype = F32 if "float32" in check.declared.dtypes else BF16
    inputs, expected = _seeded(recipe, (rows, 2 * lcm(block_width(recipe.scheme), rows)), rows, dtype)
    return check.case("aligned", inputs, "aligned", expected=expected)


def _reading(check: Check) -> Recipe:
    """Dialects agree on these inputs, except that a bare e4m3fnuz scheme may scale to 224 or to 240."""
    recipe = get_recipe(check.subject)
    if ":" not in check.subject and "rocm224" in recipe.scheme.dialects:
        with suppress(*NO_ANSWER):
            call = Layer(check.backend, check.subject)(_aligned(check, other := Recipe(recipe.scheme, "rocm224")))
            if np.array_equal(call.outputs["grad_input"], call.expected["grad_input"]):
                return other
    return recipe


class Layer(LiveSource[Call]):
    """The input "reading" is the recipe that the expected results were made with."""

    def __call__(self, case: Call) -> Call:
        inputs, output = case.inputs, case.expected["output"]
        require_dtype(self.declared, inputs["x"].dtype)
        if "seed" in inputs:
            fit(inputs["weight"], PRETRAINING_TILES.scheme, self.declared, keep_shape=True)
        elif "aligned" not in case.tags:
            fit(inputs["x"], inputs["reading"].scheme, self.declared, keep_shape=True)
        arrays = [inputs[name] for name in ("x", "weight", "grad_output")]
        options = {name: inputs[name] for name in ("bias", "seed") if name in inputs}
        reply = self.backend.request("linear_step", *arrays, inputs.get("recipe", self.subject), **options)
        if not isinstance(reply.value, tuple | list) or len(reply.value) != len(Step._fields):
            raise BackendError(f"returned {type(reply.value).__name__}, not the four results {', '.join(Step._fields)}")
        as_result(reply.value[0], output.shape, output.dtype)
        return Call.answering(case, Step(*reply.value)._asdict(), reply.side_effect)


class StepJudge(SumJudge):
    def passing_verdict(self) -> str:
        return "bounded" if self.result.subject == PRETRAINING else "exact"

    def wrong(self, call: Call, name: str) -> np.ndarray:
        """A pretraining step's sums round: in float32, in any order, and truncated at each step at worst."""
        if "seed" not in call.inputs:
            return super().wrong(call, name)
        x, weight, gradient, seed = (call.inputs[key] for key in ("x", "weight", "grad_output", "seed"))
        forward = quantize(x, PRETRAINING_ROWS), quantize(weight, PRETRAINING_TILES)
        a, b = [forward, *pretraining_operands(x, weight, gradient, seed)][Step._fields.index(name)]
        sizes = np.abs(values_of(dequantize(a))) @ np.abs(values_of(dequantize(b))).T
        return ~(
            np.abs(values_of(call.outputs[name]) - call.expected[name])
            <= (a.shape[1] + SCALE_ROUNDINGS) * 2.0**-23 * sizes
        )

    def cause(self, violation: Violation[Call], rerun: Any) -> Cause:
        call, name = violation.call, violation.law
        if name == "output":
            aligned_is_right = "aligned" in self.result.tested and all(
                "aligned" not in v.call.tags for v in self.violations
            )
            return _forward_cause(call, aligned_is_right)
        if words := _gradient_in_words(call, name):
            return Cause("gradient", words, name)
        if rerun and "seed" in call.inputs:
            reseeded = Call(call.case, call.inputs | {"seed": call.inputs["seed"] + 1}, expected=call.expected)
            with suppress(*NO_ANSWER):
                if same(call.outputs[name], rerun(reseeded).outputs[name]):
                    return Cause("stochastic", f"Same noise: {name} does not change with the seed.")
        return Cause("gradient", f"The forward pass is right, but the {NOUNS[name]} gradient is not.", name)


def _forward_cause(call: Call, aligned_is_right: bool) -> Cause:
    got, expected = call.outputs["output"], call.expected["output"]
    x, weight, bias = as_rows(call.inputs["x"]), call.inputs["weight"], values_of(call.inputs.get("bias", np.zeros(1)))
    if bias.any() and resembles(got, values_of(expected) - bias):
        return Cause("epilogue", "The layer's output lacks its bias.")
    stored_x, stored_weight = (values_of(fake_quantize(array, call.inputs["reading"])) for array in (x, weight))
    x, weight = values_of(x), values_of(weight)
    guesses = {"both operands": x @ weight.T, "the input": x @ stored_weight.T, "the weight": stored_x @ weight.T}
    nearest = min(guesses, key=lambda which: np.abs(as_rows(values_of(got)) - bias - guesses[which]).sum())
    if resembles(got, guesses[nearest] + bias):
        return Cause("gradient", f"The training forward pass leaves {nearest} unquantized, unlike inference.", "output")
    if words := pattern(got, expected):
        return Cause("gradient", f"The training output {words}.", "output")
    if aligned_is_right and expected.dtype == F32:
        return Cause("ragged", "The layer's output is wrong where sizes are not whole blocks.")
    return Cause(
        "gradient", "The training forward pass is not the product of the values that quantize stores.", "output"
    )


def _gradient_in_words(call: Call, name: str) -> str | None:
    got, expected, noun = call.outputs[name], call.expected[name], NOUNS[name]
    if got is None:
        return f"The {noun} gets no gradient."
    start = f"The forward pass is right, but the {noun} gradient"
    if not is_alike(got, expected):
        return f"{start} is {form_of(got)}, not {form_of(expected)}."
    x, weight, gradient = (as_rows(values_of(call.inputs[key])) for key in ("x", "weight", "grad_output"))
    unquantized = {"grad_input": ("weight", gradient @ weight), "grad_weight": ("input", gradient.T @ x)}
    if name in unquantized and resembles(got, unquantized[name][1]):
        return f"{start} is taken with the unquantized {unquantized[name][0]}, not the one that the forward pass used."
    return f"{start} {words}." if (words := pattern(got, expected)) else None
