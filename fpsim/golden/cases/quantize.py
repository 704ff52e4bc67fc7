"""Cases for quantize: each planted tensor, with the answer of every dialect of its scheme."""

from collections.abc import Iterator

import numpy as np

from fpsim.golden.model import Case, Variant
from fpsim.golden.tensors import Planted, planted
from fpsim.quantizer import quantize
from fpsim.records import SCHEMES, Quantized, Recipe


def fields(q: Quantized) -> dict[str, np.ndarray]:
    arrays = {"codes": q.codes, "scales": q.scales}
    return arrays if q.global_scale is None else arrays | {"global_scale": q.global_scale}


def in_convention(multiplier: np.ndarray, divides: bool) -> np.ndarray:
    return np.asarray(1 / multiplier if divides else multiplier, np.float32)


def _variant(tensor: Planted, recipe: Recipe) -> Variant:
    given = {}
    if tensor.multiplier is not None:
        given["global_scale"] = in_convention(tensor.multiplier, recipe.global_divides)
    return Variant({"recipe": recipe.name} | given, fields(quantize(tensor.x, recipe, **given)))


def cases() -> Iterator[Case]:
    for scheme in SCHEMES.values():
        for tensor in planted(scheme):
            variants = tuple(_variant(tensor, Recipe(scheme, dialect)) for dialect in scheme.dialects)
            case = f"quantize/{scheme}/{tensor.name}"
            yield Case(case, tensor.catches, tensor.why, {"x": tensor.x}, variants, tensor.domain)
