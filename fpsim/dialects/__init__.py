"""The float32 arithmetic of each recipe."""

import numpy as np

from fpsim.dialects import fp8, mx, nvfp4
from fpsim.dialects.base import Dialect
from fpsim.records import Recipe

_FAMILIES = {"nvfp4": nvfp4.DIALECTS, "mx": mx.DIALECTS, "fp8": fp8.DIALECTS}


def dialect_of(recipe: Recipe, dtype: np.dtype) -> Dialect:
    return _FAMILIES[recipe.scheme.family][recipe.dialect](recipe, dtype)
