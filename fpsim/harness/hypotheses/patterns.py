"""Patterns in where and by how much answers are wrong, which mean the same in every operation."""

from collections.abc import Iterable, Sequence

import numpy as np

from fpsim.harness.core.exhibits import first_place
from fpsim.harness.core.findings import Cause
from fpsim.records import Scheme

# The relative error of a step that is taken in bfloat16, the narrowest type that kernels compute in.
LOW_BITS = 2.0**-7
# The narrowest index type in use is a signed 16-bit one.
LEAST_INDEX_BITS = 15
# A block or a row that straddles an index's limit goes wrong from its start.
LONGEST_STRADDLE = 1024
# Within this factor of a limit of range, rounding decides which values are lost.
BLURRED_EDGE = 2
# Of the ratios, the share that must agree: the rest may be elements that saturate or round to zero.
MOST = 0.9

HISTORY = Cause("state", "The result depends on earlier calls: a fresh process gives other bits for the same input.")
SHARED_BY_EXPERTS = Cause(
    "scale-shared",
    "Experts are right under equal global scales and wrong under unequal ones, as if one served all.",
)


def levelled(global_scales: np.ndarray | None) -> np.ndarray:
    """The first expert's scale for them all."""
    return np.full_like(np.asarray(global_scales), np.asarray(global_scales).flat[0])


def constant_ratio(ratios: np.ndarray, tolerance: float) -> float | None:
    """The one value that nearly all the finite, non-zero ratios share, if it is not 1."""
    ratios = ratios[np.isfinite(ratios) & (ratios != 0)]
    if ratios.size < 4:
        return None
    middle = float(np.median(ratios))
    shared = np.mean(np.abs(ratios / middle - 1) <= tolerance) >= MOST if middle else False
    return middle if shared and abs(middle - 1) > tolerance else None


def is_power_of_two(values: np.ndarray | float) -> np.ndarray:
    return np.asarray(np.frexp(values)[0] == 0.5)


def distance(x: np.ndarray, points: np.ndarray) -> np.ndarray:
    """From each magnitude to the nearest of the sorted `points`, relatively."""
    above = np.searchsorted(points, np.abs(x)).clip(1, points.size - 1)
    return np.minimum(*(np.abs(np.abs(x) / points[side] - 1) for side in (above - 1, above)))


def goes_by_size(sizes: np.ndarray, lost: np.ndarray, wrong: np.ndarray | None = None) -> bool:
    """Whether what is lost lies at an end of the range: all beyond it is wrong, and some of the rest is right."""
    wrong = lost if wrong is None else wrong
    if not lost.any() or wrong.all():
        return False
    below, above = sizes <= sizes[lost].max() / BLURRED_EDGE, sizes >= sizes[lost].min() * BLURRED_EDGE
    right = sizes[~wrong]
    return bool(
        (wrong[below].all() and right.max() > sizes[lost].max())
        or (wrong[above].all() and right.min() < sizes[lost].min())
    )


def wrapped_offset(masks: Sequence[np.ndarray], right_sizes: Iterable[int] = ()) -> Cause | None:
    """Every failing tensor is right up to the same large power of two, and no tensor that is right is larger."""
    firsts = np.array([np.argmax(mask) for mask in masks])
    bits = round(np.log2(max(firsts.min(), 1)))
    if max(right_sizes, default=0) > 2**bits + LONGEST_STRADDLE:
        return None
    if bits >= LEAST_INDEX_BITS and (np.abs(firsts - 2**bits) < LONGEST_STRADDLE).all():
        return Cause("index-overflow", f"Results go wrong from flat offset 2^{bits} on, as when an index overflows.")
    return None


def ragged_cause(scheme: Scheme, wrong: np.ndarray) -> Cause:
    block = "x".join(str(size) for size in scheme.block)
    return Cause(
        "ragged",
        f"A shape that is not whole {block} blocks goes wrong, from index {list(first_place(wrong))} of "
        f"{list(wrong.shape)}; the same data filled out with zeros is right.",
    )


def stride_cause(view: str) -> Cause:
    return Cause("stride", f"A {view} view gives other results than its contiguous copy.")
