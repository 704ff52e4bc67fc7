"""The judge of grouped_mm. Calls of one group are left to that of scaled_mm."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from fpsim.harness.core.bits import values_of
from fpsim.harness.core.calls import LARGE, Call, Violation
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.exhibits import Example, extent, first_place, listed, shown
from fpsim.harness.core.findings import Cause, unclassified
from fpsim.harness.core.judges import BFLOAT16_STEP, SHOWN_ELEMENTS, Explained, by_class
from fpsim.harness.core.results import Result
from fpsim.harness.core.severity import MAJOR, MINOR
from fpsim.harness.hypotheses.patterns import HISTORY
from fpsim.harness.hypotheses.triggers import only_some
from fpsim.harness.ops.grouped.conventions import Conventions
from fpsim.harness.ops.grouped.diagnosis import diagnose, simplified
from fpsim.harness.ops.grouped.diagnosis.places import experts_of
from fpsim.harness.ops.grouped.source import Answer, GroupedProducts, is_grouped
from fpsim.harness.ops.matmul.judge import MOST_DIAGNOSES, ProductJudge
from fpsim.harness.ops.matmul.source import declared_bits
from fpsim.harness.sources.declarations import Declarations
from fpsim.records.groups import ALONG_K, BY_ENDS, BY_ROWS, MASKED

_WORDS = {BY_ENDS: "groups by ends", BY_ROWS: "groups by rows", MASKED: "masked groups", ALONG_K: "groups along K"}
SPARE_ROWS, EMPTY_GROUPS, GROUPS = "spare-rows", "empty-groups", "product"


class GroupedJudge(ProductJudge):
    """The output of a call of several groups is an `Answer`."""

    def __init__(self, result: Result, declared: Declarations) -> None:
        super().__init__(result, declared_bits(declared))
        self.zeroed = Conventions.of(declared).zeroed

    def broken_by(self, call: Call) -> list[Violation[Call]]:
        if not is_grouped(call):
            return super().broken_by(call)
        answer: Answer = call.outputs["out"]
        if not (wrong := answer.wrong(self.zeroed)).any():
            return []
        if not set(experts_of(answer.problem, answer.own_wrong)).isdisjoint(answer.problem.active):
            return [Violation(GROUPS, call, answer.placed(answer.own_wrong))]
        return [Violation(EMPTY_GROUPS if answer.problem.along_k else SPARE_ROWS, call, wrong)]

    def coverage(self, call: Call) -> dict[str, Any]:
        problem, grouping = call.inputs["problem"], _WORDS[call.inputs["grouping"]]
        if not is_grouped(call):
            return {"options": [grouping, f"{problem.out_dtype} output"]}
        sizes = {"experts": len(problem.sizes), "M": problem.a.shape[0], "N": problem.b.shape[-2]}
        options = [grouping, f"{problem.out_dtype} output", *sorted(problem.options.keys() - {"out_dtype"})]
        options += ["a global scale for each expert"] if np.ndim(problem.b.global_scale) else []
        options += ["dirty padding"] if call.inputs.keys() & {"padding", "poisoned"} else []
        return sizes | {"K": problem.a.shape[1], "options": options}

    def explain(self, violations: list[Violation[Call]], rerun: Any) -> Iterable[Explained]:
        kinds = defaultdict(list)
        for violation in violations:
            kinds[violation.law if is_grouped(violation.call) else None].append(violation)
        # What was never written may differ from call to call, so these are told from the answers in hand.
        unwritten = [(_not_zeroed(kinds[law][0]), kinds[law]) for law in (SPARE_ROWS, EMPTY_GROUPS) if kinds[law]]
        if kinds[GROUPS] and rerun.afresh(kinds[GROUPS][0].call, lambda fresh: not self.broken_by(fresh)):
            return [(HISTORY, kinds[GROUPS] + kinds[None]), *unwritten]
        explained = list(self._by_stage(kinds[GROUPS], rerun))
        for cause, alone in super().explain(kinds[None], rerun) if kinds[None] else ():
            # One group shows a fault of grouping only obliquely.
            oblique = cause.fault in ("unwritten", "unclassified")
            explained.append((explained[0][0] if explained and oblique else cause, alone))
        named = [entry for entry in explained if entry[0].fault != "unclassified"]
        return by_class([*named, *(entry for entry in explained if entry not in named), *unwritten])

    @staticmethod
    def _by_stage(violations: list[Violation[Call]], rerun: GroupedProducts) -> Iterator[Explained]:
        """Faults that need different features are different bugs. Each is told from the first failure that can."""
        stages = defaultdict(list)
        for violation in sorted(violations, key=lambda violation: LARGE in violation.call.tags):
            failure = simplified(rerun.grouper(violation.call), violation.call.inputs["problem"])
            stages[failure.stage].append((violation, failure))
        for entries in stages.values():
            group = [violation for violation, _ in entries]
            for violation, failure in entries[:MOST_DIAGNOSES]:
                if cause := diagnose(failure):
                    yield cause, [violation, *(other for other in group if other is not violation)]
                    break
            else:
                yield unclassified(f"The product is wrong for {_wrong_experts(group[0].call.outputs['out'])}"), group

    def severity(self, violation: Violation[Call]) -> str:
        if not is_grouped(violation.call):
            return super().severity(violation)
        answer = violation.call.outputs["out"]
        slight = np.isclose(answer.values, answer.problem.wide, rtol=BFLOAT16_STEP, atol=0)
        return MINOR if violation.law == GROUPS and slight.all() else MAJOR

    def trigger(self, violations: list[Violation[Call]], rerun: Any) -> Iterator[str]:
        failing = [violation.call for violation in violations]
        yield from only_some(failing, self.calls, lambda call: _WORDS[call.inputs["grouping"]])
        if not is_grouped(failing[0]):
            yield from super().trigger(violations, rerun)
        elif violations[0].law == GROUPS and 0 in (problem := failing[0].inputs["problem"]).sizes:
            with suppress(*NO_ANSWER):
                if rerun.grouper(failing[0]).passes(problem.without_empty_groups()):
                    yield "right once the empty groups are taken out"

    def example(self, cause: Cause, violation: Violation[Call], rerun: Any) -> Example:
        if not is_grouped(violation.call):
            return super().example(cause, violation, rerun)
        answer: Answer = violation.call.outputs["out"]
        problem, sizes = answer.problem, " ".join(map(str, answer.problem.sizes[:SHOWN_ELEMENTS]))
        given: dict[str, Any] = {
            "shape": f"a {list(answer.problem.arranged().a.shape)}, b {list(problem.b.shape)}",
            _WORDS[problem.grouping]: f"sizes {sizes}{' ...' if len(problem.sizes) > SHOWN_ELEMENTS else ''}",
        }
        if answer.own_wrong.any():
            given["wrong"] = _wrong_experts(answer)
        for name, value in (("alpha", problem.options.get("alpha")), ("b_global_scale", problem.b.global_scale)):
            given |= {name: shown(value[:SHOWN_ELEMENTS])} if value is not None and np.ndim(value) else {}
        if not violation.wrong.ndim:
            return Example(given)
        place = first_place(violation.wrong)
        return Example(given, *({"out": shown(out[place])} for out in (answer.out, answer.placed(problem.expected))))


def _wrong_experts(answer: Answer) -> str:
    experts = experts_of(answer.problem, answer.own_wrong)
    return f"{'expert' if len(experts) == 1 else 'experts'} {listed(map(str, experts))}"


def _not_zeroed(violation: Violation[Call]) -> Cause:
    answer: Answer = violation.call.outputs["out"]
    held = values_of(answer.out)[violation.wrong][0]
    if violation.law == EMPTY_GROUPS:
        expert, due = first_place(violation.wrong)[0], "its bias" if "bias" in answer.problem.options else "zeros"
        return Cause("unwritten", f"Expert {expert}'s group is empty, and it gives {held:g}, not {due}.", EMPTY_GROUPS)
    return Cause(
        "unwritten",
        f"Rows in no group are not zeroed: the outputs in {extent(violation.wrong)} hold values such as {held:g}. "
        'If no caller reads them, declare SPARE_ROWS = "unwritten".',
        SPARE_ROWS,
    )
