"""A bit-exact reference for FP4, FP6 and FP8 numerics. This module is also a backend of its own suite."""

from fpsim.codec import decode, encode
from fpsim.layout import pack, to_fnuz
from fpsim.quantizer import amax, dequantize, expert_scales, quantize
from fpsim.records import FORMATS, RECIPES, SCHEMES, Format, Packed, Quantized, Recipe, Scheme, get_format, get_recipe
from fpsim.records.packing import pack_nibbles, swizzle, unpack_nibbles, unswizzle

__version__ = "0.1.0"

__all__ = [
    "FORMATS",
    "RECIPES",
    "SCHEMES",
    "Format",
    "Packed",
    "Quantized",
    "Recipe",
    "Scheme",
    "amax",
    "decode",
    "dequantize",
    "encode",
    "expert_scales",
    "get_format",
    "get_recipe",
    "pack",
    "pack_nibbles",
    "quantize",
    "swizzle",
    "to_fnuz",
    "unpack_nibbles",
    "unswizzle",
]
