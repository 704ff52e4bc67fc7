"""One matrix of a layer, decoded by table. The audit measures sizes and errors, so the last bit does not matter."""

from collections.abc import Iterator
from functools import cache, cached_property

import numpy as np

from fpsim.checkpoints.layers import Layer
from fpsim.codec import code_values
from fpsim.records import Format

BAND = 1 << 19  # elements worked on at once, which stay in a core's cache
SAMPLE_ROWS = 128


@cache
def _byte_values(element: Format) -> np.ndarray:
    """For FP4, each item is a pair of float32."""
    values, codes = code_values(element), np.arange(256)
    if element.bits == 8:
        return values
    return np.stack([values[codes & 0xF], values[codes >> 4]], axis=1).view(np.uint64).ravel()


class Matrix:
    """A layer's weight, or one expert's of a stack."""

    def __init__(self, layer: Layer, expert: int) -> None:
        self.layer, self.expert, self.scheme = layer, expert, layer.recipe.scheme
        self.name = f"{layer.name}[{expert}]" if layer.stacked else layer.name
        self.rows, self.columns = self.shape = layer.shape[-2], layer.shape[-1]
        self.height, self.width = self.scheme.block[0] or self.rows, self.scheme.block[1] or self.columns
        self.per_byte = 8 // self.scheme.element.bits

    @cached_property
    def scales(self) -> np.ndarray:
        """As stored, but row-major and with two axes."""
        return self.layer.read_scales(self.expert).reshape(-(-self.rows // self.height), -1)

    @cached_property
    def global_scale(self) -> float | None:
        stored = self.layer.read_global()
        return None if stored is None else float(stored[self.expert] if stored.ndim else stored)

    @cached_property
    def multiplier(self) -> float:
        if self.global_scale is None:
            return 1.0
        return float(1 / np.float64(self.global_scale)) if self.layer.recipe.global_divides else self.global_scale

    def bands(self, elements: int = BAND) -> Iterator[slice]:
        step = max(1, elements // self.columns)
        return (slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def rows_around(self, row: int, elements: int) -> slice:
        """About so many elements, in whole tiles."""
        tile = self.height if self.scheme.tiled else 1
        count = max(min(max(elements // self.columns, 16), SAMPLE_ROWS) // tile, 1) * tile
        start = row // count * count
        return slice(start, min(start + count, self.rows))

    def codes(self, rows: slice) -> np.ndarray:
        return self.layer.read_codes(self.expert, rows)

    def elements(self, codes: np.ndarray) -> np.ndarray:
        return _byte_values(self.scheme.element).take(codes).view(np.float32)

    def scale_values(self, scales: np.ndarray) -> np.ndarray:
        return scales if self.scheme.scale_format is None else code_values(self.scheme.scale_format).take(scales)

    def by_row(self, scales: np.ndarray, rows: slice) -> np.ndarray:
        """The values of the scales that each of these rows lies under."""
        return self.scale_values(scales[np.arange(rows.start, rows.stop) // self.height])

    def scaled(self, elements: np.ndarray, by_row: np.ndarray) -> np.ndarray:
        """The weights. `elements` may be the first columns only."""
        factors, columns = by_row * np.float32(self.multiplier), elements.shape[1]
        if factors.shape[1] > 1:
            factors = np.repeat(factors[:, : -(-columns // self.width)], self.width, axis=1)[:, :columns]
        return elements * factors

    def values(self, rows: slice) -> np.ndarray:
        return self.scaled(self.elements(self.codes(rows)), self.by_row(self.scales, rows))
