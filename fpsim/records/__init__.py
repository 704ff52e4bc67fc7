"""The data that the simulator and the fastpath both speak. No rounding or scaling happens here."""

from fpsim.records.dialects import DIALECT_ALIASES
from fpsim.records.formats import FORMATS, OVERFLOWS, ROUNDINGS, Format, FormatLike, get_format
from fpsim.records.recipes import MORE_SCHEMES, RECIPES, SCHEMES, Recipe, RecipeLike, Scheme, get_recipe
from fpsim.records.tensors import Packed, Quantized, packed_shapes
from fpsim.records.units import UNITS, Unit, UnitLike, get_unit

__all__ = [
    "DIALECT_ALIASES",
    "FORMATS",
    "MORE_SCHEMES",
    "OVERFLOWS",
    "RECIPES",
    "ROUNDINGS",
    "SCHEMES",
    "UNITS",
    "Format",
    "FormatLike",
    "Packed",
    "Quantized",
    "Recipe",
    "RecipeLike",
    "Scheme",
    "Unit",
    "UnitLike",
    "get_format",
    "get_recipe",
    "get_unit",
    "packed_shapes",
]
