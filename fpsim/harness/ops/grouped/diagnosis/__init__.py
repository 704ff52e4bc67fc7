"""Names the expert and the cause of a wrong grouped product, by taking features away until it is right."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fpsim.golden.grouped import GroupedProblem
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses.patterns import stride_cause
from fpsim.harness.ops.grouped.diagnosis import factors, places
from fpsim.harness.ops.grouped.source import Answer, Grouper, OneGroup
from fpsim.harness.ops.matmul import diagnosis as products
from fpsim.harness.ops.matmul.diagnosis.epilogue import directed_rounding


class Failure(NamedTuple):
    """A call that fails, and is right without its `stage`. It has none of the features that come before that."""

    stage: str
    run: Grouper
    problem: GroupedProblem


def _without(stage: str, run: Grouper, problem: GroupedProblem) -> tuple[Grouper, GroupedProblem]:
    """The same two objects, if they lack the feature."""
    if stage in problem.options:
        return run, problem.but(**{stage: None})
    if stage == "global_scale" and (scales := np.asarray(problem.b.global_scale)).ndim:
        return run, replace(problem, b=replace(problem.b, global_scale=np.array(scales[0])))
    if stage in ("view", "padding", "poisoned") and getattr(run, stage):
        return replace(run, **{stage: getattr(Grouper, stage)}), problem
    return run, problem


def simplified(run: Grouper, problem: GroupedProblem) -> Failure:
    for stage in ("view", "padding", "poisoned", "out_dtype", "bias", "alpha", "global_scale"):
        plainer, simpler = _without(stage, run, problem)
        with suppress(*NO_ANSWER):  # a backend may need the feature
            if (plainer is not run or simpler is not problem) and plainer.passes(simpler):
                return Failure(stage, run, problem)
            run, problem = plainer, simpler
    return Failure("groups", run, problem)


def diagnose(failure: Failure) -> Cause | None:
    """The first cause that the evidence supports, if any does."""
    with suppress(*NO_ANSWER):
        if (answer := failure.run(failure.problem)).own_wrong.any():
            return next(filter(None, _causes(failure.stage, failure.run, answer)), None)
    return None


def _causes(stage: str, run: Grouper, answer: Answer) -> Iterator[Cause | None]:
    problem = answer.problem
    expert = places.experts_of(problem, answer.own_wrong)[0]
    if stage == "view":
        yield stride_cause(str(run.view))
    if stage == "padding":
        yield Cause("padding", f"Expert {expert}'s outputs change when the scales' padding holds {run.padding:#04x}.")
    if stage == "poisoned":
        got = answer.values[answer.own_wrong][0]
        leak = f"they are right while those hold zeros, and become {got:g} when they hold NaN"
        yield Cause("padding", f"Rows in no group leak into expert {expert}'s outputs: {leak}.")
    if stage in factors.STAGES:
        yield factors.misused(stage, answer)
    if stage == "groups":
        yield places.wrong_columns(run, answer) if problem.along_k else places.wrong_weights(run, answer)
    if stage in ("groups", "out_dtype"):
        yield _alone(run, problem, expert)
    if stage == "out_dtype":
        yield directed_rounding(answer.values, problem.wide, problem.out_dtype)
        rounded = f"in {problem.out_dtype} it is not that result rounded once"
        yield Cause("epilogue", f"Expert {expert}'s result is right in float32, but {rounded}.")
    if stage == "groups":
        yield from places.misplacements(run, answer)


def _alone(run: Grouper, problem: GroupedProblem, expert: int) -> Cause | None:
    """A fault that has nothing to do with the other groups."""
    one, product = OneGroup(run.backend, grouping=problem.grouping), problem.alone(expert)
    if not problem.sizes[expert] or one.passes(product) or not (cause := products.diagnose(one, product)):
        return None
    return replace(cause, sentence=f"Expert {expert} is wrong as the only group too. {cause.sentence}")
