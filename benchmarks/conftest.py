"""`pytest benchmarks --bench-report=reports` times each operation in turn with its peers, and writes the ratios.

A benchmark calls `measure` once, which makes one row of the table.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import quantiles
from typing import Any

import pytest

from benchmarks import report
from benchmarks.results import Measurement, Target, compare
from benchmarks.timing import alternate

MEASUREMENTS = pytest.StashKey[list[Measurement]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--bench-report", type=Path, metavar="DIR", help="write the table, its data and its plot to DIR")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[MEASUREMENTS] = []


@pytest.fixture
def measure(request: pytest.FixtureRequest) -> Callable[..., dict[str, Any]]:
    def measure(
        runs: Mapping[str, Callable[[], Any]],
        *,
        operation: str,
        case: str,
        work: float = 1,
        unit: str = "elements",
        device: str = "cpu",
        target: Target | None = None,
    ) -> dict[str, Any]:
        """Time `runs`, which are named OURS, LIMIT or after a peer. Each does `work` units and waits for its result.

        Returns each one's result from a first call, which may compile and is not timed.
        """
        results = {who: run() for who, run in runs.items()}
        if not request.config.getoption("benchmark_disable"):
            for who, times in alternate(runs, target and target.against).items():
                low, median, high = quantiles(times, n=4, method="inclusive")
                request.config.stash[MEASUREMENTS].append(
                    Measurement(device, operation, case, who, work, unit, target, median, (low, high), len(times))
                )
        return results

    return measure


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if not (measurements := config.stash[MEASUREMENTS]):
        return
    terminalreporter.write_line(report.tables(compare(measurements)))
    if folder := config.getoption("--bench-report"):
        report.write(measurements, config.hook.pytest_benchmark_generate_machine_info(config=config), folder)
        terminalreporter.write_line(f"\nWrote {folder / 'benchmarks.md'}")
