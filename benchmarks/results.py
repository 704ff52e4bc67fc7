"""What a benchmark declares, and the comparison of all who ran one operation on one input."""

from collections.abc import Iterable
from dataclasses import dataclass

# `who` is one of these, or the name of a peer.
OURS, LIMIT = "ours", "memory limit"


@dataclass(frozen=True)
class Target:
    """Our speed must be `peer` times that of the peer `against` (by default the fastest), and `limit` of the limit."""

    peer: float | None = None
    against: str | None = None
    limit: float | None = None
    either: bool = False  # one of the two is enough
    seconds: float | None = None  # the longest that a call may take

    def __str__(self) -> str:
        parts = [
            self.peer and f"{self.peer:g}x {self.against or 'fastest peer'}",
            self.limit and f"{self.limit:.0%} of limit",
            self.seconds and (f"under {self.seconds:g} s" if self.seconds >= 1 else f"under {self.seconds * 1e6:g} µs"),
        ]
        return (" or " if self.either else " and ").join(part for part in parts if part)


@dataclass(frozen=True)
class Measurement:
    device: str
    operation: str
    case: str
    who: str
    work: float
    unit: str
    target: Target | None
    seconds: float  # the median
    quartiles: tuple[float, float]
    rounds: int


@dataclass(frozen=True)
class Comparison:
    ours: Measurement
    others: dict[str, Measurement]

    def ratio(self, who: str | None) -> float | None:
        """Our speed over another's; None if they did not run."""
        return self.others[who].seconds / self.ours.seconds if who in self.others else None

    def spread(self, who: str) -> tuple[float, float]:
        """The ratio of their fast quartile to our slow one, and of their slow one to our fast one."""
        (our_low, our_high), (low, high) = self.ours.quartiles, self.others[who].quartiles
        return low / our_high, high / our_low

    @property
    def shown_peer(self) -> str | None:
        """The one that the target names, if it ran; otherwise the fastest."""
        named = self.ours.target and self.ours.target.against
        return named if named and self.ratio(named) else self.fastest_peer

    @property
    def fastest_peer(self) -> str | None:
        return min((who for who in self.others if who != LIMIT), key=lambda who: self.others[who].seconds, default=None)

    @property
    def verdict(self) -> str:
        if (target := self.ours.target) is None:
            return ""
        goals = [
            (target.peer, self.ratio(target.against or self.fastest_peer)),
            (target.limit, self.ratio(LIMIT)),
            (target.seconds and 1, (target.seconds or 0) / self.ours.seconds),
        ]
        outcomes = {None if reached is None else reached >= needed for needed, reached in goals if needed}
        if outcomes == {True} or (target.either and True in outcomes):
            return "met"
        return "missed" if outcomes == {False} or (not target.either and False in outcomes) else "not measured"


def compare(measurements: Iterable[Measurement]) -> list[Comparison]:
    groups: dict[tuple[str, str, str], dict[str, Measurement]] = {}
    for each in measurements:
        groups.setdefault((each.device, each.operation, each.case), {})[each.who] = each
    return [Comparison(group.pop(OURS), group) for group in groups.values() if OURS in group]
