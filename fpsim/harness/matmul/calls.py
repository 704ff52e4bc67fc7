"""Sends problems to a backend's scaled_mm in the layout that it declares, and judges what comes back."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fpsim.golden.problems import FLOAT32_BITS, LEAST_BITS, Problem
from fpsim.golden.products import Pair
from fpsim.harness.backend import Backend, BackendError, Declarations, Unsupported, View
from fpsim.harness.compare import as_result, differing, values_of
from fpsim.harness.laws.sample import dialects_of
from fpsim.harness.quantizing import Quantizer
from fpsim.layout import pack
from fpsim.records import Quantized, Recipe, get_recipe
from fpsim.records.packing import swizzle


def recipe_of(backend: Backend, subject: str) -> Recipe:
    """The recipe to send. Only its global scale's convention matters, which the backend's quantize shows."""
    quantizer = Quantizer(backend, subject)
    if quantizer.qualified or not quantizer.scheme.two_level:
        return quantizer.recipe
    with suppress(Unsupported, BackendError):
        quantizer.learn_conventions()
        return quantizer.recipe
    convention = backend.declared.global_scale
    return dialects_of(quantizer.scheme, convention == "divide")[0] if convention else get_recipe(subject)


def declared_bits(declared: Declarations) -> int:
    bits = declared.constants.get("ACCUMULATOR_BITS", LEAST_BITS)
    if not (isinstance(bits, int) and LEAST_BITS <= bits <= FLOAT32_BITS):
        raise BackendError(f"ACCUMULATOR_BITS must be from {LEAST_BITS} to {FLOAT32_BITS}, got {bits!r}")
    return bits


def accepts(declared: Declarations, function: str, keyword: str) -> bool:
    parameters = declared.functions.get(function, ())
    return parameters is None or keyword in parameters


def multiples(declared: Declarations, pair: Pair) -> tuple[int, int]:
    """What the rows and K of a backend's operands must be multiples of."""
    if not declared.whole_blocks:
        return declared.multiple_of
    return max(recipe.scheme.block[0] or 1 for recipe in pair), pair[0].scheme.block[1] or 1


def padded(problem: Problem, rows: int = 1, columns: int = 1) -> Problem:
    """With zero elements up to these multiples, under the scales of the nearest real block."""

    def grown(q: Quantized) -> Quantized:
        codes = np.pad(q.codes, ((0, -q.shape[0] % rows), (0, -q.shape[1] % columns)))
        grid = q.recipe.scheme.scales_shape(codes.shape)
        extra = [(0, new - old) for new, old in zip(grid, q.scales.shape, strict=True)]
        return replace(q, codes=codes, scales=np.pad(q.scales, extra, "edge") if grid else q.scales)

    if not any(size % rows for size in (problem.a.shape[0], problem.b.shape[0])) and not problem.a.shape[1] % columns:
        return problem
    bias = problem.options.get("bias")
    bias = None if bias is None else np.pad(bias, (0, -len(bias) % rows))
    return replace(problem, a=grown(problem.a), b=grown(problem.b)).but(bias=bias)


@dataclass(frozen=True)
class Multiplier:
    """A backend's scaled_mm. `padding` fills the unused bytes of swizzled scales; None repeats the first scale."""

    backend: Backend
    padding: int | None = 0
    view: str | None = None

    def __call__(self, problem: Problem, rows: int = 1, columns: int = 1) -> np.ndarray:
        """The backend's result, on operands padded to these multiples and to its own."""
        own_rows, own_columns = multiples(self.backend.declared, (problem.a.recipe, problem.b.recipe))
        sent = padded(problem, int(np.lcm(rows, own_rows)), int(np.lcm(columns, own_columns)))
        options = dict(sent.options)
        if not accepts(self.backend.declared, "scaled_mm", "unit"):
            options.pop("unit", None)  # a chip has only its own
        got = self.backend.call("scaled_mm", self._laid_out(sent.a), self._laid_out(sent.b), **options)
        if problem.out_dtype.itemsize == 1 and getattr(got, "dtype", None) == np.uint8:
            got = got.view(problem.out_dtype)
        got = as_result(got, (sent.a.shape[0], sent.b.shape[0]), problem.out_dtype)
        return got[: problem.a.shape[0], : problem.b.shape[0]]

    def values(self, problem: Problem, rows: int = 1, columns: int = 1) -> np.ndarray:
        return values_of(self(problem, rows, columns))

    def wrong(self, problem: Problem, got: np.ndarray) -> np.ndarray:
        unequal = differing(got, problem.expected)
        if problem.exact or not unequal.any():
            return unequal
        low, high = map(values_of, problem.interval(declared_bits(self.backend.declared)))
        return unequal & ~((low <= values_of(got)) & (values_of(got) <= high))

    def passes(self, problem: Problem, rows: int = 1, columns: int = 1) -> bool:
        return not self.wrong(problem, self(problem, rows, columns)).any()

    def _laid_out(self, q: Quantized) -> Any:
        layout = self.backend.declared.layout
        if layout == "unpacked":
            return replace(q, codes=self._viewed(q.codes))
        packed = pack(q, swizzle=layout == "swizzled" and q.recipe.scheme.scale_format is not None)
        if packed.swizzled:
            unused = swizzle(np.ones(q.scales.shape, np.uint8)) == 0
            packed.scales[unused] = q.scales.flat[0] if self.padding is None else self.padding
        return replace(packed, data=self._viewed(packed.data))

    def _viewed(self, array: np.ndarray) -> Any:
        return View(array, self.view) if self.view else array
