"""One call of a quantizer, seen in exact arithmetic."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fpsim.blocks import block_amax, spread
from fpsim.harness.compare import values_of
from fpsim.quantizer import amax, quantize
from fpsim.records import Quantized, Recipe, Scheme

# Room for a few float32 roundings, or for a reciprocal that is an ulp off.
EPSILON = 2.0**-21
# Some libraries compute their scales in the input's dtype.
NARROW_EPSILON = {"float32": 0.0, "bfloat16": 2.0**-8, "float16": 2.0**-11}
SPAN = 6 * 448


def dialects_of(scheme: Scheme, divides: bool) -> list[Recipe]:
    """The scheme's dialects with this global-scale convention; NVFP4's own where the scheme has none."""
    recipes = [Recipe(scheme, dialect) for dialect in scheme.dialects]
    return [recipe for recipe in recipes if recipe.global_divides == divides] or [Recipe(scheme, "torchao")]


def multiplier(global_scale: Any, divides: bool, ndim: int) -> np.ndarray:
    """In float64, and ready to broadcast against a tensor of `ndim` axes."""
    with np.errstate(all="ignore"):
        g = np.asarray(1.0 if global_scale is None else global_scale, np.float64)
        g = np.asarray(1 / g if divides else g)
    return g.reshape(g.shape + (1,) * (ndim - 1)) if g.ndim else g


@dataclass(eq=False)
class Sample:
    """`q.recipe` says how to read the result: its scheme, its Q, and whether its global scale divides.

    Per block: a, the largest magnitude; s, the stored scale; t, the scale that would be ideal.
    Per element: unit, its s times the multiplier g; y, its exact value. A is the tensor's largest finite magnitude.
    """

    x: np.ndarray
    given: np.ndarray | None
    q: Quantized
    slack: float = 0.0
    case: str = ""
    # Answers already known, by recipe; and laws that bind on this input although it is outside their domain.
    references: dict[str, Quantized] = field(default_factory=dict)
    extended: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.recipe, self.scheme = self.q.recipe, self.q.recipe.scheme
        self.Q = self.recipe.element_max
        self.e = EPSILON + self.slack
        self.w = self.e + NARROW_EPSILON[self.x.dtype.name]

    @cached_property
    def wide(self) -> np.ndarray:
        return values_of(self.x)

    @cached_property
    def a(self) -> np.ndarray:
        return values_of(block_amax(self.x, self.scheme))

    @cached_property
    def A(self) -> float:
        return float(self.a.max(initial=0) if self.finite_input else amax(self.x))

    @cached_property
    def finite_input(self) -> bool:
        return bool(np.isfinite(self.a).all())

    @cached_property
    def s(self) -> np.ndarray:
        return values_of(self.q.scales, self.scheme.scale_format)

    @cached_property
    def g(self) -> np.ndarray:
        return multiplier(self.q.global_scale, self.recipe.global_divides, self.x.ndim)

    @cached_property
    def elements(self) -> np.ndarray:
        return values_of(self.q.codes, self.scheme.element)

    @cached_property
    @np.errstate(all="ignore")
    def t(self) -> np.ndarray:
        return self.a / (self.Q * self.g)

    @cached_property
    @np.errstate(all="ignore")
    def unit(self) -> np.ndarray:
        return self.spread(self.s * self.g)

    @cached_property
    @np.errstate(all="ignore")
    def y(self) -> np.ndarray:
        return self.elements * self.unit

    def spread(self, per_block: np.ndarray) -> np.ndarray:
        if np.shape(per_block) != self.q.scales.shape:
            per_block = np.broadcast_to(per_block, self.q.scales.shape)
        return spread(per_block, self.scheme, self.x.shape)

    def any_in_block(self, mask: np.ndarray) -> np.ndarray:
        return block_amax(np.asarray(mask, np.float32), self.scheme) > 0

    def reference(self, recipe: Recipe | None = None) -> Quantized:
        recipe = recipe or self.recipe
        if recipe.name not in self.references:
            self.references[recipe.name] = quantize(self.x, recipe, global_scale=self.given)
        return self.references[recipe.name]

    def equals(self, other: Quantized) -> bool:
        pairs = ((self.q.codes, other.codes), (self.q.scales, other.scales), (self.q.global_scale, other.global_scale))
        return all(
            ours is theirs or np.asarray(ours).tobytes() == np.asarray(theirs).tobytes() for ours, theirs in pairs
        )

    @cached_property
    def due_g(self) -> np.ndarray:
        """The multiplier that the caller gave, or that the tensor calls for."""
        if self.given is None and self.scheme.two_level:
            return np.asarray(self.A / SPAN)
        return multiplier(self.given, self.recipe.global_divides, self.x.ndim)

    @cached_property
    def domain(self) -> np.ndarray:
        """The blocks in the core domain, where real libraries keep every law."""
        a, A, half = self.a, self.A, self.x.dtype == np.float16
        if self.scheme.family == "mx":
            # Some libraries hold the scale in the input's dtype.
            inside = (a >= max(2.0**-96, half * 2.0**-14 * min(self.Q, 512))) & (a < 2.0**127)
        elif self.scheme.family == "fp8":
            inside = (a >= max(2.0**-13, half * 2.0**-14 * max(self.Q, 512))) & (a < 2.0**127)
        else:
            if self.given is None and self.scheme.two_level:
                whole = np.asarray(2.0**-4 <= A <= 2.0**14 if half else 2.0**-96 <= A <= 2.0**126)
            else:
                g = self.due_g
                whole = (g >= 2.0**-100) & (g <= 2.0**100) & (SPAN * g * 2.0**-16 <= A) & (SPAN * g * 2.0**8 >= A)
            inside = whole & ((a == 0) | (a >= half * 2.0**-11))
        return np.asarray(inside & self.finite_input & ((a < 2.0**15) | (not half)))

    @cached_property
    def broken(self) -> np.ndarray:
        """The elements of finite input that are not finite afterwards, or were zero and are not."""
        stored_g = multiplier(self.q.global_scale, False, self.x.ndim)
        lost = ~np.isfinite(self.y) | ((self.wide == 0) & (self.y != 0)) | ~np.isfinite(stored_g)
        return np.asarray(lost & self.finite_input)

    @cached_property
    def intact(self) -> np.ndarray:
        """The blocks with no broken element. Only the first law speaks of the rest: one cause, one finding."""
        return ~self.any_in_block(self.broken) if self.broken.any() else np.ones(self.a.shape, bool)

    @cached_property
    def judged(self) -> np.ndarray:
        return np.asarray(self.domain & self.intact & (self.a > 0))


@dataclass(eq=False)
class Violation:
    """`wrong` marks elements of the sample. A law that relates two calls gives the answer that the other implies."""

    law: str
    sample: Sample
    wrong: np.ndarray
    expected: Quantized | None = None
    detail: str = ""
