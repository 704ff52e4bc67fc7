"""Running one backend's checks in the background. A check spends about half its time waiting for the worker."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue

from fpsim.harness.backend import Backend
from fpsim.harness.check import Settings, run_check
from fpsim.harness.results import Result


class Lanes:
    """One check at a time, in order; or two, on two workers, for a backend that declares CONCURRENT."""

    def __init__(self, backend: Backend, another: Callable[[], Backend], settings: Settings) -> None:
        concurrent = backend.declared.constants.get("CONCURRENT") and (os.cpu_count() or 1) > 1 and not settings.huge
        self._pool = ThreadPoolExecutor(2 if concurrent else 1)
        self._another, self._settings = another, settings
        self._idle: SimpleQueue[Backend] = SimpleQueue()
        self._idle.put(backend)

    def submit(self, operation: str, subject: str) -> Future[Result]:
        return self._pool.submit(self._run, operation, subject)

    def _run(self, operation: str, subject: str) -> Result:
        try:
            backend = self._idle.get_nowait()
        except Empty:
            backend = self._another()
        try:
            return run_check(backend, operation, subject, self._settings)
        finally:
            self._idle.put(backend)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().close()
