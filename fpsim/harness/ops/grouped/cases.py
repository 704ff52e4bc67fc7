"""The cases of grouped_mm: several groups, and then the cases of scaled_mm as one group."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fpsim.golden.cases import products
from fpsim.golden.cases.grouped import Groups, with_alpha, with_bias, with_global_scales
from fpsim.golden.cases.products import Pair
from fpsim.golden.cases.sizes import SINGLE_PRODUCT_SHAPES, single_products
from fpsim.golden.grouped import GroupedProblem
from fpsim.golden.problems import LEAST_BITS, Problem
from fpsim.harness.core.calls import LARGE, Call, tags
from fpsim.harness.core.errors import BackendError, Unsupported
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.grouped.conventions import Conventions
from fpsim.harness.ops.grouped.source import Grouper
from fpsim.harness.ops.matmul.cases import WITHOUT_CASES, has_cases, partners, product_recipes, wider_partners
from fpsim.harness.ops.matmul.source import declared_bits, multiples
from fpsim.harness.ops.quantize.source import reading_of
from fpsim.harness.sources.declarations import Declarations, scale_layout_of, subject_name
from fpsim.harness.sources.fitting import POISONS
from fpsim.layout import untiled
from fpsim.records import Recipe, get_recipe
from fpsim.records.groups import ALONG_K
from fpsim.records.layouts import ROW_MAJOR


def subjects(declared: Declarations) -> list[str]:
    """The recipes of b. A bad declaration stops the backend from loading."""
    declared_bits(declared)
    Conventions.of(declared)
    try:
        named = [subject_name(name) for name in declared.names("GROUPED_RECIPES")]
    except ValueError as error:
        raise BackendError(f"GROUPED_RECIPES: {error}") from error
    if not named:
        return product_recipes(declared)
    if set(declared.recipes) != set(map(subject_name, declared.names("RECIPES"))):  # --recipe has chosen
        named = [name for name in named if get_recipe(name).scheme in {get_recipe(r).scheme for r in declared.recipes}]
    return product_recipes(replace(declared, recipes=tuple(named)))


def grouped_products(check: Check) -> Iterator[Call]:
    recipe, conventions = reading_of(check.backend, check.subject)[0], Conventions.of(check.declared)
    if not has_cases(recipe):
        check.result.decline(WITHOUT_CASES)
        return
    if set(product_recipes(check.declared)) - set(subjects(check.declared)):
        check.result.note("only the recipes in GROUPED_RECIPES are checked")
    if "GROUPINGS" not in check.declared.constants:
        check.result.decline('groups along K, unless GROUPINGS has "k"')
    if not conventions.gate_up_alpha and check.declared.accepts("grouped_mm", "alpha"):
        check.result.decline("an alpha for each half of N, unless GATE_UP_ALPHA = True")
    for grouping in conventions.groupings:
        before = check.result.checked
        yield from _Pairing(check, (_in_rows(recipe), recipe), grouping).cases()
        for prefix, partner in _mixed(check, recipe):
            pairing = _Pairing(check, (reading_of(check.backend, partner)[0], recipe), grouping, prefix)
            # Many kernels take one pairing and no other.
            yield from pairing.cases(briefly=check.result.checked > before and not check.settings.cases)


def _in_rows(recipe: Recipe) -> Recipe:
    """The activations for weights in tiles, since no tile of a may span two groups."""
    return untiled(products.scaled(recipe, 0, np.ones((1, 1)))).recipe if recipe.scheme.tiled else recipe


def _mixed(check: Check, recipe: Recipe) -> Iterator[tuple[str, str]]:
    """The prefix of the cases and the recipe of a, for another element format of the same width and of another."""
    declared = replace(check.declared, recipes=tuple(subjects(check.declared)))
    for prefix, find in (("mixed.", partners), ("mixed-widths.", wider_partners)):
        for name in find(check.subject, declared):
            other = get_recipe(name)
            if has_cases(other) and not other.scheme.tiled and other.scheme.element != recipe.scheme.element:
                yield prefix, name
                break


@dataclass
class _Pairing:
    """The cases of one pair and grouping. `narrow` is the output dtype of a backend that declines float32."""

    check: Check
    pair: Pair
    grouping: str
    prefix: str = ""
    narrow: str | None = None

    def cases(self, briefly: bool = False) -> Iterator[Call]:
        check, conventions = self.check, Conventions.of(self.check.declared)
        groups = Groups(self.pair, self.grouping, *multiples(check.declared, self.pair), conventions.multiple)
        plainest, *small = groups.small()
        if self._declines(plainest) and not self._declines(plainest.but(out_dtype="bfloat16")):
            self.narrow = "bfloat16"
            check.result.note("it declines float32 output, so an error of under a step of bfloat16 may not show")
        before = sum(check.result.unchecked.values())
        yield self._case(plainest)
        if sum(check.result.unchecked.values()) > before:
            return
        tiles, *seeded = groups.seeded()
        yield self._case(tiles)
        if briefly:
            yield self._case(products.every_code(self.pair, specials=False))
            return
        yield from map(self._case, [*small, groups.long_alphas(), *seeded])
        yield from (self._case(self._with_everything(problem)) for problem in (tiles, seeded[0]))
        if conventions.gate_up_alpha:
            yield self._case(groups.gate_and_up())
        yield from self._surroundings(tiles)
        yield from map(self._case, self._products())
        yield from self._sized(groups)

    def _declines(self, problem: GroupedProblem) -> bool:
        with suppress(BackendError):  # which the case itself reports
            try:
                Grouper(self.check.backend)(problem)
            except Unsupported:
                return True
        return False

    def _case(self, problem: Problem | GroupedProblem, *facts: str, suffix: str = "", **sending: Any) -> Call:
        grouped = isinstance(problem, GroupedProblem)
        name = problem.label if grouped else f"{self.grouping}.one-group.{problem.label}"
        found = tags(problem.catches, *problem.options, *facts, epilogue=problem.options.keys() - {"alpha"})
        if isinstance(problem, GroupedProblem):
            spare = problem.spare and self.grouping in Conventions.of(self.check.declared).zeroed
            own_scales = getattr(problem.b.global_scale, "ndim", 0) or "alpha" in problem.options
            found |= tags("groups", spare=spare and not problem.along_k, experts=own_scales)
            found |= tags("empty-along-k" if problem.along_k and 0 in problem.sizes else None)
        if self.narrow and "out_dtype" not in problem.options:
            problem = problem.but(out_dtype=self.narrow)
        inputs = {"problem": problem, "grouping": self.grouping} | sending
        return self.check.case(self.prefix + name + suffix, inputs, *found)

    def _with_everything(self, problem: GroupedProblem) -> GroupedProblem:
        """As much as the function takes of what a model passes."""
        declared, problem = self.check.declared, with_global_scales(problem)
        if declared.accepts("grouped_mm", "alpha"):
            problem = with_alpha(problem)
        if declared.accepts("grouped_mm", "bias"):
            problem = with_bias(problem, "bfloat16")
        return replace(problem, name=f"{problem.name}-in-full").but(
            out_dtype="bfloat16" if declared.accepts("grouped_mm", "out_dtype") else None
        )

    def _surroundings(self, problem: GroupedProblem) -> Iterator[Call]:
        """What lies beside the operands in memory must not matter."""
        if self.grouping != ALONG_K:
            yield self._case(problem, "padding", suffix=".poisoned", poisoned=True)
        layouts = {scale_layout_of(self.check.declared.layout, recipe.scheme) for recipe in self.pair}
        if layouts != {ROW_MAJOR} or Grouper(self.check.backend).layout_of(problem, 0):
            for byte in POISONS:
                yield self._case(problem, "padding", suffix=f".padding-{byte:02x}", padding=byte)
        yield self._case(problem, "stride", suffix=".view", view="sliced")

    def _products(self) -> Iterator[Problem]:
        """A grouped kernel decodes, sums and rounds for itself."""
        pair = self.pair
        yield from (problem for problem in products.planted(pair) if "out_scale" not in problem.options)
        yield products.every_code(pair, specials=False)
        yield products.transposed(products.every_code(pair[::-1], specials=False))
        if (bits := declared_bits(self.check.declared)) > LEAST_BITS:
            yield products.ladder(pair, bits)

    def _sized(self, groups: Groups) -> Iterator[Call]:
        for name, shape in self.check.large_shapes([*groups.shapes(), *SINGLE_PRODUCT_SHAPES]):
            if shape in SINGLE_PRODUCT_SHAPES:
                yield self._case(replace(single_products(self.pair, shape), name=name), LARGE)
                continue
            # A narrow output hides small errors, so the options come as well as the plain case.
            problem = groups.sized(name, shape)
            yield from (self._case(each, LARGE) for each in (problem, self._with_everything(problem)))
