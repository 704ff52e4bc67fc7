"""Which codes are nearest to a value, and which way ties went."""

import numpy as np

# The room that docs/faults.md leaves for a few float32 roundings, and for a scale computed in the input's dtype.
SLACK = 2.0**-21
SCALE_SLACK = {"float32": SLACK, "float16": SLACK + 2.0**-11, "bfloat16": SLACK + 2.0**-8}


def midpoints(table: np.ndarray) -> np.ndarray:
    values = np.unique(table[np.isfinite(table)])
    return (values[:-1] + values[1:]) / 2


def cells(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each code, the ends of the interval that rounds or saturates to it."""
    edges = np.concatenate([[-np.inf], midpoints(table), [np.inf]])
    upper = np.searchsorted(edges, np.nan_to_num(table))
    return edges[upper - 1], edges[upper]


def is_nearest(codes: np.ndarray, ideal: np.ndarray, table: np.ndarray, slack: float) -> np.ndarray:
    low, high = cells(table)
    room = np.abs(ideal) * slack
    return (ideal + room >= low[codes]) & (ideal - room <= high[codes])


def tie_rules(codes: np.ndarray, ideal: np.ndarray, table: np.ndarray) -> set[str]:
    """The rules that account for every tie among `ideal`."""
    tied = np.isin(ideal, midpoints(table))
    outward = np.abs(table[codes[tied]]) > np.abs(ideal[tied])
    followed = {"even": codes[tied] % 2 == 0, "away": outward, "toward": ~outward}
    return {rule for rule, holds in followed.items() if holds.all()}
