"""`pytest benchmarks --bench-report=reports` times each operation beside its peers and writes the ratios.

A benchmark calls `measure` once. Those with the same device, operation and case make one row of the table.
"""

from collections.abc import Callable
from pathlib import Path
from timeit import timeit
from typing import Any

import pytest

from benchmarks import report
from benchmarks.results import OURS, Measurement, Target, compare

SECONDS = 0.4
MEASUREMENTS = pytest.StashKey[list[Measurement]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--bench-report", type=Path, metavar="DIR", help="write the table, its data and its plot to DIR")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[MEASUREMENTS] = []


def rounds_for(run: Callable[[], Any]) -> int:
    """Enough to fill `SECONDS`, judged by the best of a few calls: one alone may have met a stall."""
    trials = [timeit(run, number=1)]
    while len(trials) < 5 and sum(trials) < SECONDS:
        trials.append(timeit(run, number=1))
    return max(2, round(SECONDS / min(trials)))


@pytest.fixture
def measure(benchmark: Any, request: pytest.FixtureRequest) -> Callable[..., Any]:
    def measure(
        run: Callable[[], Any],
        *,
        operation: str,
        case: str,
        who: str = OURS,
        work: float = 1,
        unit: str = "elements",
        device: str = "cpu",
        target: Target | None = None,
    ) -> Any:
        """Time `run`, which does `work` units and waits for its result. A first call, which may compile, is not timed.

        `who` is OURS, LIMIT or a peer's name. Only the target given with OURS counts.
        """
        result = run()
        benchmark.group = f"{device}: {operation}, {case}"
        benchmark.pedantic(run, rounds=rounds_for(run))
        if benchmark.enabled:
            times = benchmark.stats.stats
            request.config.stash[MEASUREMENTS].append(
                Measurement(device, operation, case, who, work, unit, target, times.min, times.median, times.rounds)
            )
        return result

    return measure


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if not (measurements := config.stash[MEASUREMENTS]):
        return
    terminalreporter.write_line(report.tables(compare(measurements)))
    if folder := config.getoption("--bench-report"):
        report.write(measurements, config.hook.pytest_benchmark_generate_machine_info(config=config), folder)
        terminalreporter.write_line(f"\nWrote {folder / 'benchmarks.md'}")
