"""A maximum that is taken over the wrong elements."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from fpsim.blocks import block_amax
from fpsim.harness.core.exhibits import listed
from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses import Hypothesis
from fpsim.records import Scheme

# Leaving out chosen places explains any one scale, so each place must be seen to be missed this often.
MISSES_OF_A_PLACE = 4


def amax_windows(scheme: Scheme, missed: Sequence[np.ndarray], what: str) -> Iterator[Hypothesis]:
    """`missed` marks, in each tensor, the elements that are too large for their scale. A call is a float32 tensor."""

    def window(words: str, kept: partial) -> Hypothesis:
        sentence = f"{what} {words}."
        return Hypothesis(Cause("amax-window", sentence), lambda x: block_amax(np.where(kept(x), x, 0), scheme))

    yield window("the largest value, not the largest magnitude: an abs is missing", partial(np.less, 0))
    yield Hypothesis(
        Cause("amax-window", f"{what} the magnitude of the largest value: the abs comes after the maximum."),
        lambda x: np.abs(_signed_maximum(x, scheme)),
    )
    for axis, noun in ((-1, "columns"), (-2, "rows")):
        if scheme.block[axis] == 1 or any(mask.ndim < -axis for mask in missed):
            continue
        places = partial(_places, scheme.block[axis], axis)
        seen = np.concatenate([np.broadcast_to(places(mask), mask.shape)[mask] for mask in missed])
        if not seen.size:
            continue
        first, last, each = seen.min(), seen.max(), np.unique(seen)
        of_blocks = " of each block" if scheme.block[axis] else ""
        # In a long row few elements are large enough to show that they were missed.
        leaves_out = f"a maximum that leaves out {'the' if scheme.block[axis] else 'at least the'} {noun}"
        choices = {f"from {first} on": (first, np.inf), f"up to {last}": (0, last), f"{first} to {last}": (first, last)}
        if first == last:
            choices = {f"numbered {first}": (first, last)}
        for words, (low, high) in choices.items():
            if first < last or (low == high and (seen.size >= MISSES_OF_A_PLACE or not scheme.block[axis])):
                kept = partial(_outside, places, low, high)
                yield window(f"{leaves_out} {words}{of_blocks}", kept)
        if seen.size >= MISSES_OF_A_PLACE * each.size:
            kept = partial(_not_among, places, each)
            yield window(f"{leaves_out} {listed(map(str, each))}{of_blocks}", kept)


def larger_blocks(scheme: Scheme, what: str) -> Iterator[Hypothesis]:
    """A kernel for another block shape, whose scales are repeated to fill this one's."""
    for axis, noun in ((-1, "columns"), (-2, "rows")):
        if size := scheme.block[axis]:
            for factor in (2, 4, 8):
                sentence = f"{what} a maximum over {size * factor} {noun}, where a block has {size}."
                yield Hypothesis(Cause("amax-window", sentence), partial(_pooled_amax, scheme, axis, factor))


def _pooled_amax(scheme: Scheme, axis: int, factor: int, x: np.ndarray) -> np.ndarray:
    own = block_amax(x, scheme)
    if own.ndim < -axis or not own.size:
        return own
    count = own.shape[axis]
    return np.maximum.reduceat(own, np.arange(0, count, factor), axis).take(np.arange(count) // factor, axis)


def _signed_maximum(x: np.ndarray, scheme: Scheme) -> np.ndarray:
    """A block with no positive value has its least magnitude as its maximum."""
    positive = block_amax(np.maximum(x, 0), scheme)
    return np.where(positive > 0, positive, 1 / block_amax(1 / x, scheme))


def _places(size: int | None, axis: int, x: np.ndarray) -> np.ndarray:
    index = np.arange(x.shape[axis])
    return np.expand_dims(index % size if size else index, tuple(range(1, -axis)))


def _outside(places: partial, low: float, high: float, x: np.ndarray) -> np.ndarray:
    return (places(x) < low) | (places(x) > high)


def _not_among(places: partial, left_out: np.ndarray, x: np.ndarray) -> np.ndarray:
    return ~np.isin(places(x), left_out)
