"""The geometry of the page's pictures; the templates draw it as SVG."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from math import log10

from fpsim.harness.core.exhibits import MAP_CELLS
from fpsim.harness.report.overview import Row

WIDTH, HEIGHT = 280, 56
LOWEST_OCTAVE, HIGHEST_OCTAVE = -144, 130
DECADES = 2  # of relative error, up to 100%
# Lawful recipes lose at most about a fifth; one that loses half has stopped working.
COLLAPSED = 0.5


@dataclass(frozen=True)
class Band:
    """A run of magnitudes at which a quantizer fails in one way: "zero", "wrong" or "nan"."""

    kind: str
    first: int
    last: int
    x: float
    width: float


@dataclass(frozen=True)
class Curve:
    """Error against magnitude, for the dialects of one backend that give the same picture."""

    backend: str
    dialects: list[str]
    path: str
    bands: list[Band]


def x_of(octave: float) -> float:
    inside = min(max(octave, LOWEST_OCTAVE), HIGHEST_OCTAVE)
    return round(WIDTH * (inside - LOWEST_OCTAVE) / (HIGHEST_OCTAVE - LOWEST_OCTAVE), 1)


def y_of(error: float) -> float:
    return round(-HEIGHT / DECADES * log10(min(max(error, 10.0**-DECADES), 1)), 1) + 0.0


def curves(rows: list[Row]) -> dict[str, list[Curve]]:
    """By scheme."""
    by_scheme = defaultdict(list)
    for row in rows:
        alike = defaultdict(list)
        for verdict in row.verdicts:
            if points := verdict["observed"].get("error_by_magnitude"):
                scheme = verdict["subject"].partition(":")[0]
                alike[scheme, tuple(map(tuple, points))].append((verdict.get("dialect") or "").partition(":")[2])
        for (scheme, points), dialects in alike.items():
            by_scheme[scheme].append(Curve(row.name, list(filter(None, dialects)), _path(points), list(_bands(points))))
    # The schemes that most backends have come first.
    return dict(sorted(by_scheme.items(), key=lambda item: -len({curve.backend for curve in item[1]})))


def _path(points: tuple[tuple, ...]) -> str:
    runs = (run for finite, run in groupby(points, lambda point: point[1] is not None) if finite)
    return "".join("M" + " ".join(f"{x_of(octave):g},{y_of(error):g}" for octave, error, _ in run) for run in runs)


def _trouble(point: tuple) -> str:
    _, error, flushed = point
    return "nan" if error is None else "" if error < COLLAPSED else "zero" if flushed >= COLLAPSED else "wrong"


def _bands(points: tuple[tuple, ...]) -> Iterator[Band]:
    for kind, run in groupby(points, _trouble):
        octaves = [point[0] for point in run]
        if kind:
            left, right = x_of(octaves[0] - 2), x_of(octaves[-1] + 2)
            yield Band(kind, octaves[0], octaves[-1], left, round(right - left, 1))


def mismatch_paths(rows: list[str]) -> dict[int, str]:
    """For each density from 1 to 9, an SVG path over the cells of a finding's map that have it."""
    paths: dict[int, str] = defaultdict(str)
    for y, row in enumerate(rows[: MAP_CELLS[0]]):
        x = 0
        for digit, run in groupby(row[: MAP_CELLS[1]]):
            length = len(list(run))
            if digit in "123456789":
                paths[int(digit)] += f"M{x},{y}h{length}v1h-{length}z"
            x += length
    return paths
