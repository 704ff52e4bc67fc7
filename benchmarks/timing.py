"""Times contenders in turn, as a model calls them: back to back, each would have the cores and caches to itself."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from benchmarks.results import LIMIT, OURS

SECONDS = 2.0  # that a row's rounds fill
LEAST_ROUNDS, LEAST_ROUNDS_OF_OTHERS = 5, 3


def alternate(runs: Mapping[str, Callable[[], Any]], rival: str | None) -> dict[str, list[float]]:
    """The seconds of each call. Ours and the memory limit each come straight after a call of the rival.

    The rival is the fastest peer unless one is named. The other peers leave the rounds once they have used their share.
    """
    peers = [who for who in runs if who not in (OURS, LIMIT)]
    if rival not in peers:
        rival = min(peers, key=lambda who: min(_seconds(runs[who]) for _ in range(2)), default=None)
    others = [who for who in peers if who != rival]
    turns = [who for main in (OURS, LIMIT) if main in runs for who in (rival, main) if who is not None]
    times: dict[str, list[float]] = {who: [] for who in runs}
    spent = dict.fromkeys(runs, 0.0)
    while len(times[OURS]) < LEAST_ROUNDS or sum(spent[who] for who in set(turns)) < SECONDS:
        staying = [who for who in others if len(times[who]) < LEAST_ROUNDS_OF_OTHERS or spent[who] < SECONDS / 2]
        for who in staying + turns:
            times[who].append(_seconds(runs[who]))
            spent[who] += times[who][-1]
    return times


def _seconds(run: Callable[[], Any]) -> float:
    start = perf_counter()
    run()
    return perf_counter() - start
