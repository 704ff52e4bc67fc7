"""What the audit of a part of a model gives. It is plain data, so that other hosts can send it."""

from dataclasses import dataclass, field, replace
from typing import Any

from fpsim.checkpoints.flaws import Flaw


@dataclass
class Evidence:
    """`remarks` and `unchecked` map a sentence to the tensors that it is about, and `layers` has each one's figures."""

    flaws: list[Flaw] = field(default_factory=list)
    remarks: dict[str, list[str]] = field(default_factory=dict)
    unchecked: dict[str, list[str]] = field(default_factory=dict)
    layers: list[dict[str, Any]] = field(default_factory=list)

    def remark(self, sentence: str, name: str) -> None:
        self.remarks.setdefault(sentence, []).append(name)

    def decline(self, reason: str, name: str) -> None:
        self.unchecked.setdefault(reason, []).append(name)

    def absorb(self, other: "Evidence") -> None:
        self.flaws += other.flaws
        self.layers += other.layers
        for own, theirs in ((self.remarks, other.remarks), (self.unchecked, other.unchecked)):
            for sentence, names in theirs.items():
                own.setdefault(sentence, []).extend(names)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Evidence":
        return replace(cls(**record), flaws=[Flaw(*flaw) for flaw in record["flaws"]])
