"""`fpsim diagnose`: the verdict on one saved call of a quantizer."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fpsim.harness.core.bits import VacuousComparison
from fpsim.harness.core.errors import BackendError
from fpsim.harness.core.exhibits import first_place
from fpsim.harness.core.results import Result
from fpsim.harness.ops.fake_quantize.diagnosis import WRONG_SPANS
from fpsim.harness.ops.quantize.call import (
    LARGEST_SCALE,
    LEAST_NORMAL_SCALE,
    SPAN,
    Quantization,
)
from fpsim.harness.ops.quantize.judge import QuantizeJudge
from fpsim.harness.ops.quantize.laws import BINDS, broken_laws, wrong_scales
from fpsim.harness.ops.quantize.readings import dialects_like, dialects_of, in_words, other_readings
from fpsim.harness.ops.quantize.source import outputs_of
from fpsim.harness.report import summary
from fpsim.harness.report.writing import describe
from fpsim.harness.sources.declarations import Pins, basis, subject_name
from fpsim.harness.sources.dump import Dump
from fpsim.harness.sources.storage import Storage
from fpsim.quantizer import expert_scales
from fpsim.records import Recipe, get_recipe
from fpsim.records.arguments import WIDE_DTYPES

SCALE_SOURCES = ("amax", "caller")
_ONE_CALL = "one call shows nothing of other shapes, dtypes, magnitudes or special values; `fpsim check` does"
# Outside the core domain libraries differ in their low bits, but these laws are broken only when values are lost.
_GROSS_LAWS = {"no-collapse", "error-bound"}
LEAST_USUAL, LARGEST_USUAL = 2.0**-96, 2.0**126
# Above this amax, an MX block's codes do not depend on whether float32 subnormals are flushed.
LEAST_UNFLUSHED = 2.0**-125
# Data can outgrow the scale that was calibrated for it, but hardly by more than this.
OVERLOAD = 16


@dataclass
class Diagnosis(Result):
    """The result on a dump. As text it is what `fpsim diagnose` prints."""

    conventions: list[str] = field(default_factory=list)

    @property
    def description(self) -> dict[str, Any]:
        return describe(self.backend, {"DEVICE": "a dump", "CONVENTIONS": self.conventions})

    def __str__(self) -> str:
        return "\n".join(summary.printable(text) for text, _ in summary.run_lines([self.description], [self], 100))


class _OfAnyUsualSize(Quantization):
    """The core domain leaves out small blocks in FP8 and float16, which real gradients and weights have."""

    @cached_property
    def domain(self) -> np.ndarray:
        return np.asarray((self.block_amax >= LEAST_USUAL) & (self.tensor_amax <= LARGEST_USUAL) & self.finite_input)


@np.errstate(all="ignore")
def diagnose_dump(dump: Dump, name: str, pins: Pins, scale_source: str | None = None, slack: float = 0.0) -> Diagnosis:
    """`pins` gives the recipe, and whatever is not to be detected. A dump that cannot be judged is a ValueError."""
    subject = subject_name(pins.recipes[0])
    recipe, x = get_recipe(subject), dump.x.astype(np.float32) if dump.x.dtype == np.float64 else dump.x
    recipes = _conventions(subject, pins.global_scale, scale_source)
    try:
        if pins.layout:
            storage = Storage.pinned(recipe.scheme, pins.layout, pins.nibble_order)
        else:
            storage = Storage.detected(recipe.scheme, x, dump.codes, dump.scales, pins.nibble_order)
        stored = storage.read(recipe, x.shape, dump.codes, dump.scales, dump.global_scale)
        case = Quantization(f"quantize/{subject}/dump", {"x": x}, slack=slack)
        readings = [replace(case, outputs=outputs_of(stored, one, x.shape), expected={}) for one in recipes]
    except BackendError as error:
        raise ValueError(f"the job {error}") from None
    conventions = [*dump.found, *storage.conventions(pins.layout, pins.nibble_order)]
    readings = [_narrowed(call) for call in readings]
    if recipe.scheme.two_level:
        call = _searched(readings, subject, scale_source) or _with_global_scale(readings, scale_source)
        conventions.append(_global_scale_in_words(call, len(recipes) == 1, scale_source))
    else:
        call = min(readings, key=lambda call: wrong_scales(call, call.ideal_scales).mean() > 0.5)
    if ":" not in subject:
        conventions += in_words(call.recipe)
    if call.x.dtype != x.dtype:
        conventions.append(f"the input is taken to have been {call.x.dtype}, which holds all its values")
    return _concluded(call, Diagnosis(name, "quantize", subject, conventions=conventions, notes=[_ONE_CALL]))


def judged(call: Quantization, result: Diagnosis) -> Diagnosis:
    """The judge's conclusion from this call alone."""
    judge = QuantizeJudge(result, call.recipe, dialects_like(call.recipe))
    judge.add(call)
    if not judge.violations and not call.judged.any():
        raise VacuousComparison("no block is non-zero and inside the laws' domain, so most laws could not fail")
    result.checked = 1
    judge.conclude()
    return result


def _concluded(call: Quantization, result: Diagnosis) -> Diagnosis:
    """A pass must speak for the whole tensor, or say which part it leaves out."""
    if _outside(call).any():
        dialect = _dialect_of(call, [call.recipe] if ":" in result.subject else dialects_like(call.recipe))
        if dialect and call.q.codes.any():
            return replace(result, verdict="exact", dialect=dialect.name, checked=1)
        call = _beyond_the_core(call)
    try:
        judged(call, result)
    except VacuousComparison:
        raise ValueError(f"cannot judge {result.backend}: {_why_unjudged(call)}") from None
    if result.passed and (outside := _outside(call)).any():
        result.verdict, result.dialect = "lawful", None
        result.note(f"{outside.sum()} of {outside.size} blocks lie where libraries differ, so few laws bind on them")
    if call.scheme.per_tensor and not result.passed and "nearest-codes" not in result.findings[0].touches:
        result.note("the scale is held to this tensor's amax; a calibrated or delayed one cannot be judged")
    return result


def _outside(call: Quantization) -> np.ndarray:
    return ~call.domain & (call.block_amax != 0)


def _beyond_the_core(call: Quantization) -> Quantization:
    """The call, held to more wherever it keeps every law or loses values. Low bits are not held against it there."""
    wider = _OfAnyUsualSize.answering(call, call.outputs, slack=call.slack)
    broken, maxima = broken_laws(wider), call.block_amax[_outside(call)]
    if _GROSS_LAWS & broken.keys() or (not broken and wider.judged.sum() > call.judged.sum()):
        return wider
    if call.scheme.family == "mx" and maxima.min() >= LEAST_UNFLUSHED and maxima.max() < LEAST_USUAL:
        return replace(call, tags=frozenset([BINDS + "nearest-codes"]))
    return call


def _why_unjudged(call: Quantization) -> str:
    if not call.finite_input:
        place = list(first_place(~np.isfinite(call.wide)))
        return f"the input has NaN or infinity at {place}, and libraries differ in what they make of such a tensor"
    if not call.tensor_amax:
        return "the input is all zeros"
    return f"it has the bits of no dialect, and libraries differ on {call.x.dtype} with amax {call.tensor_amax:.3g}"


def _conventions(subject: str, way: str | None, scale_source: str | None) -> list[Recipe]:
    """A recipe for each way of reading the results that is left open."""
    recipe = get_recipe(subject)
    scheme = recipe.scheme
    if (way or scale_source) and not scheme.two_level:
        raise ValueError(f"{scheme} has no global scale, so --global-scale and --scale-from have no use")
    if ":" in subject:
        if way and (way == "divide") != recipe.global_divides:
            raise ValueError(f"the global scale of {recipe} does not {way}; drop the dialect or --global-scale")
        return [recipe]
    if scheme.two_level:
        return [dialects_of(scheme, divides)[0] for divides in ([way == "divide"] if way else [False, True])]
    return [recipe, *other_readings(recipe)]


def _searched(readings: list[Quantization], subject: str, source: str | None) -> Quantization | None:
    """The call as one of 4/6, if no other reading keeps the laws of scales and that one does."""

    def keeps_scale_laws(call: Quantization) -> bool:
        return not broken_laws(call).keys() & {"global-scale", "block-scale", "better-choice"}

    others = [call.under(replace(call.q, recipe=r)) for call in readings for r in other_readings(call.recipe)]
    if ":" in subject or not others:
        return None
    usual, searched = _with_global_scale(readings, source), _with_global_scale(others, source)
    if not usual.judged.any():  # where no law binds, only bits tell
        return None if _has_a_dialect(usual) or not _has_a_dialect(searched) else searched
    return None if keeps_scale_laws(usual) or not keeps_scale_laws(searched) else searched


def _has_a_dialect(call: Quantization) -> bool:
    return _dialect_of(call, dialects_like(call.recipe)) is not None


def _narrowed(call: Quantization) -> Quantization:
    """NumPy has no bfloat16, so jobs widen their input to save it, and some dialects compute in the input's dtype."""
    if call.x.dtype != np.float32 or call.scheme.family == "mx":
        return call
    for dtype in (WIDE_DTYPES["bfloat16"], WIDE_DTYPES["float16"]):
        if np.array_equal((x := call.x.astype(dtype)).astype(np.float32), call.x):
            narrow = replace(call, inputs={"x": x}, expected={})
            return call if _has_a_dialect(call) else narrow
    return call


def _dialect_of(call: Quantization, dialects: list[Recipe]) -> Recipe | None:
    return next((dialect for dialect in dialects if call.has_bits_of(call.reference(dialect))), None)


def _with_global_scale(readings: list[Quantization], source: str | None) -> Quantization:
    """Of the ways to read the global scale, one under which it is the tensor's own, or else could be a caller's."""
    stored = np.asarray(readings[0].q.global_scale)
    own = [call for call in readings if _follows_amax(call, call.recipe.span)]
    if (
        stored.ndim and not readings[0].scheme.global_per_row
    ):  # the reference takes a scale for each expert only from its caller
        own = [_given(call, stored) for call in own]
        readings = [_given(call, expert_scales(call.x, call.recipe)) for call in readings]
    if own and source != "caller":
        return min(own, key=_scale_mismatch)
    if source != "amax" and ((stored > 0) & (stored < np.inf)).all():
        given = (_given(call, stored) for call in readings)
        readings = [call for call in given if source or _could_be_given(call)] or readings
    return min(readings, key=_scale_mismatch)


def _given(call: Quantization, global_scale: np.ndarray) -> Quantization:
    return replace(call, inputs=call.inputs | {"global_scale": global_scale}, expected={})


def _follows_amax(call: Quantization, span: int) -> bool:
    by_expert = call.multiplier.ndim and not call.scheme.global_per_row
    largest = call.block_amax.max(axis=(1, 2), keepdims=True) if by_expert else call.shared_amax
    follows = np.abs(call.multiplier * span / largest - 1) <= 2 * call.scale_slack
    return bool(np.any(largest) and (follows | (largest == 0)).all())


def _could_be_given(call: Quantization) -> bool:
    """A calibrated scale keeps the usual block near E4M3's normal range, and is not this amax over a wrong span."""
    usual = np.median(call.ideal_scales[call.block_amax > 0]) if call.tensor_amax else 1
    return LEAST_NORMAL_SCALE <= usual <= OVERLOAD * LARGEST_SCALE and not any(
        _follows_amax(call, s) for s in WRONG_SPANS
    )


def _scale_mismatch(call: Quantization) -> float:
    """In octaves, and by medians, which scales in the wrong places keep."""
    live = call.block_amax > 0
    return float(abs(np.log2(np.median(call.scales[live]) / np.median(call.ideal_scales[live])))) if live.any() else 0


def _global_scale_in_words(call: Quantization, pinned: bool, source: str | None) -> str:
    way = f"the global scale {'divides' if call.recipe.global_divides else 'multiplies'} ({basis(pinned)})"
    if source == "caller" and call.given is not None:
        return f"{way}, and is the caller's (declared)"
    if source or _follows_amax(call, call.recipe.span):
        return f"{way}, and comes from the amax ({basis(source)})"
    if call.given is None or not np.array_equal(call.given, np.asarray(call.q.global_scale)):
        return f"{way}, and is held to the amax; if the caller gave it, add --scale-from=caller"
    ratio = float(np.max(call.multiplier)) * SPAN / (call.tensor_amax or np.nan)
    advice = "if the kernel made it, add --scale-from=amax"
    return f"{way}, and at {ratio:.4g} times amax/{SPAN} is taken for the caller's, so it is not checked; {advice}"
