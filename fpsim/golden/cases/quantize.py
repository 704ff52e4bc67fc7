"""Cases for quantize: each planted tensor, with the answer of every dialect of its scheme."""

from collections.abc import Iterator

import numpy as np

from fpsim.golden.cases.planted import planted
from fpsim.golden.model import Case, Variant
from fpsim.quantizer import quantize
from fpsim.records import SCHEMES, Quantized, Recipe

# Whole swizzle tiles, not square, with offsets past 2^16; part tiles and blocks; more axes; one axis.
SEEDED_SHAPES = {"tiles": (256, 384), "uneven": (130, 200), "stacked": (3, 5, 160), "vector": (416,)}
# Libraries have shipped bugs on these inputs, so the laws that those break bind there, outside their domain.
_BINDING = {
    "least-scale": ("nearest-codes", "no-collapse"),
    "top-of-range": ("no-collapse",),
    "narrow-global": ("no-collapse",),
}


def binding_laws(case: Case) -> tuple[str, ...]:
    return _BINDING.get(case.name.partition(".")[0], ())


def fields(q: Quantized) -> dict[str, np.ndarray]:
    arrays = {"codes": q.codes, "scales": q.scales}
    return arrays if q.global_scale is None else arrays | {"global_scale": q.global_scale}


def in_convention(multiplier: np.ndarray, divides: bool) -> np.ndarray:
    return np.asarray(1 / multiplier if divides else multiplier, np.float32)


def _variant(tensor: Case, recipe: Recipe) -> Variant:
    given = {}
    if (multiplier := tensor.inputs["multiplier"]) is not None:
        given["global_scale"] = in_convention(multiplier, recipe.global_divides)
    return Variant({"recipe": recipe.name} | given, fields(quantize(tensor.inputs["x"], recipe, **given)))


def cases() -> Iterator[Case]:
    for scheme in SCHEMES.values():
        for tensor in planted(scheme):
            variants = tuple(_variant(tensor, Recipe(scheme, dialect)) for dialect in scheme.dialects)
            case = f"quantize/{scheme}/{tensor.name}"
            yield Case(case, tensor.catches, tensor.why, {"x": tensor.inputs["x"]}, variants, tensor.domain)
