"""One call of a quantizer, seen in exact arithmetic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np

from fpsim.blocks import block_amax, spread
from fpsim.golden.model import bits_of
from fpsim.harness.core.bits import differing, values_of
from fpsim.harness.core.calls import Call
from fpsim.harness.core.exhibits import Exhibit, shown
from fpsim.harness.core.severity import LARGEST_ORDINARY, is_ordinary
from fpsim.quantizer import amax, quantize
from fpsim.records import Quantized, Recipe, Scheme

# Room for a few float32 roundings, or for a reciprocal that is an ulp off.
EPSILON = 2.0**-21
# Some libraries compute their scales in the input's dtype.
NARROW_EPSILON = {"float32": 0.0, "bfloat16": 2.0**-8, "float16": 2.0**-11}
# E4M3 as a block scale: its least subnormal, its least normal and its largest value.
LEAST_SCALE, LEAST_NORMAL_SCALE, LARGEST_SCALE = 2.0**-9, 2.0**-6, 448
SPAN = 6 * LARGEST_SCALE
# vLLM holds a float32 scale above that of a block with this amax. Other libraries' floors lie below the core domain.
LAWFUL_FLOOR = 2.0**-9
# A float32 log2 blurs the threshold of a power-of-two rule by this much at the largest exponents.
THRESHOLD_BLUR = 2.0**-17
# Exact arithmetic takes about 80 bytes an element, so a larger call is judged in pieces of this size.
PIECE_ELEMENTS = 1 << 17


@np.errstate(all="ignore")
def as_multiplier(global_scale: Any, divides: bool, ndim: int) -> np.ndarray:
    """In float64, and ready to broadcast against a tensor of `ndim` axes."""
    scale = np.asarray(1.0 if global_scale is None else global_scale, np.float64)
    scale = np.asarray(1 / scale if divides else scale)
    return scale.reshape(scale.shape + (1,) * (ndim - scale.ndim)) if scale.ndim else scale


def block_exhibit(q: Quantized, elements: tuple, scale: tuple) -> Exhibit:
    scheme = q.recipe.scheme
    exhibit = {"codes": shown(q.codes[elements], scheme.element), "scale": shown(q.scales[scale], scheme.scale_format)}
    if q.global_scale is None:
        return exhibit
    return exhibit | {"global_scale": shown(q.global_scale[scale[:-1]] if scheme.global_per_row else q.global_scale)}


@dataclass(eq=False)
class Quantization(Call):
    """The inputs are "x", and perhaps "global_scale" and "scales". The recipe of the output "q" says how to read it.

    `expected` holds reference answers by recipe. The output "nans" marks codes that were given as NaN floats, in a
    format that has no NaN. A piece of a larger call knows the `whole`, and its own `rows` there.
    """

    slack: float = 0.0
    whole: "Quantization | None" = field(default=None, repr=False)
    rows: tuple[slice, Any] | None = None

    @property
    def x(self) -> np.ndarray:
        return self.inputs["x"]

    @property
    def given(self) -> np.ndarray | None:
        return self.inputs.get("global_scale")

    @property
    def static(self) -> np.ndarray | None:
        """The caller's block scales."""
        return self.inputs.get("scales")

    @property
    def by_expert(self) -> bool:
        """Whether the caller gave each matrix of a stack its own global scale."""
        return self.given is not None and np.ndim(self.given) > 0 and not self.scheme.global_per_row

    @property
    def q(self) -> Quantized:
        return self.outputs["q"]

    @property
    def recipe(self) -> Recipe:
        return self.q.recipe

    @property
    def scheme(self) -> Scheme:
        return self.q.recipe.scheme

    @property
    def code_slack(self) -> float:
        if self.recipe.facts.narrows_elements:
            return self.scale_slack
        return self.slack if self.scheme.family == "mx" else EPSILON + self.slack

    @property
    def scale_slack(self) -> float:
        return EPSILON + self.slack + NARROW_EPSILON[self.x.dtype.name]

    @cached_property
    def wide(self) -> np.ndarray:
        return values_of(self.x)

    @cached_property
    def block_amax(self) -> np.ndarray:
        if self.whole and self.rows:
            return self.whole.block_amax[self.rows[1]]
        return values_of(block_amax(self.x, self.scheme))

    @cached_property
    def finite_input(self) -> bool:
        return self.whole.finite_input if self.whole else bool(np.isfinite(self.block_amax).all())

    @cached_property
    def tensor_amax(self) -> float:
        """The largest finite magnitude."""
        if self.whole:
            return self.whole.tensor_amax
        return float(self.block_amax.max(initial=0) if self.finite_input else amax(self.x))

    @cached_property
    def shared_amax(self) -> np.ndarray:
        """That of the elements under each automatic global scale."""
        if self.scheme.global_per_row:
            return np.abs(self.wide).max(axis=-1, keepdims=True, where=np.isfinite(self.wide), initial=0)
        return np.asarray(self.tensor_amax)

    @cached_property
    def scales(self) -> np.ndarray:
        return values_of(self.q.scales, self.scheme.scale_format)

    @cached_property
    def multiplier(self) -> np.ndarray:
        """The stored global scale, as a multiplier."""
        return as_multiplier(self.q.global_scale, self.recipe.global_divides, self.x.ndim)

    @cached_property
    def right_multiplier(self) -> np.ndarray:
        """The one that the caller gave, or that the tensor calls for."""
        if self.given is None and self.scheme.two_level:
            return np.asarray(self.shared_amax / self.recipe.span)
        return as_multiplier(self.given, self.recipe.global_divides, self.x.ndim)

    def ideal_for(self, maxima: np.ndarray) -> np.ndarray:
        """The unrounded scales of blocks with these maxima, under the stored global scale."""
        if self.recipe.limits:
            maxima = np.clip(maxima, self.recipe.floor or 0, self.recipe.bound or np.inf)
        return maxima / (self.recipe.element_max * self.multiplier)

    @cached_property
    def ideal_scales(self) -> np.ndarray:
        return self.ideal_for(self.block_amax)

    @cached_property
    def floored(self) -> np.ndarray:
        """The blocks that have the scale of vLLM's floor, in place of a smaller one."""
        if self.scheme.family != "fp8" or self.static is not None:
            return np.zeros(self.block_amax.shape, bool)
        least = LAWFUL_FLOOR / self.recipe.element_max
        stored = np.exp2(np.ceil(np.log2(least))) if self.recipe.facts.power_of_two else least
        return np.asarray((self.ideal_scales < least) & (np.abs(self.scales - stored) <= self.scale_slack * stored))

    @cached_property
    def self_scaled(self) -> np.ndarray:
        """The blocks whose scale is to follow their own amax, and no floor, bound or caller."""
        within = (self.block_amax >= (self.recipe.floor or 0)) & (self.block_amax <= (self.recipe.bound or np.inf))
        return np.asarray(within & ~self.floored & (self.static is None))

    @cached_property
    def elements(self) -> np.ndarray:
        elements = values_of(self.q.codes, self.scheme.element)
        return np.where(self.outputs["nans"], np.nan, elements) if "nans" in self.outputs else elements

    @cached_property
    def unit(self) -> np.ndarray:
        """For each element, what a code of 1 stands for."""
        return self.spread(self.scales * self.multiplier)

    @cached_property
    def values(self) -> np.ndarray:
        return self.elements * self.unit

    def spread(self, per_block: Any) -> np.ndarray:
        if np.shape(per_block) != self.block_amax.shape:
            per_block = np.broadcast_to(per_block, self.block_amax.shape)
        return spread(per_block, self.scheme, self.x.shape)

    def any_in_block(self, mask: np.ndarray) -> np.ndarray:
        return block_amax(np.asarray(mask, np.float32), self.scheme) > 0

    @cached_property
    def domain(self) -> np.ndarray:
        """The blocks in the core domain, where real libraries keep every law. docs/faults.md has these bounds."""
        block, tensor, top = self.block_amax, self.shared_amax, self.recipe.element_max
        half = self.x.dtype == np.float16
        if self.scheme.family == "mx":
            inside = (block >= (2.0**-14 * min(top, 512) if half else 2.0**-96)) & (block < 2.0**127)
        elif self.scheme.family == "fp8":
            inside = (block >= (2.0**-14 * max(top, 512) if half else 2.0**-13)) & (block < 2.0**127)
        else:
            if self.given is None and self.scheme.two_level:
                least, largest = (2.0**-4, 2.0**14) if half else (2.0**-96, 2.0**126)
                whole = (tensor >= least) & (tensor <= largest)
            else:
                scale = self.right_multiplier
                headroom = SPAN * scale / tensor
                whole = (scale >= 2.0**-100) & (scale <= 2.0**100) & (headroom <= 2.0**16) & (headroom >= 2.0**-8)
            inside = whole & ((block == 0) | (block >= (2.0**-11 if half else 0)))
        return np.asarray(inside & self.finite_input & ((block < 2.0**15) | (not half)))

    @cached_property
    def ordinary(self) -> np.ndarray:
        """The blocks on which a failure hurts everyone."""
        shares_a_scale = self.scheme.two_level & (self.shared_amax > LARGEST_ORDINARY)
        return np.asarray(is_ordinary(self.block_amax) & self.finite_input & ~shares_a_scale)

    @cached_property
    def broken(self) -> np.ndarray:
        """The elements of finite input that are not finite afterwards, or were zero and are not."""
        if next(self.pieces()) is not self:
            return self.piecewise(lambda piece: piece.broken)
        stored = as_multiplier(self.q.global_scale, False, self.x.ndim)
        lost = ~np.isfinite(self.values) | ((self.wide == 0) & (self.values != 0)) | ~np.isfinite(stored)
        return np.asarray(lost & self.finite_input)

    @cached_property
    def intact(self) -> np.ndarray:
        """The blocks with no broken element. Only the first law speaks of the rest: one cause, one finding."""
        return ~self.any_in_block(self.broken) if self.broken.any() else np.ones(self.block_amax.shape, bool)

    @cached_property
    def judged(self) -> np.ndarray:
        return np.asarray(self.domain & self.intact & (self.block_amax > 0))

    def reference(self, recipe: Recipe | None = None) -> Quantized:
        recipe = recipe or self.recipe
        if self.whole and self.rows:
            return rows_of(self.whole.reference(recipe), *self.rows)
        if recipe.name not in self.expected:
            self.expected[recipe.name] = quantize(self.x, recipe, global_scale=self.given, scales=self.static)
        return self.expected[recipe.name]

    def under(self, q: Quantized) -> Self:
        """The same input, with another answer."""
        return replace(self, outputs={"q": q})

    def has_bits_of(self, other: Quantized) -> bool:
        pairs = ((self.q.codes, other.codes), (self.q.scales, other.scales), (self.q.global_scale, other.global_scale))
        return "nans" not in self.outputs and all(
            ours is theirs or np.array_equal(bits_of(np.asarray(ours)), bits_of(np.asarray(theirs)))
            for ours, theirs in pairs
        )

    def differences(self, other: Quantized) -> np.ndarray:
        """Elements whose code, scale or global scale is not the other's. The no-collapse law sees to all-zero pairs."""
        q, scheme = self.q, self.scheme
        blocks = differing(q.scales, other.scales, scheme.scale_format, zeros_intended=True)
        if scheme.global_per_row:
            blocks = (
                blocks
                | differing(np.asarray(q.global_scale), np.asarray(other.global_scale), zeros_intended=True)[..., None]
            )
        elif q.global_scale is not None and not np.array_equal(q.global_scale, np.asarray(other.global_scale), True):
            blocks = np.ones_like(blocks)
        return np.asarray(differing(q.codes, other.codes, scheme.element, zeros_intended=True) | self.spread(blocks))

    def differences_from(self, other: Self) -> np.ndarray:
        """Between two answers of one backend."""
        return self.differences(other.q)

    def departures(self, recipe: Recipe, *, total: bool = False) -> np.ndarray:
        """The differences from a dialect: anywhere if `total`, and otherwise in the core domain."""
        wrong = self.differences(reference := self.reference(recipe))
        if total or not wrong.any():
            return wrong
        undefined = (self.wide == 0) & (self.unit == 0) & self.spread(self.q.scales == reference.scales)  # 0/0
        return np.asarray(wrong & ~undefined & self.spread(self.domain & self.intact))

    def changes(self, other: Self, sign: int = 1, gain: float = 1) -> np.ndarray:
        """Where the other's elements are not these times `sign`, or its scales not these times `gain`."""
        scale_gain, global_gain = (1, gain) if self.scheme.two_level else (gain, 1)
        blocks = (other.scales != scale_gain * self.scales) | (other.multiplier != global_gain * self.multiplier)
        return np.asarray(self.spread(blocks) | ((other.elements != sign * self.elements) & (self.unit != 0)))

    def exhibit(self, elements: tuple, scale: tuple) -> Exhibit:
        """A part of the answer, as it was returned."""
        exhibit = block_exhibit(self.q, elements, scale)
        if "nans" in self.outputs:
            codes = values_of(self.q.codes[elements], self.scheme.element)
            exhibit["codes"] = shown(np.where(self.outputs["nans"][elements], np.nan, codes).astype(np.float32))
        return exhibit

    def pieces(self) -> Iterator[Self]:
        runs = list(piece_rows(self.scheme, self.x.shape))
        if self.whole or len(runs) == 1:
            yield self
            return
        for rows, blocks in runs:
            outputs = {name: array[rows] for name, array in self.outputs.items() if isinstance(array, np.ndarray)}
            static = None if self.static is None else self.static[blocks]
            yield replace(
                self,
                inputs={"x": self.x[rows], "global_scale": _for_experts(self.given, rows), "scales": static},
                outputs=outputs | {"q": rows_of(self.q, rows, blocks)},
                whole=self,
                rows=(rows, blocks),
            )

    def piecewise(self, mask_of: Callable[[Self], np.ndarray]) -> np.ndarray:
        return np.concatenate([mask_of(piece) for piece in self.pieces()])

    def pieces_with(self, wrong: np.ndarray) -> Iterator[tuple[Self, np.ndarray]]:
        """The pieces in which a mask marks something, each with its part of the mask."""
        for piece in self.pieces():
            part = wrong if piece is self or not piece.rows else wrong[piece.rows[0]]
            if part.any():
                yield piece, part


def piece_rows(scheme: Scheme, shape: tuple[int, ...]) -> Iterator[tuple[slice, Any]]:
    """Runs of whole blocks along the first axis: the index of each one's elements, and of its scales."""
    if prod(shape) <= PIECE_ELEMENTS or len(shape) < 2:
        yield slice(None), ...
        return
    height = (scheme.block[0] or 1) if len(shape) == 2 else 1
    step = max(PIECE_ELEMENTS // prod(shape[1:]) // height, 1)
    shared = scheme.per_tensor or (scheme.block[0] is None and len(shape) == 2)  # every piece has all the scales
    for start in range(0, -(-shape[0] // height), step):
        yield slice(start * height, (start + step) * height), ... if shared else slice(start, start + step)


def _for_experts(global_scale: np.ndarray | None, rows: slice) -> np.ndarray | None:
    return global_scale[rows] if global_scale is not None and global_scale.ndim else global_scale


def rows_of(q: Quantized, rows: slice, blocks: Any) -> Quantized:
    return Quantized(q.codes[rows], q.scales[blocks], _for_experts(q.global_scale, rows), q.recipe)
