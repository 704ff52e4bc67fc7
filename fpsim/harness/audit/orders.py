"""Other orders that a matrix's scales may have been written in."""

from collections.abc import Iterator
from math import prod

import numpy as np

from fpsim.harness.audit.matrix import Matrix
from fpsim.records.layouts import ROW_MAJOR, SWIZZLED, scale_layouts


def other_orders(matrix: Matrix) -> Iterator[tuple[str, str, np.ndarray]]:
    """For each order that fills the same tensor: the cause, what to call it, and the scales as read in that order."""
    shape, stored = matrix.scales.shape, matrix.layer.stored_scales(matrix.expert).ravel()
    seen = [matrix.scales]
    for layout in scale_layouts().values():
        if not layout.holds(matrix.scheme) or layout.holds_exponents:
            continue
        needed = layout.shape(shape)
        if prod(needed) != stored.size and layout != ROW_MAJOR:
            continue
        scales = layout.load(stored[: prod(needed)].reshape(needed), shape)
        if not any(np.array_equal(scales, other) for other in seen):
            seen.append(scales)
            yield "swizzled" if layout == SWIZZLED else "scale-order", layout.words, scales
