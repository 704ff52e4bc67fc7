"""The one record of a call, whether it was made on a live function or read from rows or a dump."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from fpsim.harness.core.severity import SEVERITIES

# The tag of calls that come in any number, such as a user's tensors or a stream of random rows.
BULK = "bulk"
# The tag of calls at the sizes of real models.
LARGE = "large"
# A call with none of these tags is plain: any user would make it.
_SPECIAL = {
    *(BULK, LARGE, "edge", "conventions", "given", "epilogue"),
    *("ragged", "padding", "stride", "state", "zero-amax", "overflow"),
}


@dataclass(eq=False)
class Call:
    """Until a source fills in its `outputs`, a call is a case to be asked.

    `tags` are facts about the case, such as "ragged"; nothing is ever read out of its name. `expected` holds answers
    that are known in advance. `twin` is another call whose answer this one's must follow, as a view's follows its
    copy's. An operation may add a subclass that says what its fields mean.
    """

    case: str
    inputs: dict[str, Any]
    tags: frozenset[str] = frozenset()
    expected: dict[str, Any] = field(default_factory=dict)
    twin: "Call | None" = None
    outputs: dict[str, Any] = field(default_factory=dict)
    side_effect: str | None = None

    @classmethod
    def answering(cls, case: "Call", outputs: dict[str, Any], side_effect: str | None = None, **own: Any) -> Self:
        asked = {part.name: getattr(case, part.name) for part in fields(Call)}
        asked.update(outputs=outputs, side_effect=side_effect)
        return cls(**asked, **own)

    def but(self, **inputs: Any) -> Self:
        """The case with other inputs, to be asked anew."""
        return replace(self, inputs=self.inputs | inputs, expected={}, twin=None, outputs={})

    @property
    def is_plain(self) -> bool:
        return not self.tags & _SPECIAL

    @property
    def size(self) -> int:
        return sum(getattr(value, "size", 0) for value in self.inputs.values())


C = TypeVar("C", bound=Call)
Answer_co = TypeVar("Answer_co", bound=Call, covariant=True)


def tags(*names: str | None, **conditions: object) -> frozenset[str]:
    """The names, and those of the conditions that hold."""
    return frozenset([*filter(None, names), *(name for name, holds in conditions.items() if holds)])


@dataclass(eq=False)
class Violation(Generic[C]):
    """A law that a call breaks. `wrong` marks the elements; with no axes, it puts the whole answer in doubt."""

    law: str
    call: C
    wrong: np.ndarray = field(default_factory=lambda: np.array(True))
    detail: str = ""
    severity: str = ""  # set by the judge, before it explains

    @property
    def rank(self) -> tuple[int, bool]:
        """The worst come first, and among those the plain ones."""
        return SEVERITIES.index(self.severity), not self.call.is_plain


class Rerun(Protocol[Answer_co]):
    """A source that can be asked again, for the experiments of a diagnosis."""

    def __call__(self, case: Call) -> Answer_co: ...

    def afresh(self, case: Call, differs: Callable[[Answer_co], bool]) -> Answer_co | None:
        """The answer of a freshly started backend, if that `differs` from the one in hand."""
