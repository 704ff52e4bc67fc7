"""Wrong quantizers, and right ones that must not be mistaken for them."""

from functools import partial
from typing import Any

import numpy as np

from fpsim.golden.values import bell
from fpsim.harness.ops.mutants import Mutant
from fpsim.harness.ops.quantize.mutants import arithmetic, placement
from fpsim.harness.ops.quantize.mutants.builders import quantizer
from fpsim.harness.ops.quantize.source import read_result
from fpsim.quantizer import dequantize, quantize
from fpsim.records import RECIPES, Quantized, get_recipe


def _speaking(dialect: str, x: np.ndarray, _: Any, global_scale: Any) -> Quantized:
    return quantize(x, dialect, global_scale=global_scale)


def _on_gaussians(backend: Any, subject: str) -> tuple[np.ndarray, np.ndarray]:
    x, recipe = bell("usual", (256, 256)).astype(np.float32), get_recipe(subject)
    return dequantize(read_result(backend.quantize(x, subject), recipe, x.shape)), dequantize(quantize(x, recipe))


MUTANTS = arithmetic.MUTANTS + placement.MUTANTS
# Every dialect, declared by its bare scheme; or by name, where it rounds twice, which is a fault unless it is meant.
_DIALECTS = [
    Mutant(
        name,
        "",
        "quantize",
        name if r.facts.narrows_elements else r.scheme.name,
        "",
        quantizer(partial(_speaking, name)),
    )
    for name, r in RECIPES.items()
]
LAWFUL = _DIALECTS + arithmetic.LAWFUL
USUAL = {"quantize": _on_gaussians}
