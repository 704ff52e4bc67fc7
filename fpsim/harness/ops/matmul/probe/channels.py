"""The ways to have a backend sum chosen products: through dot, or along the diagonal of a scaled_mm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.codec import encode
from fpsim.golden.problems import Problem, operand
from fpsim.golden.values import signs, uniform
from fpsim.harness.core.bits import as_result
from fpsim.harness.ops.matmul.source import Multiplier
from fpsim.harness.ops.quantize.source import reading_of
from fpsim.harness.sources.backend import Backend
from fpsim.matmul import dot
from fpsim.records import SCHEMES, Recipe, UnitLike, get_recipe

# Kinds of operands that may reach different hardware. Within a kind, the first that a backend takes is probed.
_GRANULARITIES = ("tensor", "row", "1x128")
KINDS = (
    (*(f"fp8-{f}-{g}" for g in _GRANULARITIES for f in ("e5m2", "e4m3fn")), "mxfp8-e5m2", "mxfp8-e4m3"),
    tuple(f"fp8-{f}-{g}" for g in _GRANULARITIES for f in ("e5m2fnuz", "e4m3fnuz")),
    ("nvfp4-1level", "nvfp4"),
    ("mxfp4", "mxfp6-e3m2", "mxfp6-e2m3"),
)
DIAGONAL = 64
E8M0_REACH = 15

# A place along K, and the product there as a significand and the number of halvings below the largest.
Term = tuple[int, float, int]


@dataclass(frozen=True)
class Operands:
    """The values of the elements, [2, count, K], and of their block scales, [2, count, blocks]."""

    elements: np.ndarray
    scales: np.ndarray

    def __getitem__(self, columns: slice) -> "Operands":
        width = self.elements.shape[2] // self.scales.shape[2]
        return Operands(
            self.elements[..., columns], self.scales[..., columns.start // width : -(-columns.stop // width)]
        )


@dataclass(frozen=True)
class Channel:
    backend: Backend
    function: str
    recipe: Recipe
    options: dict[str, Any]

    def __str__(self) -> str:
        scheme = self.recipe.scheme
        return f"{self.function} on {scheme.element if self.function == 'dot' and not scheme.scale_format else scheme}"

    @property
    def width(self) -> int:
        """Elements under one scale."""
        return self.recipe.scheme.block[1] if self.recipe.scheme.scale_format else 1  # type: ignore[return-value]

    @property
    def by_scales(self) -> bool:
        """Whether the elements are too narrow to set a product's size, so that terms need a block each."""
        return self.recipe.scheme.element.bits < 8

    def _exponents(self) -> list[tuple[int, int]]:
        """The highest and lowest exponents of b's scale, a's scale, b's element and a's element."""
        scheme = self.recipe.scheme
        fmt = scheme.scale_format if self.by_scales and scheme.scale_format else scheme.element
        span = min(fmt.max_exponent, E8M0_REACH), max(fmt.min_exponent - fmt.mantissa_bits, -E8M0_REACH - 2)
        return [span, span, (0, -1), (0, -1)] if self.by_scales else [(0, 0), (0, 0), span, span]

    @property
    def largest(self) -> float:
        return 2.0 ** sum(high for high, _ in self._exponents())

    @property
    def reach(self) -> int:
        """The most halvings below the largest product."""
        return sum(high - low for high, low in self._exponents())

    def planted(self, rows: Sequence[Sequence[Term]], k: int) -> Operands:
        elements, scales = np.zeros((2, len(rows), k)), np.ones((2, len(rows), k // self.width))
        for row, terms in enumerate(rows):
            for place, significand, halvings in terms:
                factors = []
                for high, low in self._exponents():
                    factors.append(2.0 ** max(high - halvings, low))
                    halvings = max(halvings - (high - low), 0)
                scales[::-1, row, place // self.width] = factors[:2]
                elements[::-1, row, place] = factors[2], significand * factors[3]
        return Operands(elements, scales)

    def random(self, count: int, k: int) -> Operands:
        """In some rows exponents spread little, so that sums carry; in others far, so that terms are cut."""

        def values(label: str, columns: int, high: int, low: int) -> np.ndarray:
            shape, spreads = (2, count, columns), np.resize([0.1, 0.25, 0.5, 1], (count, 1)) * (high - low)
            return np.ldexp(1 + uniform(label, shape), high - 1 - (uniform(label + "/e", shape) * spreads).astype(int))

        high, low = (2, -1) if self.by_scales else self._exponents()[2]
        elements = values("elements", k, high, low) * signs("signs", (2, count, k))
        scales = values("scales", k // self.width, *self._exponents()[0])
        return Operands(elements, scales if self.by_scales else np.ones_like(scales))

    def sums(self, operands: Operands) -> np.ndarray:
        count = operands.elements.shape[1]
        if self.function == "dot":
            codes, options = self._dot_arguments(operands)
            return as_result(self.backend.request("dot", *codes, **options, **self.options).value, (count,), np.float32)
        diagonals = []
        for rows in (slice(start, start + DIAGONAL) for start in range(0, count, DIAGONAL)):
            scales = operands.scales[:, rows] if self.recipe.scheme.scale_format else (1, 1)
            a, b = (operand(self.recipe, *side) for side in zip(operands.elements[:, rows], scales, strict=True))
            diagonals.append(Multiplier(self.backend)(Problem("probe", "", "", a, b, options=self.options)).diagonal())
        return np.concatenate(diagonals)

    def modelled(self, operands: Operands, unit: UnitLike, promote_every: int | None = None) -> np.ndarray:
        """What a unit gives, in one chain or in chains of `promote_every` that are added in float32."""
        k, total = operands.elements.shape[2], np.zeros(operands.elements.shape[1], np.float32)
        for start in range(0, k, promote_every or k):
            codes, options = self._dot_arguments(operands[start : start + (promote_every or k)])
            total += dot(*codes, **options, unit=unit)
        return total

    def _dot_arguments(self, operands: Operands) -> tuple[tuple[Any, ...], dict[str, Any]]:
        scheme = self.recipe.scheme
        codes = (*encode(operands.elements, scheme.element), scheme.element.name, scheme.element.name)
        if scheme.scale_format is None:
            return codes, {}
        a_scales, b_scales = encode(operands.scales, scheme.scale_format)
        return codes, {"a_scales": a_scales, "b_scales": b_scales, "scale_format": scheme.scale_format.name}


def channels(backend: Backend, options: dict[str, Any]) -> Iterator[list[Channel]]:
    """For each function and kind of operands, the channels that the backend may take, best first."""
    declared = backend.declared
    recipes = {get_recipe(name).scheme.name: name for name in reversed(declared.recipes)}
    for names in KINDS if backend.has("scaled_mm") else ():
        yield [
            Channel(backend, "scaled_mm", reading_of(backend, recipes[name])[0], options)
            for name in names
            if name in recipes
        ]
    for names in KINDS if backend.has("dot") else ():
        plain = [name for name in names if not name.endswith(("row", "1x128", "nvfp4"))]
        taken = [name for name in plain if not declared.formats or SCHEMES[name].element in declared.formats]
        yield [Channel(backend, "dot", get_recipe(name), options) for name in taken]
