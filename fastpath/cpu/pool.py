"""Runs a `nogil` kernel over a range of work on several threads: torch's if it has some to lend, or our own.

Numba's own `parallel=True` is not used: beside torch it kills forked children and resets torch's thread count.
"""

import operator
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import numba

from fastpath.cpu import openmp

Result = TypeVar("Result")

# Waking a thread takes about as long as casting this many elements.
LEAST_PIECE = 1 << 18
# Several pieces a thread, so that a thread which loses its core does not hold up the rest.
PIECES_PER_THREAD = 4
# Each piece waits its turn for the GIL, so those beyond a thread's first are this many times the least.
SPARE_PIECE = 4
MAX_THREADS = 1024

_chosen_threads: int | None = None


def get_num_threads() -> int:
    """How many threads a large call may use, the caller's included."""
    return _chosen_threads or _default_threads()


def set_num_threads(count: int) -> None:
    """Use `count` threads from now on, whatever the environment says."""
    global _chosen_threads
    _chosen_threads = _checked(operator.index(count), "the thread count")


def run(kernel: Callable[..., Result], count: int, cost: int, *args: Any) -> list[Result]:
    """Call `kernel(*args, start, stop)` on pieces that cover range(count), and list the results in no fixed order.

    `cost` is the work in one of the `count` items, in elements cast. The caller takes pieces too, so calls from several
    threads, or from within a kernel, cannot deadlock.
    """
    pieces = min(count, count * cost // LEAST_PIECE)
    if pieces < 2 or (threads := min(pieces, get_num_threads())) == 1:
        return [kernel(*args, 0, count)]
    team = openmp.team_size()
    # Where torch has fewer threads, as it does by default with two to a core, more would only contend with them.
    borrows = team >= threads or (team > 1 and not _is_chosen())
    threads = min(threads, team) if borrows else threads
    pieces = min(max(pieces // (threads * SPARE_PIECE), 1), PIECES_PER_THREAD, count // threads) * threads
    waiting = iter([(count * piece // pieces, count * (piece + 1) // pieces) for piece in range(pieces)])

    def work() -> list[Result]:
        return [kernel(*args, start, stop) for start, stop in waiting]

    return _on_torchs_threads(work, threads, team) if borrows else _on_own_threads(work, threads)


def _on_torchs_threads(work: Callable[[], list[Result]], threads: int, team: int) -> list[Result]:
    results: list[Result] = []
    errors: list[BaseException] = []
    places = iter(range(threads))

    def member() -> None:
        try:
            if next(places, None) is not None:
                results.extend(work())
        except BaseException as error:  # it cannot pass through OpenMP's C frames
            errors.append(error)

    openmp.run_on_team(member, team)
    if errors:
        raise errors[0]
    return results + work()  # ctypes swallows an interrupt that comes before `try`, which might leave pieces undone


def _on_own_threads(work: Callable[[], list[Result]], threads: int) -> list[Result]:
    helpers: list[Future[list[Result]]] = []
    with suppress(RuntimeError):  # the interpreter is exiting or out of threads, so the caller does the rest
        while len(helpers) < threads - 1:
            helpers.append(_executor().submit(work))
    results = work()
    for helper in helpers:
        if not helper.cancel():
            results += helper.result()
    return results


def _checked(count: int, what: str) -> int:
    if not 1 <= count <= MAX_THREADS:
        raise ValueError(f"{what} must be from 1 to {MAX_THREADS}, got {count}")
    return count


def _is_chosen() -> bool:
    return bool(_chosen_threads or os.environ.get("FASTPATH_NUM_THREADS") or os.environ.get("NUMBA_NUM_THREADS"))


@cache
def _default_threads() -> int:
    if setting := os.environ.get("FASTPATH_NUM_THREADS", "").strip():
        if not setting.isdecimal():
            raise ValueError(f"FASTPATH_NUM_THREADS must be a whole number, got {setting!r}")
        return _checked(int(setting), "FASTPATH_NUM_THREADS")
    return min(numba.config.NUMBA_NUM_THREADS, MAX_THREADS)  # the usable cores, unless that variable is set


@cache
def _executor() -> ThreadPoolExecutor:
    """It starts a thread only when none is idle."""
    return ThreadPoolExecutor(MAX_THREADS, "fastpath")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_executor.cache_clear)  # a child inherits the executor but not its threads
