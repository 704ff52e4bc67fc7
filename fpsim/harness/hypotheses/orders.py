"""Right scales and codes in the wrong places. Each scale layout adds two orders by itself."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np

from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses import Hypothesis
from fpsim.records.layouts import ROW_MAJOR, ScaleLayout, scale_layouts

Rearrange = Callable[[np.ndarray], np.ndarray]

# A few scales may differ by a rounding of their own, and the order is still plain.
NEARLY_ALL = 0.97
SAMPLED_SCALES = 512


def swapped_pairs(array: np.ndarray) -> np.ndarray:
    even = array.shape[-1] // 2 * 2
    return array[..., np.concatenate([np.arange(even) ^ 1, np.arange(even, array.shape[-1])])]


def split_halves(array: np.ndarray) -> np.ndarray:
    """Elements j and j + 16 of each 32 become neighbours, as they share a byte in ggml's blocks."""
    whole = array.shape[-1] // 32 * 32
    return array[..., np.append(np.arange(whole).reshape(-1, 2, 16).swapaxes(1, 2), np.arange(whole, array.shape[-1]))]


def joined_halves(array: np.ndarray) -> np.ndarray:
    """The inverse of `split_halves`."""
    return array[..., np.argsort(split_halves(np.arange(array.shape[-1])))]


def nibble_orders(predict: Callable[..., Any]) -> Iterator[Hypothesis]:
    """`predict(rearrange, call)` moves the FP4 codes along their last axis."""
    swapped = "Adjacent elements are exchanged: the even element is in the high nibble, not the low one."
    halves = "Each block has the right codes in another order: a byte holds elements j and j + 16, not adjacent ones."
    for sentence, rearrange in ((swapped, swapped_pairs), (halves, split_halves), (halves, joined_halves)):
        yield Hypothesis(Cause("nibble-order", sentence), partial(predict, rearrange))


def _stored_as(layout: ScaleLayout, scales: np.ndarray) -> np.ndarray:
    return layout.store(scales).ravel()[: scales.size]


def _loaded_as(layout: ScaleLayout, scales: np.ndarray) -> np.ndarray:
    shape = layout.shape(scales.shape)
    return layout.load(np.pad(scales.ravel(), (0, prod(shape) - scales.size)).reshape(shape), scales.shape)


def _matrix_orders() -> Iterator[tuple[str, Rearrange]]:
    yield "the scale matrix is transposed", np.transpose
    yield "the scale matrix is taken to be column-major", lambda scales: scales.reshape(scales.shape[::-1]).T
    for layout in scale_layouts().values():
        if layout != ROW_MAJOR:
            words = f"the {layout.words} order and the row-major one are confused"
            yield from ((words, partial(moved, layout)) for moved in (_stored_as, _loaded_as))
    for step, side in ((1, "before"), (-1, "after")):
        yield f"each block has the scale of the block {side} it", partial(np.roll, shift=step)
        yield f"each block has the scale of the block {side} it in its row", partial(np.roll, shift=step, axis=1)
        yield f"each row has the scales of the row {side} it", partial(np.roll, shift=step, axis=0)
    yield "the rows of scales are in reverse order", partial(np.flip, axis=0)
    yield "the scales of each row are in reverse order", partial(np.flip, axis=1)
    yield "neighbouring blocks exchange their scales", swapped_pairs
    yield "every row has the scales of the first", lambda scales: np.broadcast_to(scales[:1], scales.shape)


def scale_orders(start: str, predict: Callable[..., Any] | None = None) -> Iterator[Hypothesis]:
    """`start` begins the sentence. `predict(rearrange, call)` moves the scales; by default a call is the scales."""

    def on_any_shape(rearrange: Rearrange, scales: np.ndarray) -> np.ndarray:
        return rearrange(scales.reshape(-1, scales.shape[-1] if scales.ndim else 1)).reshape(scales.shape)

    for words, on_matrix in _matrix_orders():
        rearrange = partial(on_any_shape, on_matrix)
        yield Hypothesis(
            Cause("scale-index", f"{start}: {words}."), partial(predict, rearrange) if predict else rearrange
        )


def misplaced_scales(
    start: str, got: np.ndarray, right: np.ndarray, slack: float, *, in_any_order: bool = True
) -> Cause | None:
    """For scales that are the right ones, to within `slack`, in another order: any, or else only a known one."""

    def share_equal(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.abs(one - other) <= slack * other

    moved = ~share_equal(got, right)
    if got.size < 2 or not moved.any():
        return None
    for hypothesis in scale_orders(start):
        fitting = share_equal(got, hypothesis.predict(right))
        if fitting.mean() > NEARLY_ALL and fitting[moved].mean() > NEARLY_ALL:
            return hypothesis.cause
    if not in_any_order:
        return None
    strays, ordered = got[moved][:SAMPLED_SCALES], np.sort(right, axis=None)
    above = np.searchsorted(ordered, strays).clip(0, ordered.size - 1)
    known = share_equal(strays, ordered[above]) | share_equal(strays, ordered[above - 1])
    # Coarse scales are found in other blocks whatever is wrong with them, but a shuffle errs both ways.
    if np.unique((got > right)[moved & (got != 0)]).size < 2:
        return None
    if strays.any() and (known | (strays == 0)).mean() > NEARLY_ALL:  # zero: a layout's padding
        return Cause("scale-index", f"{start}: blocks get scales that belong to other blocks.")
    return None
