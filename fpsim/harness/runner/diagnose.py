"""`fpsim diagnose`: the verdict on one saved call of a quantizer."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fpsim.harness.core.bits import VacuousComparison
from fpsim.harness.core.errors import BackendError
from fpsim.harness.core.results import Result
from fpsim.harness.ops.quantize.call import Quantization, dialects_like, dialects_of
from fpsim.harness.ops.quantize.judge import QuantizeJudge
from fpsim.harness.ops.quantize.laws import global_scale, wrong_scales
from fpsim.harness.ops.quantize.source import outputs_of
from fpsim.harness.report import summary
from fpsim.harness.report.writing import describe
from fpsim.harness.sources.declarations import Pins, subject_name
from fpsim.harness.sources.dump import Dump
from fpsim.harness.sources.storage import Storage
from fpsim.records import Recipe, get_recipe

SCALE_SOURCES = ("amax", "caller")
_ONE_CALL = "one call shows nothing of other shapes, dtypes, magnitudes or special values; `fpsim check` does"


@dataclass
class Diagnosis(Result):
    """The result on a dump. As text it is what `fpsim diagnose` prints."""

    conventions: list[str] = field(default_factory=list)

    @property
    def description(self) -> dict[str, Any]:
        return describe(self.backend, {"DEVICE": "a dump", "CONVENTIONS": self.conventions})

    def __str__(self) -> str:
        return "\n".join(summary.printable(text) for text, _ in summary.run_lines([self.description], [self], 100))


@np.errstate(all="ignore")
def diagnose_dump(dump: Dump, name: str, pins: Pins, scale_source: str | None = None, slack: float = 0.0) -> Diagnosis:
    """`pins` gives the recipe, and whatever is not to be detected. A dump that cannot be judged is a ValueError."""
    subject = subject_name(pins.recipes[0])
    recipe, x = get_recipe(subject), dump.x.astype(np.float32) if dump.x.dtype == np.float64 else dump.x
    result = Diagnosis(name, "quantize", subject, conventions=list(dump.found), notes=[_ONE_CALL])
    try:
        if pins.layout:
            storage = Storage.pinned(recipe.scheme, pins.layout, pins.nibble_order)
        else:
            storage = Storage.detected(recipe.scheme, x, dump.codes, dump.scales, pins.nibble_order)
        stored = storage.read(recipe, x.shape, dump.codes, dump.scales, dump.global_scale)
        readings = _readings(Quantization(f"quantize/{subject}/dump", {"x": x}, slack=slack), stored, subject, pins)
    except BackendError as error:
        raise ValueError(f"the job {error}") from None
    result.conventions += storage.conventions(pins.layout, pins.nibble_order)
    if recipe.scheme.two_level:
        sources = [scale_source] if scale_source else SCALE_SOURCES
        readings = [_as_given(call) if source == "caller" else call for source in sources for call in readings]
    call = max(readings, key=_plausibility)
    if recipe.scheme.two_level:
        result.conventions.append(_global_scale_in_words(call, pins.global_scale or ":" in subject, scale_source))
    try:
        return judged(call, result)
    except VacuousComparison as error:
        raise ValueError(f"cannot judge {name}: {error}") from None


def judged(call: Quantization, result: Diagnosis) -> Diagnosis:
    """The judge's conclusion from this call alone."""
    judge = QuantizeJudge(result, call.recipe, dialects_like(call.recipe))
    judge.add(call)
    if not judge.violations and not call.judged.any():
        raise VacuousComparison("no block is non-zero and inside the laws' domain, so most laws could not fail")
    result.checked = 1
    judge.conclude()
    return result


def _readings(case: Quantization, stored: Any, subject: str, pins: Pins) -> list[Quantization]:
    """One for each convention that is left open."""
    recipes = [recipe := get_recipe(subject)]
    if ":" not in subject and recipe.scheme.two_level:
        ways = [pins.global_scale == "divide"] if pins.global_scale else [False, True]
        recipes = [dialects_of(recipe.scheme, divides)[0] for divides in ways]
    elif ":" not in subject and "rocm224" in recipe.scheme.dialects:
        recipes.append(Recipe(recipe.scheme, "rocm224"))
    return [replace(case, outputs=outputs_of(stored, recipe, case.x.shape), expected={}) for recipe in recipes]


def _as_given(call: Quantization) -> Quantization:
    scale = np.asarray(call.q.global_scale)
    if not ((scale > 0) & (scale < np.inf)).all():  # no caller may give that
        return call
    return replace(call, inputs=call.inputs | {"global_scale": scale}, expected={})


def _plausibility(call: Quantization) -> tuple[bool, bool, bool]:
    """A reading under which the block scales are right; failing that, one under which the global scale is.

    A caller's global scale that is too far from the data for the laws to hold is no reading at all.
    """
    blocks = call.domain & (call.block_amax > 0)
    if call.given is not None and not blocks.any():
        return False, False, False
    piece = next(call.pieces())
    global_is_right = not global_scale(piece, np.ones(piece.block_amax.shape, bool)).any()
    scales_are_right = blocks.any() and wrong_scales(call, call.ideal_scales)[blocks].mean() < 0.5
    if call.given is None:
        return bool(scales_are_right) and global_is_right, global_is_right, True
    return bool(scales_are_right) and not _is_automatic(call), False, False


def _is_automatic(call: Quantization) -> bool:
    automatic = replace(call, inputs={"x": call.x}).right_multiplier
    return bool((np.abs(call.multiplier / automatic - 1) <= 2 * call.scale_slack).all())


def _global_scale_in_words(call: Quantization, pinned: object, source: str | None) -> str:
    way = f"the global scale {'divides' if call.recipe.global_divides else 'multiplies'}"
    way += " (declared)" if pinned else " (detected)"
    if call.given is None:
        return f"{way}, and is held to the tensor's amax ({'declared' if source else 'assumed; --scale-from=caller'})"
    if source:
        return f"{way}, and is the caller's (declared)"
    ratio = float(np.max(call.multiplier / replace(call, inputs={"x": call.x}).right_multiplier))
    advice = "if the kernel made it, add --scale-from=amax"
    return f"{way}, and at {ratio:.4g} times amax/2688 is taken for the caller's; {advice}"
