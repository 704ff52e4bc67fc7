"""Calling a backend's grouped_mm, in the layouts and the alignment that it declares."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import lcm
from typing import Any

import numpy as np

from fpsim.golden.grouped import GroupedProblem
from fpsim.golden.problems import Problem
from fpsim.harness.core.bits import as_result, differing, values_of
from fpsim.harness.core.calls import Call
from fpsim.harness.ops.grouped.conventions import Conventions
from fpsim.harness.ops.matmul.source import Multiplier, Products, grown, multiples
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.fitting import laid_out
from fpsim.harness.sources.host import Reply
from fpsim.records import Packed, Quantized
from fpsim.records.groups import ALONG_K, BY_ENDS
from fpsim.records.layouts.grouped import GroupLayout


@dataclass(frozen=True, eq=False)
class Answer:
    """`out` as the backend returned it. `rows` are those of the groups, counted through all its leading axes."""

    problem: GroupedProblem
    out: np.ndarray
    rows: np.ndarray

    @cached_property
    def own(self) -> np.ndarray:
        """The groups' results, in the shape of `problem.expected`."""
        return self.out if self.problem.along_k else self.out.reshape(-1, self.out.shape[-1])[self.rows]

    @property
    def values(self) -> np.ndarray:
        return values_of(self.own)

    @cached_property
    def own_wrong(self) -> np.ndarray:
        # The cases expect few zeros, but the experiments of a diagnosis do. Their sign is free.
        wrong = differing(self.own, self.problem.expected, zeros_intended=True)
        return wrong & ((self.own != 0) | (self.problem.expected != 0)) if wrong.any() else wrong

    def placed(self, own: np.ndarray, spare: Any = 0) -> np.ndarray:
        """An array like `own` in the shape of `out`, with `spare` in the rows of no group."""
        if self.problem.along_k:
            return own
        whole = np.full(self.out.shape, spare, own.dtype)
        whole.reshape(-1, whole.shape[-1])[self.rows] = own
        return whole

    def wrong(self, zeroed: tuple[str, ...]) -> np.ndarray:
        return self.placed(self.own_wrong, self.out != 0 if self.problem.grouping in zeroed else False)


@dataclass(frozen=True)
class Grouper:
    """A backend's grouped_mm. `poisoned` puts NaN in the rows of no group; the rest is as for a `Multiplier`."""

    backend: Backend
    padding: int | None = 0
    view: str | None = None
    poisoned: bool = False

    @property
    def conventions(self) -> Conventions:
        return Conventions.of(self.backend.declared)

    def layout_of(self, problem: GroupedProblem, side: int) -> GroupLayout | None:
        """The layout of an operand's scales, if it goes by the groups."""
        scheme, conventions = problem.pair[side].scheme, self.conventions
        layout = None
        if problem.along_k and conventions.k_layout:
            layout = GroupLayout(conventions.k_layout, -(-problem.ends // (scheme.block[1] or 1)))
        elif problem.grouping == BY_ENDS and conventions.row_layout and side == 0:
            layout = GroupLayout(conventions.row_layout, problem.ends)
        return layout if layout and layout.holds(scheme) else None

    def _sent(self, q: Quantized, problem: GroupedProblem, side: int) -> Quantized | Packed:
        return laid_out(q, self.layout_of(problem, side) or self.backend.declared.layout, self.padding, self.view)

    def request(self, problem: GroupedProblem) -> Reply:
        """Its value is an `Answer`."""
        a, groups, rows = problem.arranged(self.poisoned)
        operands = self._sent(a, problem, 0), self._sent(problem.b, problem, 1)
        ends = [groups.pop("ends")] if "ends" in groups else []
        reply = self.backend.request("grouped_mm", *operands, *ends, **groups, **problem.options)
        stack = (len(problem.sizes),) if problem.along_k else ()
        out = as_result(reply.value, (*stack, *a.shape[:-1], problem.b.shape[-2]), problem.out_dtype)
        return replace(reply, value=Answer(problem, out, rows))

    def __call__(self, problem: GroupedProblem) -> Answer:
        return self.request(problem).value

    def passes(self, problem: GroupedProblem) -> bool:
        """In the groups' own rows."""
        return not self(problem).own_wrong.any()


@dataclass(frozen=True)
class OneGroup(Multiplier):
    """A backend's grouped_mm as a scaled_mm, so that the cases and the diagnosis of that serve here too."""

    grouping: str = BY_ENDS

    def request(self, problem: Problem, rows: int = 1, columns: int = 1) -> Reply:
        run, (m, n, _) = Grouper(self.backend, self.padding, self.view), problem.shape
        multiple, along_k = run.conventions.multiple, self.grouping == ALONG_K
        n_multiple, k_multiple = multiples(self.backend.declared, problem.pair)
        m_multiple = {ALONG_K: n_multiple, BY_ENDS: multiple}.get(self.grouping, 1)
        k_multiple = lcm(k_multiple, multiple) if along_k else k_multiple
        sent = grown(problem, *map(lcm, (rows, columns, rows), (n_multiple, k_multiple, m_multiple)))
        b, size = (sent.b, sent.shape[2]) if along_k else (_stacked(sent.b), sent.shape[0])
        options = {name: value[None] if name == "bias" else value for name, value in sent.options.items()}
        reply = run.request(GroupedProblem("", "", "", sent.a, b, (size,), self.grouping, 0, multiple, options))
        return replace(reply, value=reply.value.own.reshape(sent.shape[:2])[:m, :n])


def _stacked(q: Quantized) -> Quantized:
    return replace(q, codes=q.codes[None], scales=q.scales if q.recipe.scheme.per_tensor else q.scales[None])


def is_grouped(call: Call) -> bool:
    """Or else it is a product as one group."""
    return isinstance(call.inputs["problem"], GroupedProblem)


class GroupedProducts(Products):
    """A case gives a "problem" and its "grouping", and perhaps a "view", a "padding" or "poisoned"."""

    def grouper(self, case: Call) -> Grouper:
        sending = self.multiplier(case)
        return Grouper(self.backend, sending.padding, sending.view, "poisoned" in case.inputs)

    def multiplier(self, case: Call) -> OneGroup:
        return OneGroup(self.backend, case.inputs.get("padding", 0), case.inputs.get("view"), case.inputs["grouping"])

    def reply(self, case: Call) -> Reply:
        return self.grouper(case).request(case.inputs["problem"]) if is_grouped(case) else super().reply(case)

    def advice(self, case: Call) -> str:
        if self.declared.constants.keys() & {"MULTIPLE_OF", "GROUP_MULTIPLE"}:
            return ""
        return ". If it takes only aligned sizes, say so: MULTIPLE_OF for N and K, GROUP_MULTIPLE for the groups"
