"""Running one backend's checks in the background. A check spends about half its time waiting for the worker."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue

from fpsim.harness.core.results import Result
from fpsim.harness.ops import run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.sources.backend import Backend


class Lanes:
    """One check at a time, in order; or two, on two workers, for a backend that declares CONCURRENT."""

    def __init__(self, backend: Backend, another: Callable[[], Backend], settings: Settings) -> None:
        concurrent = backend.declared.constants.get("CONCURRENT") and (os.cpu_count() or 1) > 1 and not settings.huge
        self._pool = ThreadPoolExecutor(2 if concurrent else 1)
        self._another, self._settings = another, settings
        self._idle: SimpleQueue[Backend] = SimpleQueue()
        self._idle.put(backend)
        self._busy: set[Backend] = set()

    def submit(self, operation: str, subject: str) -> Future[Result]:
        return self._pool.submit(self._run, operation, subject)

    def _run(self, operation: str, subject: str) -> Result:
        try:
            backend = self._idle.get_nowait()
        except Empty:
            backend = self._another()
        self._busy.add(backend)
        try:
            return run_check(backend, operation, subject, self._settings)
        finally:
            self._busy.remove(backend)
            self._idle.put(backend)

    def close(self) -> None:
        """Checks that have not ended are abandoned."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        for backend in list(self._busy):
            backend.abandon()
        self._pool.shutdown()
        while not self._idle.empty():
            self._idle.get().close()
