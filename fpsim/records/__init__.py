"""The data that the simulator and the fastpath both speak. No rounding or scaling happens here."""

from fpsim.records.formats import FORMATS, OVERFLOWS, ROUNDINGS, Format, FormatLike, get_format
from fpsim.records.recipes import DIALECT_ALIASES, RECIPES, SCHEMES, Recipe, RecipeLike, Scheme, get_recipe
from fpsim.records.tensors import Packed, Quantized, packed_shapes

__all__ = [
    "DIALECT_ALIASES",
    "FORMATS",
    "OVERFLOWS",
    "RECIPES",
    "ROUNDINGS",
    "SCHEMES",
    "Format",
    "FormatLike",
    "Packed",
    "Quantized",
    "Recipe",
    "RecipeLike",
    "Scheme",
    "get_format",
    "get_recipe",
    "packed_shapes",
]
