"""Causes, and the findings that report them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fpsim.harness.core.calls import Violation
from fpsim.harness.core.exhibits import Example, Exhibit, extent, first_place, mismatch_map
from fpsim.harness.core.severity import EDGE, MAJOR, SEVERITIES

FAULT_CLASSES = (
    *("rounding", "double-rounding", "subnormal", "overflow", "special-value", "wrong-format"),
    *("zero-amax", "zero-collapse", "e8m0-rule", "e8m0-decode", "unrounded-scale"),
    *("scale-dropped", "scale-misapplied", "scale-shared", "amax-window", "operation-order"),
    *("nibble-order", "scale-index", "padding", "stride", "ragged", "index-overflow", "out-of-bounds", "race"),
    "wrong-group",
    *("epsilon", "normalization", "residual", "clamp", "activation", "rounding-chain"),
    *("accumulator", "epilogue", "unwritten", "stochastic", "gradient", "rank-scale", "state"),
    *("flags", "unclassified"),
)


@dataclass(frozen=True)
class Cause:
    """`topic` is the property of the specification that it breaks, where the class covers several.

    `severity` is what the cause must do to ordinary input, though the failing calls may show less.
    """

    fault: str
    sentence: str
    topic: str = ""
    severity: str = EDGE


def unclassified(observation: str) -> Cause:
    return Cause("unclassified", f"{observation}, in a pattern that fits no known fault.")


@dataclass
class Finding:
    """One cause. `count` of `total` elements are wrong in `case`, the first at `place`; `cases` are all that show it.

    `input`, `got` and `expected` are the smallest example found. `touches` are the laws that it breaks and the tags
    of the calls that show it: there, no other property can be judged. `trigger` is what the failing calls have in
    common, and `lesser_cases` are those of `cases` that are less severe, or special where others are everyday.
    """

    fault: str
    sentence: str
    case: str
    input: Exhibit
    got: Exhibit
    expected: Exhibit
    count: int = 1
    total: int = 1
    place: list[int] = field(default_factory=list)
    cases: list[str] = field(default_factory=list)
    mismatch_map: list[str] = field(default_factory=list)
    severity: str = MAJOR
    trigger: str = ""
    lesser_cases: list[str] = field(default_factory=list)
    topic: str = ""
    touches: list[str] = field(default_factory=list)
    backend: str = ""
    operation: str = ""
    subject: str = ""
    replay: str = ""
    excused: str | None = None

    def counts(self, fail_on: str) -> bool:
        """Whether it fails a run."""
        return not self.excused and SEVERITIES.index(self.severity) <= SEVERITIES.index(fail_on)


def finding(cause: Cause, violations: Sequence[Violation], example: Example, **ranking: Any) -> Finding:
    """The first violation gives the case, the count and the place."""
    first = violations[0]
    alike = [v.wrong for v in violations if v.call is first.call and v.wrong.shape == first.wrong.shape]
    wrong = np.asarray(np.logical_or.reduce(alike))
    where = f" The wrong elements lie in {extent(wrong)}." if cause.fault == "unclassified" and wrong.ndim else ""
    return Finding(
        cause.fault,
        cause.sentence + where,
        first.call.case,
        example.input,
        example.got,
        example.expected,
        count=int(wrong.sum()),
        total=wrong.size,
        place=list(first_place(wrong)),
        cases=list(dict.fromkeys(violation.call.case for violation in violations)),
        mismatch_map=mismatch_map(wrong) if wrong.ndim else [],
        topic=cause.topic or cause.fault,
        touches=sorted({name for violation in violations for name in (violation.law, *violation.call.tags)}),
        **ranking,
    )
