"""Writes benchmarks.md, benchmarks.json and benchmarks.png."""

import io
import json
import os
import platform
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from importlib import metadata, util
from pathlib import Path
from typing import Any

from benchmarks.results import LIMIT, Comparison, Measurement, compare

FORMAT_VERSION = 2
PACKAGES = ("numpy", "ml_dtypes", "numba", "llvmlite", "torch", "torchao", "triton", "jax", "gfloat")
COMPILED = Path(__file__).parents[1] / "reports" / "compiled.json"
HEADINGS = ("Operation", "Input", "Time", "Speed", "Fastest peer", "Against it", "Of the memory limit", "Target", "")
COLOURS = {"met": "#2a7f62", "missed": "#c8452d"}


def write(measurements: list[Measurement], machine: dict[str, Any], folder: Path) -> None:
    comparisons, setup = compare(measurements), _setup(machine)
    record = {"format_version": FORMAT_VERSION, **setup, "measurements": [asdict(each) for each in measurements]}
    plot = _plot(comparisons) if comparisons and util.find_spec("matplotlib") else None
    page = [
        "# Benchmarks",
        "Written by `make bench`; docs/fastpath.md gives the method. Each figure is of medians, with our "
        "calls and the peer's alternating. In brackets is its range between the quartiles.",
        *(f"{topic.title()}: {', '.join(f'{k} {v}' for k, v in facts.items())}." for topic, facts in setup.items()),
        *(["![Speed against the fastest peer and the memory limit](benchmarks.png)"] if plot else []),
        tables(comparisons),
        *_compiled_code(),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    _replace(folder / "benchmarks.json", (json.dumps(record, indent=1) + "\n").encode())
    _replace(folder / "benchmarks.md", ("\n\n".join(page) + "\n").encode())
    if plot:
        _replace(folder / "benchmarks.png", plot)


def tables(comparisons: list[Comparison]) -> str:
    """A Markdown table for each device."""
    return "\n\n".join(
        f"## {device.upper()}\n\n"
        + _table(HEADINGS, (_row(each) for each in comparisons if each.ours.device == device))
        for device in dict.fromkeys(each.ours.device for each in comparisons)
    )


def _row(comparison: Comparison) -> list[str]:
    ours, peer, of_limit = comparison.ours, comparison.fastest_peer, comparison.ratio(LIMIT)
    named = comparison.shown_peer
    also = f"; {_ratio(comparison, named)} {named}" if named and named != peer else ""
    low, high = (_with_prefix(seconds) for seconds in ours.quartiles)
    return [
        ours.operation,
        ours.case,
        f"{_with_prefix(ours.seconds)}s ({low}s to {high}s)",
        f"{_with_prefix(ours.work / ours.seconds)} {ours.unit}/s" if ours.work > 1 else "",
        peer or "",
        _ratio(comparison, peer) + also if peer else "",
        "{:.0%} ({:.0%} to {:.0%})".format(of_limit, *comparison.spread(LIMIT)) if of_limit else "",
        str(ours.target or ""),
        comparison.verdict,
    ]


def _ratio(comparison: Comparison, who: str) -> str:
    return "{:.2f}x ({:.2f} to {:.2f})".format(comparison.ratio(who), *comparison.spread(who))


def _with_prefix(value: float) -> str:
    prefixes = {1e12: "T", 1e9: "G", 1e6: "M", 1e3: "k", 1: "", 1e-3: "m", 1e-6: "µ"}
    size = next((size for size in prefixes if value >= 0.9995 * size), 1e-6)
    return f"{value / size:.3g} {prefixes[size]}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def _compiled_code() -> list[str]:
    if not COMPILED.exists():
        return []
    compiled = json.loads(COMPILED.read_text(encoding="utf-8"))
    rows = (
        [
            row["operation"],
            row["case"],
            row["figures"],
            row["target"],
            {True: "met", False: "missed"}.get(row["met"], ""),
        ]
        for row in compiled["rows"]
    )
    return ["## Compiled GPU code", compiled["method"], _table(("Operation", "Input", "Figures", "Target", ""), rows)]


def _setup(machine: dict[str, Any]) -> dict[str, dict[str, Any]]:
    from fastpath.cpu import get_num_threads

    cpu = machine["cpu"]
    vectors = next((name for name in ("avx512bw", "avx2", "asimd") if name in cpu.get("flags", ())), "unknown")
    hardware = {"CPU": cpu.get("brand_raw", platform.machine()), "vector unit": vectors, "threads": get_num_threads()}
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        hardware["GPU"] = torch.cuda.get_device_name()
    versions = {"Python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in PACKAGES if any(metadata.distributions(name=name))}
    return {"hardware": hardware, "versions": versions}


def _plot(comparisons: list[Comparison]) -> bytes:
    from matplotlib.figure import Figure

    shown = [each for each in comparisons if (aim := each.ours.target) and (aim.peer or aim.limit)] or comparisons
    figure = Figure(figsize=(11, 1.2 + 0.2 * len(shown)), layout="constrained")
    figure.suptitle("Operations with a throughput target (green: met, red: missed)")
    peers, limits = figure.subplots(1, 2, sharey=True)
    for row, each in enumerate(shown):
        colour = COLOURS.get(each.verdict, "grey")
        if ratio := each.ratio(each.fastest_peer):
            bars = peers.barh(row, abs(ratio - 1), left=min(ratio, 1), color=colour)
            peers.bar_label(bars, [f"{ratio:.1f}x {each.fastest_peer}"], padding=3, fontsize=7)
        if share := each.ratio(LIMIT):
            limits.bar_label(limits.barh(row, 100 * share, color=colour), [f"{share:.0%}"], padding=3, fontsize=7)
    labels = [f"{each.ours.device}: {each.ours.operation}, {each.ours.case}" for each in shown]
    peers.set_yticks(range(len(shown)), labels, fontsize=7)
    peers.set(xscale="log", xlabel="Times the speed of the fastest peer", ylim=(len(shown) - 0.4, -0.6))
    peers.set_xlim(right=8 * peers.get_xlim()[1])
    peers.xaxis.set_major_formatter("{x:g}")
    limits.set(xlabel="Percent of the memory limit")
    limits.margins(x=0.12)
    for axes, par in ((peers, 1), (limits, 100)):
        axes.axvline(par, color="black", linewidth=0.6)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    os.replace(partial, path)
