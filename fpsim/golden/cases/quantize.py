"""Cases for quantize: each planted tensor, with the answer of every dialect of its scheme."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fpsim.delayed import DelayedScaling
from fpsim.golden.cases.planted import planted, under_given_scales
from fpsim.golden.model import Case, Variant
from fpsim.golden.tensors import F32, filled
from fpsim.quantizer import quantize
from fpsim.records import MORE_SCHEMES, SCHEMES, Quantized, Recipe, Scheme, get_recipe

# Whole swizzle tiles, not square, with offsets past 2^16; part tiles and blocks; more axes; one axis.
SEEDED_SHAPES = {"tiles": (256, 384), "uneven": (130, 200), "stacked": (3, 5, 160), "vector": (416,)}
# Libraries have shipped bugs on these inputs, so the laws that those break bind there, outside their domain.
_BINDING = {
    "least-scale": ("nearest-codes", "no-collapse"),
    "top-of-range": ("no-collapse",),
    "narrow-global": ("no-collapse",),
}

STATIC = "quantize_static"
_USUALLY_STATIC = ("fp8-e4m3fn-tensor", "fp8-e4m3fn-row", "fp8-e4m3fn-column", "fp8-e4m3fnuz-tensor", "fp8-e5m2-tensor")
_LIMITS = ("+floor=0.01", "+bound=9", "+floor=0.01+bound=9")
_DELAYED: list[dict[str, Any]] = [
    {"history": 1024, "margin": 0, "algorithm": "max"},
    {"history": 2, "margin": 1, "algorithm": "max"},
    {"history": 4, "margin": 0, "algorithm": "most_recent"},
]


def binding_laws(case: Case) -> tuple[str, ...]:
    return _BINDING.get(case.name.partition(".")[0], ())


def fields(q: Quantized) -> dict[str, np.ndarray]:
    arrays = {"codes": q.codes, "scales": q.scales}
    return arrays if q.global_scale is None else arrays | {"global_scale": q.global_scale}


def in_convention(multiplier: np.ndarray, divides: bool) -> np.ndarray:
    return np.asarray(1 / multiplier if divides else multiplier, np.float32)


def for_each_row(global_scale: np.ndarray, scheme: Scheme, shape: tuple[int, ...]) -> np.ndarray:
    """Where each row has a global scale, a tensor's or an expert's is given to all its rows."""
    if not scheme.global_per_row:
        return global_scale
    axes = global_scale.shape + (1,) * (len(shape) - 1 - global_scale.ndim)
    return np.broadcast_to(global_scale.reshape(axes), shape[:-1]).copy()


def _variant(tensor: Case, recipe: Recipe) -> Variant:
    x, given = tensor.inputs["x"], {}
    if (multiplier := tensor.inputs["multiplier"]) is not None:
        given["global_scale"] = for_each_row(in_convention(multiplier, recipe.global_divides), recipe.scheme, x.shape)
    return Variant({"recipe": recipe.name} | given, fields(quantize(x, recipe, **given)))


def _static_variant(tensor: Case, recipe: Recipe) -> Variant:
    """Dialects get the same scales, unless they read a global scale the other way."""
    scheme = recipe.scheme
    first = next(r for name in scheme.dialects if (r := Recipe(scheme, name)).global_divides == recipe.global_divides)
    given = fields(quantize(tensor.inputs["calibrated"], first))
    del given["codes"]
    return Variant({"recipe": recipe.name} | given, fields(quantize(tensor.inputs["x"], recipe, **given)))


def _answered(
    operation: str, scheme: Scheme, tensors: Iterator[Case], variant: Callable[..., Variant]
) -> Iterator[Case]:
    for tensor in tensors:
        variants = tuple(variant(tensor, Recipe(scheme, dialect)) for dialect in scheme.dialects)
        case = f"{operation}/{scheme}/{tensor.name}"
        yield Case(case, tensor.catches, tensor.why, {"x": tensor.inputs["x"]}, variants, tensor.domain)


def scheme_cases(scheme: Scheme) -> Iterator[Case]:
    return _answered("quantize", scheme, planted(scheme), _variant)


def static_cases(scheme: Scheme) -> Iterator[Case]:
    """In files of their own, so that a reader of the others need not take scales."""
    return _answered(STATIC, scheme, under_given_scales(scheme), _static_variant)


def _limited_cases() -> Iterator[Case]:
    scheme, why = SCHEMES["fp8-e4m3fn-row"], "Rows under the floor, between the limits, and over the bound."
    x = filled("limits", [0.003, 0.9, 40], 32).astype(F32)
    recipes = [f"{scheme}:{dialect}{limits}" for dialect in ("plain", "vllm-token") for limits in _LIMITS]
    variants = tuple(Variant({"recipe": recipe}, fields(quantize(x, recipe))) for recipe in recipes)
    yield Case(f"quantize_limited/{scheme}/limits.f32", "overflow", why, {"x": x}, variants)


def _delayed_cases() -> Iterator[Case]:
    x, variants = filled("delayed", [1.3, 900, 0.07, 0, 0, 0, 5.1, 0.2], 8).astype(F32), []
    for options in _DELAYED:
        scaling = DelayedScaling(**options)
        steps = [scaling.quantize(step) for step in x]
        outputs = {part: np.stack([getattr(q, part) for q in steps]) for part in ("codes", "scales")}
        variants.append(Variant(options, outputs))
    why = "A step for each row: its scale comes from earlier steps, so a jump saturates, and zeros change nothing."
    yield Case("delayed_scaling/fp8-e4m3fn-tensor/steps.f32", "state", why, {"x": x}, tuple(variants))


def cases() -> Iterator[Case]:
    for scheme in (SCHEMES | MORE_SCHEMES).values():
        yield from scheme_cases(scheme)
    for name in _USUALLY_STATIC:
        yield from static_cases(get_recipe(name).scheme)
    yield from _limited_cases()
    yield from _delayed_cases()
