"""Faults that show only at one end of a range inside a dot-product unit."""

from collections.abc import Iterator

import numpy as np

from fpsim.golden.rows.dots.facts import DotFacts
from fpsim.harness.core.exhibits import number
from fpsim.harness.core.findings import Cause
from fpsim.harness.ops.tables import Marked

# A limit is named only if so large a share of the rows beyond it are wrong, and so large a share of all lie within it.
WRONG_BEYOND, RIGHT_WITHIN = 0.5, 0.25


def _is_a_limit(beyond: np.ndarray, wrong: np.ndarray, among: np.ndarray) -> bool:
    return bool(wrong[among & beyond].mean() >= WRONG_BEYOND and (~beyond[among]).mean() >= RIGHT_WITHIN)


def width_causes(facts: DotFacts, wrong: np.ndarray, usable: np.ndarray) -> Iterator[Marked]:
    """Limits are looked for among the `usable` rows, and account for every wrong row beyond them."""
    finite, left = ~facts.special, wrong.copy()
    for look in (_adder, _scale_sums):
        if found := look(facts, left, usable):
            cause, beyond = found
            yield cause, left & beyond & finite
            left, usable = left & ~beyond, usable & ~beyond


def _adder(facts: DotFacts, wrong: np.ndarray, usable: np.ndarray) -> Marked | None:
    among = usable & (facts.exponents == 0).all(axis=1) & facts.block_sums.any(axis=1)
    if not wrong[among].any():
        return None
    aligned = np.ldexp(facts.terms.sum(axis=1), -facts.exponents.max(axis=1))
    sizes = {"Sums of products": np.abs(facts.block_sums).max(axis=1), "Sums over all blocks": np.abs(aligned)}
    limits = []
    for what, size in sizes.items():
        least = size[among & wrong].min()
        if _is_a_limit(size >= least, wrong, among):
            sentence = (
                f"{what} go wrong from a size of {number(least)} up, and smaller ones are right under scales near 1"
            )
            cause = Cause("overflow", f"{sentence}, as when an adder is too narrow.", "adder-width")
            limits.append((wrong[among & (size >= least)].mean(), cause, size >= least))
    return max(limits, key=lambda limit: limit[0])[1:] if limits else None


def _scale_sums(facts: DotFacts, wrong: np.ndarray, usable: np.ndarray) -> Marked | None:
    lowest, highest = facts.exponents.min(axis=1), facts.exponents.max(axis=1)
    among = usable & (lowest == highest) & facts.block_sums.any(axis=1)
    failing = lowest[among & wrong].astype(float)
    if not failing.size or (failing == 0).any():
        return None
    ends = {"or less": failing[failing < 0].max(initial=-np.inf), "or more": failing[failing > 0].min(initial=np.inf)}
    beyond = (lowest <= ends["or less"]) | (highest >= ends["or more"])
    # An addend hides a term that is far under it, right or wrong.
    if not _is_a_limit(beyond, wrong, among & (wrong | (facts.c == 0))):
        return None
    where = ", or to ".join(f"{end:.0f} {side}" for side, end in ends.items() if np.isfinite(end))
    return Cause("scale-misapplied", f"Results go wrong where a block's two scale exponents add up to {where}."), beyond
