"""The geometry of an audit's picture: error and range of scales, by layer."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, floor, log2

from fpsim.harness.report.document import Record

WIDTH, HEIGHT = 720, 96
MOST_COLUMNS = 360  # beyond which neighbours share one, and it spans all their figures
LEAST_BAR = 2.5


@dataclass(frozen=True)
class Bar:
    x: float
    y: float
    width: float
    height: float
    flawed: bool
    label: str


@dataclass(frozen=True)
class Panel:
    """`ticks` are values on the axis, each with its y."""

    bars: list[Bar]
    ticks: list[tuple[int, float]]


def error_panel(verdict: Record) -> Panel | None:
    return _panel(verdict, lambda layer: None if layer["sqnr_db"] is None else [layer["sqnr_db"]], "{:.1f} dB", 5)


def scale_panel(verdict: Record) -> Panel | None:
    return _panel(verdict, lambda layer: layer["scales"] and list(map(log2, layer["scales"])), "2^{:.1f}", 2)


def _panel(
    verdict: Record, figures: Callable[[Record], list[float] | None], unit: str, least_step: int
) -> Panel | None:
    layers = verdict["observed"].get("layers") or []
    flawed = {case for finding in verdict["findings"] for case in finding["cases"]}
    size = max(ceil(len(layers) / MOST_COLUMNS), 1)
    columns = [layers[start : start + size] for start in range(0, len(layers), size)]
    values = [[value for layer in column for value in figures(layer) or ()] for column in columns]
    if not (known := [value for own in values for value in own]):
        return None
    step = least_step * max(ceil((max(known) - min(known)) / (4 * least_step)), 1)
    bottom, top = floor(min(known) / step) * step, (floor(max(known) / step) + 1) * step
    pitch, bars = WIDTH / len(columns), []

    def y_of(value: float) -> float:
        return round(HEIGHT * (top - value) / (top - bottom), 1)

    for number, (column, own) in enumerate(zip(columns, values, strict=True)):
        names = [layer["name"] for layer in column]
        label = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
        is_flawed = any(name in flawed or name.partition("[")[0] in flawed for name in names)
        if own:
            span = " to ".join(dict.fromkeys(unit.format(value) for value in (min(own), max(own))))
            y, height = y_of(max(own)) - LEAST_BAR / 2, y_of(min(own)) - y_of(max(own)) + LEAST_BAR
            bars.append(Bar(round(number * pitch, 2), y, round(0.8 * pitch, 2), height, is_flawed, f"{label}: {span}"))
        elif is_flawed:
            bars.append(Bar(round(number * pitch, 2), 0, round(0.8 * pitch, 2), HEIGHT, True, f"{label}: no figure"))
    return Panel(bars, [(value, y_of(value)) for value in range(bottom, top + 1, step)])
