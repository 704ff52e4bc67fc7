"""The checks of linear_step and fake_quantize."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from math import lcm
from typing import Any

import numpy as np

from fpsim.golden.cases.training import PRETRAINING
from fpsim.golden.model import Case
from fpsim.golden.store import shipped
from fpsim.golden.summable import linear_inputs, summable
from fpsim.golden.tensors import BF16, F32, block_width, varied
from fpsim.gradients.linear import Step, fake_quantize, linear_step, pretraining_operands
from fpsim.harness.backend import BackendError, Declarations, Unsupported
from fpsim.harness.backend.declarations import subject_name
from fpsim.harness.check import Check, Operation
from fpsim.harness.compare import as_result, values_of
from fpsim.harness.diagnosis.causes import Cause
from fpsim.harness.diagnosis.training import fake_cause, plain_step_cause, step_cause
from fpsim.harness.fitting import fit, require_dtype
from fpsim.harness.mismatches import agrees, mismatch, report_once, same
from fpsim.quantizer import dequantize, quantize
from fpsim.records import Quantized, Recipe, get_recipe
from fpsim.records.training import PRETRAINING_ROWS, PRETRAINING_TILES


@dataclass(frozen=True)
class Trial:
    name: str
    arguments: dict[str, Any]
    due: dict[str, np.ndarray]
    whole_blocks: bool = False


def _recipes(declared: Declarations) -> list[str]:
    """TRAINING_RECIPES, or else the first recipe declared of each scheme."""
    if chosen := declared.constants.get("TRAINING_RECIPES"):
        return [subject_name(name) for name in ([chosen] if isinstance(chosen, str) else chosen)]
    first: dict[str, str] = {}
    for name in declared.recipes:
        first.setdefault(name.partition(":")[0], name)
    return list(first.values())


def _readings(subject: str) -> list[Recipe]:
    """Dialects agree on these inputs, except that a bare e4m3fnuz scheme may scale to 224 or to 240."""
    recipe = get_recipe(subject)
    other = ":" not in subject and "rocm224" in recipe.scheme.dialects
    return [recipe, *[Recipe(recipe.scheme, "rocm224")] * other]


def _golden(operation: str, recipe: Recipe) -> Iterator[Trial]:
    for case in shipped().cases(operation, recipe.scheme):
        for variant in case.variants:
            if variant.options["recipe"] == recipe.name:
                yield Trial(case.id, case.inputs, variant.outputs)


def _aligned_shape(recipe: Recipe, declared: Declarations) -> tuple[int, int]:
    rows = lcm(32, recipe.scheme.block[0] or 1, *declared.multiple_of)
    return rows, 2 * lcm(block_width(recipe.scheme), rows)


@lru_cache(maxsize=64)
def _seeded_step(name: str, recipe: Recipe, shape: tuple[int, ...], outputs: int, dtype: np.dtype) -> Trial:
    inputs = linear_inputs(recipe, recipe, shape, outputs, dtype)
    return Trial(name, inputs, linear_step(recipe=recipe, **inputs)._asdict(), name.startswith("aligned"))  # type: ignore[arg-type]


def _step_trials(recipe: Recipe, declared: Declarations) -> Iterator[Trial]:
    rows, columns = _aligned_shape(recipe, declared)
    dtype = F32 if "float32" in declared.dtypes else BF16
    yield _seeded_step("aligned", recipe, (rows, columns), rows, dtype)
    yield from _golden("linear_step", recipe)
    yield _seeded_step("batched.bf16", recipe, (2, 9, block_width(recipe.scheme) + 5), 19, BF16)


def _require(trial: Trial, recipe: Recipe, declared: Declarations) -> None:
    """Raises Unsupported for a dtype or a shape that the backend does not take."""
    require_dtype(declared, trial.arguments["x"].dtype)
    if not trial.whole_blocks:
        fit(trial.arguments["x"], recipe.scheme, declared, keep_shape=True)


def _step(check: Check, arguments: dict[str, Any], recipe: str, due: np.ndarray, **options: Any) -> dict[str, Any]:
    arrays = [arguments[key] for key in ("x", "weight", "grad_output")]
    options |= {key: arguments[key] for key in arguments.keys() & {"bias"}}
    results = check.backend.call("linear_step", *arrays, recipe, **options)
    if not isinstance(results, tuple | list) or len(results) != len(Step._fields):
        raise BackendError(f"returned {type(results).__name__}, not the four results {', '.join(Step._fields)}")
    as_result(results[0], due.shape, due.dtype)
    return {name: x if x is None else np.asarray(x) for name, x in zip(Step._fields, results, strict=True)}


def _check_steps(check: Check) -> None:
    if check.subject == PRETRAINING:
        _check_pretraining(check)
        return
    recipe, aligned_is_right = _reading_of_step(check), False
    for trial in _step_trials(recipe, check.declared):
        if not check.wants(case := check.case_id(trial.name)):
            continue
        with check.attempt(case):
            _require(trial, recipe, check.declared)
            got = _step(check, trial.arguments, check.subject, trial.due["output"])
            name = next((name for name in Step._fields if not agrees(got[name], trial.due[name])), None)
            aligned_is_right |= trial.whole_blocks and name is None
            if name is None:
                continue
            cause = step_cause(name, trial.arguments, got[name], trial.due[name], recipe.name)
            if aligned_is_right and name == "output" and trial.due[name].dtype == F32:
                cause = cause or Cause("ragged", "The layer's output is wrong where sizes are not whole blocks.")
            cause = cause or plain_step_cause(name)
            report_once(check, mismatch(cause, case, trial.arguments, name, got[name], trial.due[name]))


def _reading_of_step(check: Check) -> Recipe:
    first, *others = _readings(check.subject)
    for recipe in others:
        trial = next(_step_trials(recipe, check.declared))
        with suppress(Unsupported, BackendError):
            due = trial.due["grad_input"]
            if agrees(_step(check, trial.arguments, check.subject, trial.due["output"])["grad_input"], due):
                return recipe
    return first


def _bound(a: Quantized, b: Quantized) -> np.ndarray:
    """A float32 sum in any order, truncated at each step, and a few roundings of the scales."""
    sizes = np.abs(values_of(dequantize(a))) @ np.abs(values_of(dequantize(b))).T
    return (a.shape[1] + 8) * 2.0**-23 * sizes


def _check_pretraining(check: Check) -> None:
    check.verdict = "bounded"
    for golden in shipped().cases("linear_step", PRETRAINING):
        if check.wants(golden.id):
            with check.attempt(golden.id):
                _check_pretraining_step(check, golden)


def _check_pretraining_step(check: Check, golden: Case) -> None:
    inputs, due, seed = golden.inputs, golden.variants[0].outputs, golden.variants[0].options["seed"]
    x, weight, dy = inputs["x"], inputs["weight"], inputs["grad_output"]
    fit(weight, PRETRAINING_TILES.scheme, check.declared, keep_shape=True)
    results = _step(check, inputs, "nvfp4", due["output"], seed=seed)
    forward = quantize(x, PRETRAINING_ROWS), quantize(weight, PRETRAINING_TILES)
    for name, operands in zip(due, [forward, *pretraining_operands(x, weight, dy, seed)], strict=True):
        got, wrong = results[name], None
        if got is not None and (got.dtype, got.shape) == (F32, due[name].shape):
            wrong = ~(np.abs(values_of(got) - due[name]) <= _bound(*operands))
            if not wrong.any():
                continue
        cause = step_cause(name, inputs, got, due[name], PRETRAINING_ROWS.name)
        if (
            not cause
            and name != "output"
            and same(got, _step(check, inputs, "nvfp4", due["output"], seed=seed + 1)[name])
        ):
            cause = Cause("stochastic", f"Same noise: {name} does not change with the seed.")
        report_once(check, mismatch(cause or plain_step_cause(name), golden.id, inputs, name, got, due[name], wrong))
        return


def _fake_trials(check: Check, recipe: Recipe) -> Iterator[Trial]:
    yield from _golden("fake_quantize", recipe)
    shape = _aligned_shape(recipe, check.declared)
    inputs = {"aligned.bf16": summable("fake", recipe, shape, BF16)}
    if ":" in check.subject:
        inputs["varied"] = varied("fake", recipe.scheme, shape, F32)
    for name, x in inputs.items():
        yield Trial(name, {"x": x}, {"values": fake_quantize(x, recipe)}, whole_blocks=True)


def _check_fake(check: Check) -> None:
    """A bare scheme may be any dialect, so it gets only inputs on which they all agree."""
    for trials in zip(*(_fake_trials(check, recipe) for recipe in _readings(check.subject)), strict=True):
        if not check.wants(case := check.case_id(trials[0].name)):
            continue
        with check.attempt(case):
            findings = []
            for trial in trials:
                _require(trial, get_recipe(check.subject), check.declared)
                x, due = trial.arguments["x"], trial.due["values"]
                got = as_result(check.backend.call("fake_quantize", x, check.subject), x.shape, x.dtype)
                if not agrees(got, due):
                    findings.append(mismatch(fake_cause(x, got, due), case, trial.arguments, "values", got, due))
            if len(findings) == len(trials):
                check.report(findings[0])


def _step_subjects(declared: Declarations) -> list[str]:
    if "linear_step" not in declared.functions:
        return []
    return [*_recipes(declared), *[PRETRAINING] * declared.takes("linear_step", "seed")]


OPERATIONS = [
    Operation("linear_step", _step_subjects, _check_steps),
    Operation("fake_quantize", lambda d: _recipes(d) if "fake_quantize" in d.functions else [], _check_fake),
]
