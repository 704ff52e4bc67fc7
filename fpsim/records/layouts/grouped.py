"""The 128x4 swizzle, begun anew in each group of a grouped product."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from fpsim.records.arguments import to_numpy
from fpsim.records.layouts.base import ScaleLayout
from fpsim.records.layouts.swizzled import swizzle, swizzled_shape, unswizzle
from fpsim.records.names import choose
from fpsim.records.recipes import Scheme

# Each group follows the one before it; or its place comes from its own first row, rounded down or up.
ROW_GROUP_LAYOUTS = ADJACENT, FLOORED, CEILED = ("row-groups", "row-groups-floor", "row-groups-ceil")
K_GROUPS = "k-groups"
TILE_ROWS, TILE_COLUMNS = 128, 4


def _up(size: Any, multiple: int) -> Any:
    return (size + multiple - 1) // multiple * multiple


@dataclass(frozen=True, eq=False)
class GroupLayout(ScaleLayout):
    """For the groups that end at `ends`: rows, or under "k-groups" columns of scales.

    Its size does not depend on where they end, so `ends` may stay on a GPU. Scales in no group are not stored.
    """

    name: str
    ends: Any

    def __post_init__(self) -> None:
        name = choose("group layout", self.name, (*ROW_GROUP_LAYOUTS, K_GROUPS))
        vars(self).update(name=name, words=f"swizzled 128x4 in {name}")

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return hash(self.name)

    def holds(self, scheme: Scheme) -> bool:
        return scheme.scale_format is not None and not scheme.tiled

    def shape(self, scales_shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(scales_shape) != 2:
            raise ValueError(f"{self.name} is a layout for a matrix, got scales of shape {scales_shape}")
        (rows, columns), groups = scales_shape, len(self.ends)
        if self.name == K_GROUPS:
            return (_up(rows, TILE_ROWS) * (columns + TILE_COLUMNS * groups),)
        room = _up(rows + (TILE_ROWS - 1) * groups, TILE_ROWS) if self.name == CEILED else rows + TILE_ROWS * groups
        return (room * _up(columns, TILE_COLUMNS),)

    def runs(self, scales_shape: tuple[int, ...]) -> Iterator[tuple[tuple[slice, slice], slice]]:
        """For each group, its part of the row-major scales and its part of the stored ones."""
        (rows, columns), ends = scales_shape, to_numpy(self.ends).tolist()
        along_k, place = self.name == K_GROUPS, 0
        for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            if not start <= end <= (length := columns if along_k else rows):
                raise ValueError(f"the ends of {self.name} must rise from 0 to at most {length}; end {group} is {end}")
            if self.name in (FLOORED, CEILED):
                row = start + (TILE_ROWS - 1) * (group + (self.name == CEILED))
                place = row // TILE_ROWS * TILE_ROWS * _up(columns, TILE_COLUMNS)
            (size,) = swizzled_shape((rows, end - start) if along_k else (end - start, columns))
            yield np.s_[:, start:end] if along_k else np.s_[start:end, :], slice(place, place + size)
            place += size

    def store(self, scales: np.ndarray) -> np.ndarray:
        stored = np.zeros(self.shape(scales.shape), scales.dtype)
        for part, run in self.runs(scales.shape):
            stored[run] = swizzle(scales[part])
        return stored

    def load(self, stored: np.ndarray, scales_shape: tuple[int, ...]) -> np.ndarray:
        """Libraries leave differing room after the last group, so any size that holds the groups will do."""
        scales, stored = np.zeros(scales_shape, stored.dtype), stored.reshape(-1)
        for part, run in self.runs(scales_shape):
            if run.stop > max(stored.size, run.start):
                needed = prod(self.shape(scales_shape))
                raise ValueError(
                    f"scales of shape {scales_shape} in {self.name} take {needed} bytes, got {stored.size}"
                )
            scales[part] = unswizzle(stored[run], scales[part].shape)
        return scales
