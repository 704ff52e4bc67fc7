"""Scales in the order of their blocks."""

import numpy as np

from fpsim.records.layouts.base import ScaleLayout


class RowMajor(ScaleLayout):
    name = "row-major"
    words = "row-major"

    def shape(self, scales_shape: tuple[int, ...]) -> tuple[int, ...]:
        return scales_shape

    def store(self, scales: np.ndarray) -> np.ndarray:
        return scales

    def load(self, stored: np.ndarray, scales_shape: tuple[int, ...]) -> np.ndarray:
        return stored


LAYOUT = RowMajor()
