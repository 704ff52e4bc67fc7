"""Inputs for amax. The answers are one number each, so no file holds them."""

from collections.abc import Iterator

import numpy as np

from fpsim.golden.model import SHORT_NAMES, Case
from fpsim.golden.values import bell
from fpsim.records.arguments import WIDE_DTYPES

LARGEST = 7.3


def _with(data: np.ndarray, places: dict[int, float]) -> np.ndarray:
    x = data.copy()
    x.flat[list(places)] = list(places.values())
    return x


def amax_cases() -> Iterator[Case]:
    """`why` is true of a backend that passes the cases before, and fails this one."""
    data = bell("amax", (131, 517))
    small = data[:2, :128]
    specials = _with(small, {0: np.nan, small.size // 2: -np.inf, -1: LARGEST})
    planted = [
        ("plain", "unclassified", "The result is not the largest magnitude.", _with(small, {0: LARGEST})),
        ("negative", "unclassified", "The maximum is signed: negative values are missed.", _with(small, {0: -LARGEST})),
        ("tail", "ragged", "The last elements of an odd size are missed.", _with(data[:3, :37], {-1: LARGEST})),
        ("long", "ragged", "The end of a long tensor is missed.", _with(data, {-1: LARGEST})),
        (
            "nonfinite",
            "special-value",
            "NaN or infinity takes part in the maximum, which should ignore them.",
            specials,
        ),
    ]
    for dtype in WIDE_DTYPES.values():
        for name, catches, why, x in planted:
            yield Case(f"amax/tensor/{name}.{SHORT_NAMES[dtype.name]}", catches, why, {"x": x.astype(dtype)})
