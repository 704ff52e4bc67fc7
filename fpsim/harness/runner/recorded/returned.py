"""The verdict on what a bare function returned from one call, in whatever form."""

from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.harness.core.errors import BackendError
from fpsim.harness.ops.quantize.call import Quantization
from fpsim.harness.ops.quantize.laws import broken_laws
from fpsim.harness.ops.quantize.readings import dialects_of, other_readings
from fpsim.harness.ops.quantize.source import outputs_of
from fpsim.harness.runner.recorded.diagnose import Diagnosis, judged
from fpsim.harness.sources.bare.arrays import named_arrays
from fpsim.harness.sources.bare.inference import scheme_of
from fpsim.harness.sources.bare.parts import parts_of
from fpsim.harness.sources.declarations import subject_name
from fpsim.harness.sources.storage import Storage
from fpsim.records import Packed, Quantized, Recipe, RecipeLike, get_recipe
from fpsim.records.arguments import as_global_scale


@np.errstate(all="ignore")
def judge_returned(x: np.ndarray, result: Any, recipe: RecipeLike | None, global_scale: Any, slack: float) -> Diagnosis:
    """Raises BackendError if the result cannot be read."""
    if isinstance(result, Quantized | Packed):
        if recipe is not None and get_recipe(recipe).scheme != result.recipe.scheme:
            raise BackendError(f"returned {result.recipe.scheme}, not {get_recipe(recipe).scheme}")
        stored, recipes = result, [result.recipe]
    else:
        stored, recipes = _read(x, result, recipe, global_scale)
    given = None if global_scale is None else as_global_scale(global_scale, recipes[0], x.shape)
    case = Quantization("the call", {"x": x, "global_scale": given}, slack=slack)
    readings = [replace(case, outputs=outputs_of(stored, one, x.shape), expected={}) for one in recipes]
    call = min(readings, key=_unlikeliness)
    return judged(call, Diagnosis("the quantizer", "quantize", call.scheme.name + call.recipe.limits))


def _read(x: np.ndarray, result: Any, recipe: RecipeLike | None, global_scale: Any) -> tuple[Any, list[Recipe]]:
    if len(answer := named_arrays(result)) < 2:
        raise BackendError(f"returned {type(result).__name__}, not codes and scales")
    if recipe is None:
        try:
            recipe = scheme_of(x, answer, has_global_scale=global_scale is not None).name
        except BackendError as error:
            raise BackendError(f'needs a recipe, as in recipe="nvfp4": {error}') from None
    subject = subject_name(recipe)
    scheme = get_recipe(subject).scheme
    parts = parts_of(answer, scheme, x.shape)
    if parts.scales is None:
        raise BackendError(f"returned {type(result).__name__}, with no scales")
    if parts.global_scale:
        global_scale = answer[parts.global_scale]
    if scheme.two_level and global_scale is None:
        raise BackendError("returned no global scale, and was given none; without one the recipe is nvfp4-1level")
    codes, scales = answer[parts.codes], answer[parts.scales]
    storage = Storage.detected(scheme, x, codes, scales, None)
    return storage.read(get_recipe(subject), x.shape, codes, scales, global_scale), _readings_of(subject)


def _readings_of(subject: str) -> list[Recipe]:
    """A bare scheme leaves open which way its global scale is stored, and its rule of scales."""
    recipe = get_recipe(subject)
    if ":" in subject:
        return [recipe]
    usual = [dialects_of(recipe.scheme, way)[0] for way in (False, True)] if recipe.scheme.two_level else [recipe]
    return [*usual, *(other for one in usual for other in other_readings(one))]


def _unlikeliness(call: Quantization) -> tuple[bool, bool]:
    """A reading under which no law binds is the worst, since it would pass anything."""
    return not call.judged.any(), bool(broken_laws(call).keys() & {"global-scale", "block-scale", "better-choice"})
