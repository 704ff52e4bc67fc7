"""Choosing how a product runs on a target: which tensor-core instruction, and in what tiles."""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd

import torch
from triton.backends.compiler import GPUTarget

from fastpath.gpu.codec import Codec, codec_for
from fastpath.gpu.constant import Constant
from fastpath.gpu.tiles import power_of_two
from fpsim.records import Format, Recipe, Scheme
from fpsim.records.formats import E2M1, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, LIBRARY_NAMES
from fpsim.records.operands import scaled_alike

_TRITON_NAMES = {E2M1: "e2m1", E4M3FN: "e4m3", E5M2: "e5m2"}
# With no more rows of `a` than this, `b` takes the instruction's long side.
FEW_ROWS = 64
# The shortest K of a matrix instruction on 16-bit operands; on FP8 it is twice that.
LEAST_DEPTH = 16


@dataclass(frozen=True)
class Side(Constant):
    """What a kernel knows of one operand at compile time."""

    element: Codec
    element_name: str  # as tl.dot_scaled spells it
    scale: Codec | None
    height: int  # rows that share a scale; 0 for all of them
    width: int  # columns that share a scale; 0 for all of them
    swizzled: bool
    by_row: bool  # whether each row has a factor of its own that is constant along K
    global_divides: bool


@dataclass(frozen=True)
class Plan(Constant):
    """`method` says where block scales are applied.

    "none": there are none; tensor and row scales wait for the epilogue.
    "hardware": by a block-scaled instruction.
    "elements": to FP4 elements as they are unpacked, which is exact in a 16-bit float.
    "sums": to each block's dot product, in float32. Where the widths differ, `block` is the narrower.
    """

    method: str
    fp8: bool  # the elements go to the tensor core as they are, not decoded to float16
    block: int
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    promote: bool = False  # add each step's sum in float32, as FP8 accumulators keep as few as 14 bits
    swapped: bool = False


@lru_cache(maxsize=256)
def side_for(recipe: Recipe, swizzled: bool, target: GPUTarget | None) -> Side:
    scheme = recipe.scheme
    scale = None if scheme.scale_format is None else codec_for(scheme.scale_format, target)
    name = _TRITON_NAMES.get(scheme.element, "")
    height, width = (size or 0 for size in scheme.block)
    if width and (width < LEAST_DEPTH or width != power_of_two(width) or not height):
        raise NotImplementedError(f"the GPU's products need blocks of 16, 32, 64... along K; use fpsim for {scheme}")
    by_row = scheme.block == (1, None) or scheme.global_per_row
    return Side(codec_for(scheme.element, target), name, scale, height, width, swizzled, by_row, recipe.global_divides)


def storage_dtype(fmt: Format | None) -> torch.dtype:
    """The dtype under which a tensor core takes codes of `fmt`."""
    return getattr(torch, LIBRARY_NAMES[fmt]) if fmt in (E4M3FN, E5M2, E4M3FNUZ, E5M2FNUZ) else torch.uint8


def _fp8_formats(target: GPUTarget) -> set[Format]:
    if target.arch == "gfx942":
        return {E4M3FNUZ, E5M2FNUZ}
    return {E4M3FN, E5M2} if target.arch == "gfx950" or (target.backend == "cuda" and target.arch >= 89) else set()


def _scales_in_hardware(a: Scheme, b: Scheme, target: GPUTarget) -> bool:
    if a.family == "fp8" or a.element.bits != b.element.bits or a.element not in _TRITON_NAMES:
        return False
    if not scaled_alike(a, b):
        return False
    return target.arch in (100, 103, 120) or (target.arch == "gfx950" and a.family == "mx")


def plan_for(a: Scheme, b: Scheme, m: int, n: int, fast_accum: bool, target: GPUTarget | None) -> Plan:
    block, fp4 = gcd(a.block[1] or 0, b.block[1] or 0), a.element == b.element == E2M1 and scaled_alike(a, b)
    method = "elements" if fp4 else "sums" if block else "none"
    if target is None:  # the interpreter's FP8 casts lose NaN, and its cost is by the operation
        rows, columns = (min(power_of_two(size), 512) for size in (m, n))
        return Plan(method, False, block, rows, columns, block if method == "sums" else 512, warps=4, stages=1)

    # These have 227 KiB of shared memory, from which their tensor cores read operands without going through registers.
    roomy = target.arch in (90, 100, 103)
    stages = 4 if roomy else 2 if target.backend == "hip" else 3
    if _scales_in_hardware(a, b, target):
        return Plan("hardware", not fp4, block, 128, 128, 256 if fp4 and roomy else 128, warps=8, stages=stages)

    fp8 = {a.element, b.element} <= _fp8_formats(target) and block != LEAST_DEPTH
    promote = method == "none" and fp8 and not fast_accum
    depth = block if method == "sums" else 128
    if m <= FEW_ROWS:
        return Plan(method, fp8, block, 16 if m <= 16 else 64, 64, depth, 4, stages, promote, swapped=True)
    columns = 128
    if method == "none" and fp8:
        columns = 256 if roomy and fast_accum else 128  # promotion takes a second accumulator
    elif not fp8 and (method == "sums" or not roomy):
        columns = 64  # unpacked operands take registers
    return Plan(method, fp8, block, 128, columns, depth, 8, stages, promote)
