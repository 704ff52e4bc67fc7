"""A bit-exact reference for FP4, FP6 and FP8 numerics. This module is also a backend of its own suite."""

from fpsim.arithmetic import compute
from fpsim.checkpoints import load_checkpoint
from fpsim.codec import decode, encode
from fpsim.delayed import DelayedScaling
from fpsim.gradients import blockwise_linear, fake_quantize, hadamard, linear_step, quantize_stochastic
from fpsim.layout import pack, to_fnuz, untiled
from fpsim.matmul import dot, fixed_dot, grouped_mm, scaled_mm
from fpsim.producers import fused_quantize, produce
from fpsim.quantizer import amax, dequantize, expert_scales, quantize
from fpsim.records import FORMATS, RECIPES, SCHEMES, Format, Packed, Quantized, Recipe, Scheme, get_format, get_recipe
from fpsim.records.fixed_point import FixedPoint
from fpsim.records.ggml import from_ggml, to_ggml
from fpsim.records.layouts.grouped import GroupLayout
from fpsim.records.packing import pack_nibbles, swizzle, unpack_nibbles, unswizzle
from fpsim.records.policies import Flags
from fpsim.records.producers import PRODUCERS as _PRODUCERS
from fpsim.records.units import UNITS, Unit, get_unit, load_definitions
from fpsim.records.wire import HFP8
from fpsim.wire import run_collective, wire_decode, wire_encode

__version__ = "0.1.0"

# As a backend: the units whose exact bits `scaled_mm` and `dot` give.
MATRIX_UNITS = list(UNITS)
GROUPINGS, GATE_UP_ALPHA, MIXED_WIDTHS = ["ends", "rows", "masked", "k"], True, True
CODECS = [*HFP8, *SCHEMES]
PRODUCERS = list(_PRODUCERS)
FUSED_RECIPES = ["fp8-e4m3fn-1x128:plain"]

__all__ = [
    "FORMATS",
    "RECIPES",
    "SCHEMES",
    "UNITS",
    "DelayedScaling",
    "FixedPoint",
    "Flags",
    "Format",
    "GroupLayout",
    "Packed",
    "Quantized",
    "Recipe",
    "Scheme",
    "Unit",
    "amax",
    "blockwise_linear",
    "compute",
    "decode",
    "dequantize",
    "dot",
    "encode",
    "expert_scales",
    "fake_quantize",
    "fixed_dot",
    "from_ggml",
    "fused_quantize",
    "get_format",
    "get_recipe",
    "get_unit",
    "grouped_mm",
    "hadamard",
    "linear_step",
    "load_checkpoint",
    "load_definitions",
    "pack",
    "pack_nibbles",
    "produce",
    "quantize",
    "quantize_stochastic",
    "run_collective",
    "scaled_mm",
    "swizzle",
    "to_fnuz",
    "to_ggml",
    "unpack_nibbles",
    "unswizzle",
    "untiled",
    "wire_decode",
    "wire_encode",
]
