"""Delayed scaling: each tensor is cast under a static scale that the tensors before it chose."""

from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.dialects.base import FLT_MAX, ONE
from fpsim.quantizer import quantize
from fpsim.records import Quantized, RecipeLike, get_recipe
from fpsim.records.arguments import as_input
from fpsim.records.names import choose

ALGORITHMS = ("max", "most_recent")
LARGEST_MARGIN = 126


class DelayedScaling:
    """TransformerEngine's rule for one tensor, such as a layer's input over the steps of training.

    `amaxes` are those of the last `history` steps, the newest last. `multiplier` is what the next step will use.
    """

    def __init__(
        self, recipe: RecipeLike = "fp8-e4m3fn-tensor", *, history: int = 1024, margin: int = 0, algorithm: str = "max"
    ) -> None:
        self.recipe = get_recipe(recipe)
        if not self.recipe.scheme.per_tensor:
            raise ValueError(f"delayed scaling has one scale for a tensor, which {self.recipe.scheme} does not")
        if history < 1 or abs(margin) > LARGEST_MARGIN:
            raise ValueError(f"history must be at least 1 and margin within {LARGEST_MARGIN}, got {history}, {margin}")
        self.margin, self.algorithm = margin, choose("amax algorithm", algorithm, ALGORITHMS)
        self.amaxes, self.multiplier = np.zeros(history, np.float32), ONE

    @np.errstate(all="ignore")
    def quantize(self, x: Any) -> Quantized:
        """One step: cast `x` times the multiplier, saturating, and record its largest magnitude."""
        values = as_input(x, cast=False).astype(np.float32, copy=False)
        q = quantize(np.asarray(values * self.multiplier), self.recipe, scales=1.0)
        q = replace(q, scales=np.asarray(ONE / self.multiplier))
        self.record(np.abs(values).max(initial=0))
        return q

    @np.errstate(all="ignore")
    def record(self, amax: float) -> None:
        """The update alone. A history whose amax is zero or not finite leaves the multiplier as it is."""
        self.amaxes = np.append(self.amaxes[1:], np.float32(amax))
        largest = self.amaxes.max() if self.algorithm == "max" else self.amaxes[-1]
        if 0 < largest < np.inf:
            multiplier = (ONE / largest) * np.float32(self.recipe.element_max) / np.float32(2.0**self.margin)
            self.multiplier = np.minimum(multiplier, FLT_MAX)
