"""A cause, and the evidence that several operations read in the same way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.harness.check import Check
from fpsim.harness.faults import Fault, catalogue
from fpsim.records import Scheme, packing


@dataclass(frozen=True)
class Cause:
    fault: str
    sentence: str


def unclassified(what: str) -> Cause:
    return Cause("unclassified", f"{what}, in a pattern that fits no known fault.")


def corroborated(check: Check, cause: Cause, reproduces: Callable[[Fault], bool]) -> Cause:
    """`cause`, unless catalogued faults of one other class give the backend's very bits, which is stronger evidence."""
    if not check.settings.catalogue:
        return cause
    known = [f for f in catalogue() if f.operation == check.result.operation and not f.withheld and reproduces(f)]
    classes = {fault.fault for fault in known}
    return Cause(known[0].fault, known[0].sentence) if len(classes) == 1 and cause.fault not in classes else cause


def quietly(attempt: Callable[[], Any]) -> bool:
    """Whether a trial of a catalogued fault comes out true. One that does not apply to the subject just raises."""
    try:
        with np.errstate(all="ignore"):
            return bool(attempt())
    except Exception:
        return False


def constant_ratio(ratios: np.ndarray, tolerance: float) -> float | None:
    """The one value that nearly all the finite, non-zero ratios share, if it is not 1."""
    ratios = ratios[np.isfinite(ratios) & (ratios != 0)]
    if ratios.size < 4:
        return None
    middle = float(np.median(ratios))
    shared = np.mean(np.abs(ratios / middle - 1) <= tolerance) >= 0.9 if middle else False
    return middle if shared and abs(middle - 1) > tolerance else None


def wrapped_offset(masks: Sequence[np.ndarray]) -> Cause | None:
    """Every failing tensor is right up to the same large power of two."""
    firsts = np.array([np.argmax(mask) for mask in masks])
    bits = round(np.log2(max(firsts.min(), 1)))
    # A block or a row that straddles the limit goes wrong from its start.
    if bits >= 15 and (np.abs(firsts - 2**bits) < 1024).all():
        return Cause("index-overflow", f"Results go wrong from flat offset 2^{bits} on: an index overflows.")
    return None


def swapped_pairs(array: np.ndarray) -> np.ndarray:
    even = array.shape[-1] // 2 * 2
    order = np.concatenate([np.arange(even) ^ 1, np.arange(even, array.shape[-1])])
    return array[..., order]


def ragged_cause(scheme: Scheme, shape: tuple[int, ...], wrong: np.ndarray) -> Cause:
    first = [int(index) for index in np.unravel_index(wrong.argmax(), shape)]
    block = "x".join(str(size) for size in scheme.block)
    sentence = f"A shape that is not whole {block} blocks goes wrong, from index {first} of {list(shape)}"
    return Cause("ragged", f"{sentence}; the same data filled out with zeros is right.")


def scale_order(got: np.ndarray, due: np.ndarray, same: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> str | None:
    """How a matrix of scales has been rearranged, in words; None if its values are not the due ones at all."""
    if got.ndim == 0 or got.size < 2:
        return None
    rows = due.reshape(-1, due.shape[-1])
    flat, tiles = rows.ravel(), int(np.prod(packing.swizzled_shape(rows.shape)))
    orders = {
        "the scale matrix is transposed": lambda: rows.T.ravel(),
        "the scale matrix is read as if it were column-major": lambda: flat.reshape(rows.shape[::-1]).T,
        "the 128x4 swizzle is applied where row-major order is due": lambda: packing.swizzle(rows)[: flat.size],
        "row-major scales stand where the 128x4 swizzle is due": lambda: packing.unswizzle(
            np.pad(flat, (0, tiles - flat.size)), rows.shape
        ),
        "each block has its neighbour's scale": lambda: np.roll(flat, 1),
        "each block has the next block's scale": lambda: np.roll(flat, -1),
    }
    for words, order in orders.items():
        if same(got.ravel(), order().ravel()).mean() > 0.97:
            return words
    moved = got.ravel()[~same(got.ravel(), flat)][:512]
    ordered = np.append(np.sort(flat), 0)  # zero: the swizzle's padding
    at = np.searchsorted(ordered[:-1], moved)
    found = same(moved, ordered[at]) | same(moved, ordered[at - 1]) | (moved == 0)
    return "blocks get scales that belong to other blocks" if moved.any() and found.mean() > 0.97 else None
