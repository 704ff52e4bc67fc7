"""Draws mutants until enough are really wrong, and puts those to the suite."""

import multiprocessing
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from multiprocessing.pool import Pool
from typing import Any

from threadpoolctl import threadpool_limits

from mutants import kernels, suite
from mutants.limits import limit_memory
from mutants.oracle.cache import ruling_on
from mutants.oracle.judge import Ruling
from mutants.population import Mutant, draw, population

FORMAT_VERSION = 1
UNWINDING_SECONDS = 10


class CannotScore(Exception):
    pass


def exit_on_sigterm() -> None:
    """Unwinding ends the child processes too."""

    def leave(number: int, frame: object) -> None:
        # Python drops an exception that is raised inside a fork hook, and the pool would then wait for ever.
        signal.alarm(UNWINDING_SECONDS)
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, leave)


def prepare_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_on_sigterm()
    threadpool_limits(1)
    limit_memory()


@contextmanager
def workers(jobs: int) -> Iterator[Pool]:
    with multiprocessing.get_context("spawn").Pool(jobs, prepare_worker) as pool:
        yield pool


def rule_on(mutant: Mutant) -> Ruling:
    return ruling_on(mutant.kernel, mutant.source)


def check_mutant(mutant: Mutant) -> suite.Check:
    return suite.check(mutant.kernel, mutant.source)


def check_kernel(name: str) -> suite.Check:
    return suite.check(name, kernels.source_of(name))


def show_progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def confirm_kernels_pass(names: list[str], jobs: int) -> None:
    """A suite that failed everything would score 100%."""
    with workers(jobs) as pool:
        for name, check in zip(names, pool.imap(check_kernel, names), strict=True):
            show_progress(f"unmutated {name}: {check.verdict} in {check.seconds} s")
            if check.verdict != "passed":
                causes = [finding["sentence"] for finding in check.findings] or check.errors or check.output
                raise CannotScore(f"the suite does not pass mutants/kernels/{name}.py as it is: {causes}")


def draw_until_wrong(order: list[Mutant], count: int, jobs: int) -> dict[Mutant, Ruling]:
    rulings, wrong = {}, 0
    with workers(jobs) as pool:
        for mutant, ruling in zip(order, pool.imap(rule_on, order), strict=True):
            rulings[mutant] = ruling
            wrong += ruling.wrong
            show_progress(f"oracle {wrong}/{count}  {ruling.outcome:12}  {mutant.id}")
            if wrong == count:
                return rulings
    raise CannotScore(f"only {wrong} of the {len(order)} mutants are really wrong, and {count} were asked for")


def check_all(mutants: list[Mutant], jobs: int) -> dict[Mutant, suite.Check]:
    checks = {}
    with workers(jobs) as pool:
        for mutant, check in zip(mutants, pool.imap(check_mutant, mutants), strict=True):
            checks[mutant] = check
            show_progress(f"suite {len(checks)}/{len(mutants)}  {check.verdict:10} {check.seconds:5} s  {mutant.id}")
    return checks


def record(mutant: Mutant, ruling: Ruling, check: suite.Check | None) -> dict[str, Any]:
    return {
        "id": mutant.id,
        "mutation": mutant.described(),
        **asdict(ruling),
        "verdict": check.verdict if check else None,
        "suite": asdict(check) if check else None,
    }


def score(names: list[str], seed: int, count: int, jobs: int, check_harmless: bool) -> dict[str, Any]:
    """The content of mutants.json."""
    confirm_kernels_pass(names, jobs)
    order = draw(population(names), seed)
    rulings = draw_until_wrong(order, count, jobs)
    chosen = [
        mutant
        for mutant, ruling in rulings.items()
        if ruling.wrong or (check_harmless and ruling.outcome == "harmless")
    ]
    checks = check_all(chosen, jobs)
    return {
        "format_version": FORMAT_VERSION,
        "seed": seed,
        "population": len(order),
        "mutants": [record(mutant, ruling, checks.get(mutant)) for mutant, ruling in rulings.items()],
    }
