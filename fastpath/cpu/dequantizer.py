"""dequantize. Each span goes through two stages: its blocks' factors, and its elements' values."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba.types import float32, int32, uint8, uint16, uint32

from fastpath.cpu import floats, pool
from fastpath.cpu.arrays import allocate, as_scale, source, target
from fastpath.cpu.dialects import E4M3
from fastpath.cpu.floats import FLOAT16, INFINITY, MAGNITUDE, QUIET_NAN, SIGN, Minifloat
from fastpath.cpu.jit import kernel
from fastpath.cpu.lanes import Lanes, full, loop, maximum, switch, when, where
from fastpath.cpu.memory import Memory
from fastpath.cpu.spans import (
    LANES,
    MOST_BLOCKS,
    STEP,
    Grid,
    Step,
    along_rows,
    global_scales,
    grid_of,
    span_at,
    span_size,
    supported,
    sweep,
    transposed,
)
from fastpath.cpu.swizzling import unswizzled
from fastpath.cpu.tracing import traced
from fastpath.dispatch import compilable
from fastpath.layouts import readable
from fpsim.records import Packed, Quantized, Recipe, packed_shapes
from fpsim.records.arguments import as_codes, is_torch, to_numpy, to_torch, wide_dtype

_FAMILIES = ("nvfp4", "mx", "fp8")
# What a span's factors may rule out a shortcut for.
_OVERFLOWS, _MAY_TIE = 1, 2


class Job(NamedTuple):
    """The flat arrays of one call."""

    data: Any
    scales: Any  # as bytes, whatever their type
    global_scales: Any
    out: Any


class Decoding(NamedTuple):
    """A recipe as numbers that a kernel can take."""

    family: Any  # an index into `_FAMILIES`
    global_divides: Any
    element: Minifloat
    special_mask: Any  # a code is infinity or NaN if, under this mask,
    special_bits: Any  # it has these bits
    infinity_code: Any
    fits_float16: Any  # whether every finite code's exponent field is a finite one there


@compilable
def dequantize(q: Quantized | Packed, dtype: Any = "float32") -> Any:
    """Element times scale in float32, then rounded to `dtype`: float32, float16 or bfloat16."""
    if not isinstance(q, Quantized | Packed):
        raise TypeError(f"dequantize takes a Quantized or a Packed, got {type(q).__name__}")
    out = _values(supported(q.recipe), q.shape, wide_dtype(dtype), *checked_parts(readable(q)))
    return to_torch(out) if is_torch(q.data if isinstance(q, Packed) else q.codes) else out


def _values(
    recipe: Recipe,
    shape: tuple[int, ...],
    dtype: np.dtype,
    data: np.ndarray,
    scales: np.ndarray,
    global_scale: np.ndarray | None,
    nibbles: bool,
) -> np.ndarray:
    if recipe.scheme.block[1] == 1:
        data, scales = transposed(data), transposed(scales)
        return transposed(_values(along_rows(recipe), data.shape, dtype, data, scales, global_scale, nibbles))
    out = allocate(shape, dtype)
    if out.size:
        job = Job(source(data), source(scales).view(np.uint8), global_scales(global_scale), target(out))
        grid = grid_of(recipe.scheme, out.shape, nibbles, job.global_scales.size > 1)
        pool.run(dequantize_spans, grid.spans, span_size(grid), job, grid, decoding_of(recipe))
    return out


def checked_parts(q: Quantized | Packed) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, bool]:
    """The data, row-major scales and global scale, and whether a byte of the data holds two codes."""
    if isinstance(q, Packed):
        scheme, data, scales = q.recipe.scheme, to_numpy(q.data), to_numpy(q.scales)
        if (
            (data.shape, scales.shape) == packed_shapes(q.recipe, q.shape, q.swizzled)
            and (data.dtype, scales.dtype) == (np.uint8, np.uint8 if scheme.scale_format else np.float32)
            and scheme.two_level == (q.global_scale is not None)
        ):
            nibbles = scheme.element.bits == 4
            return (
                data if nibbles else as_codes(data, scheme.element),
                unswizzled(scales, scheme.scales_shape(q.shape)) if q.swizzled else scales,
                as_scale(q.global_scale, q.recipe, q.shape) if scheme.two_level else None,
                nibbles,
            )
        q = q.unpack()  # which converts what is merely unusual, and refuses the rest
    q = q.checked()
    return q.codes, q.scales, q.global_scale, False


@lru_cache(maxsize=256)
def decoding_of(recipe: Recipe) -> Decoding:
    fmt = recipe.scheme.element
    least_special = fmt.max_code + 1
    mask, bits = {"none": (0, 1), "fnuz": (0xFF, least_special)}.get(fmt.specials, (least_special, least_special))
    return Decoding(
        family=_FAMILIES.index(recipe.scheme.family),
        global_divides=recipe.global_divides,
        element=floats.minifloat(fmt),
        special_mask=mask,
        special_bits=bits,
        infinity_code=fmt.inf_code or 0xFF,
        fits_float16=fmt.max_code >> fmt.mantissa_bits < 31,
    )


@kernel
def dequantize_spans(job: Job, grid: Grid, decoding: Decoding, start: int, stop: int) -> None:
    for index in range(start, stop):
        _dequantize_span(job, grid, decoding, index)


@traced
def _dequantize_span(job: Job, grid: Grid, decoding: Decoding, index: Lanes) -> None:
    span, fmt = span_at(grid, index), decoding.element
    factors, rebiased = Memory.on_stack(float32, MOST_BLOCKS), Memory.on_stack(float32, MOST_BLOCKS)
    rebias = full((fmt.least_field + 14) << 23, int32).view(float32)  # a code's value over that of its float16
    g, awkward = job.global_scales.load(span.expert), Memory.on_stack(int32, LANES)
    awkward.store(0, full(0, int32, LANES))

    def note(flag: int, condition: Lanes) -> None:
        awkward.store(0, awkward.load(0, LANES) | (condition.to(int32) * flag))

    for block in loop(0, span.blocks, LANES):
        factor = _factors(job, span.first_block + block, span.first_block + span.blocks, g, decoding)
        factors.store(block, factor)
        rebiased.store(block, factor * rebias)
        note(_OVERFLOWS, floats.magnitude_bits(factor * rebias) >= INFINITY)
        if job.out.dtype == floats.BFLOAT16:
            # Above the subnormals, whether a product is a tie depends on its code's significand alone.
            note(_MAY_TIE, (factor < 2.0**-100) & (factor != 0))
            for significand in loop(1 << fmt.mantissa_bits, 2 << fmt.mantissa_bits):
                note(_MAY_TIE, ((factor * significand).view(int32) & 0xFFFF) == 0x8000)
    overflows, may_tie = (((awkward.load(0, LANES) & flag) != 0).any() for flag in (_OVERFLOWS, _MAY_TIE))

    def convert(step: Step) -> None:
        if not step.usual:
            values = _any_products(_codes(job.data, step), step.spread(factors), decoding)
        elif step.layout.nibbles:
            values = floats.widen(_nibbles_as_float16(job.data.load(step.byte, STEP // 2))) * step.spread(rebiased)
        else:
            codes = job.data.load(step.byte, STEP)
            (values,) = switch(
                _is_special(codes, decoding).any(),
                [
                    lambda: [floats.widen(_bytes_as_float16(codes, fmt)) * step.spread(rebiased)],
                    lambda: [_any_products(codes, step.spread(factors), decoding)],
                ],
            )
        job.out.store(step.element, _narrow(values, job.out.dtype, may_tie), step.element_stop)

    for row in loop(span.first_row, span.stop_row):
        sweep(grid, span, row, decoding.fits_float16 & ~overflows, convert)


def _narrow(values: Lanes, dtype: Any, may_tie: Lanes) -> Lanes:
    """Where no value is a tie, adding half a step rounds to bfloat16, in half the operations."""
    if dtype != floats.BFLOAT16:
        return floats.narrow(values, dtype)
    ways = [lambda: [floats.part(values.view(int32) + 0x8000, 1, dtype)], lambda: [floats.narrow(values, dtype)]]
    return switch(may_tie, ways)[0]


def _factors(job: Job, at: Lanes, stop: Lanes, g: Lanes, decoding: Decoding) -> Lanes:
    def e4m3() -> list[Lanes]:
        codes = job.scales.load(at, LANES, stop)
        s = where((codes & 0x7F) == 0x7F, _with_signs(QUIET_NAN, codes), floats.finite_values(codes, E4M3))
        return switch(decoding.global_divides, [lambda: [s * g], lambda: [s / g]])

    def e8m0() -> list[Lanes]:
        codes = job.scales.load(at, LANES, stop).to(int32)
        return [where(codes == 0xFF, QUIET_NAN, maximum(codes << 23, 1 << 22)).view(float32)]

    def wide() -> list[Lanes]:
        bits = job.scales.view(int32).load(at, LANES, stop)
        if job.out.dtype == floats.BFLOAT16:  # rounding could carry a NaN's payload into its sign
            bits = where((bits & MAGNITUDE) > INFINITY, (bits & SIGN) | QUIET_NAN, bits)
        return [bits.view(float32)]

    return switch(decoding.family, [e4m3, e8m0, wide])[0]


def _bytes_as_float16(codes: Lanes, fmt: Minifloat) -> Lanes:
    """With the fields lined up, a code is a float16 of another bias, and the machine converts those, subnormals too."""
    gap = fmt.mantissa_bits + 5 - fmt.sign_position  # the exponent bits that the format lacks
    return ((codes.to(FLOAT16) * (1 << (15 - fmt.sign_position))) >> gap) & (0x8000 | (0x7FFF >> gap))


def _nibbles_as_float16(pairs: Lanes) -> Lanes:
    """The same for pairs of E2M1 codes. The product has the even code atop its low half, and the odd atop its high."""
    return ((pairs.to(uint32) * ((1 << 12) + (1 << 24))).view(FLOAT16) >> 3) & 0x8E00


def _codes(data: Memory, step: Step) -> Lanes:
    def from_pairs() -> list[Lanes]:
        pairs = data.load(step.byte, STEP // 2, step.byte_stop).to(uint16)
        return [((pairs | (pairs << 4)) & 0x0F0F).view(uint8)]

    return switch(step.layout.nibbles, [lambda: [data.load(step.byte, STEP, step.byte_stop)], from_pairs])[0]


def _any_products(codes: Lanes, factor: Lanes, decoding: Decoding) -> Lanes:
    special, products = _is_special(codes, decoding), floats.finite_values(codes, decoding.element) * factor

    def with_specials() -> Lanes:
        infinite = (codes & 0x7F) == decoding.infinity_code
        nonfinite = where(infinite, _with_signs(INFINITY, codes) * factor, _with_signs(QUIET_NAN, codes))
        return where(special, nonfinite, products)

    return when(special.any(), with_specials, products)


def _is_special(codes: Lanes, decoding: Decoding) -> Lanes:
    return (codes & decoding.special_mask) == decoding.special_bits


def _with_signs(magnitude: int, codes: Lanes) -> Lanes:
    """float32 bits under the signs of 8-bit codes."""
    return (((codes.to(int32) << 24) & SIGN) | magnitude).view(float32)
