"""A backend as the checks see it."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from fpsim.emulator.session import NEAREST, Emulation
from fpsim.harness.core.errors import NOT_RUN, BackendError, Unsupported
from fpsim.harness.sources.arguments import View, map_arrays
from fpsim.harness.sources.declarations import Pins
from fpsim.harness.sources.host import Host, Reply
from fpsim.harness.sources.loading import load
from fpsim.harness.sources.worker import Worker, WorkerLost

MAX_CRASHES = 3
MAX_FRUITLESS_RESTARTS = 2


def _refuse_view(argument: object) -> None:
    if isinstance(argument, View):
        raise Unsupported("views, since it takes only contiguous arrays")


class Backend:
    """Calls give NumPy results, or raise Unsupported or BackendError."""

    def __init__(self, name: str, start: Callable[[], Host | Worker], pins: Pins) -> None:
        self.name, self.pins, self._start = name, pins, start
        self._running: Host | Worker | None = start()
        self.declared = self._running.declarations
        self._crashes: Counter[str] = Counter()
        self._given_up: dict[str, str] = {}
        self.fruitless_restarts = 0
        self._abandoned = False
        # Under --emulate: how approximate instructions are to round, and the record of each call.
        self.rounding = NEAREST
        self.emulations: list[Emulation] = []

    @classmethod
    def open(
        cls, spec: str, pins: Pins | None = None, *, in_process: bool = False, timeout: float | None = None
    ) -> "Backend":
        """`spec` is what `--backend` takes. Without a `timeout`, the backend's CALL_TIMEOUT or the default holds."""
        pins = pins or Pins()
        if in_process:
            return cls(spec, lambda: Host(lambda: load(spec, pins), pins), pins)
        return cls(spec, lambda: Worker(spec, pins, timeout), pins)

    @classmethod
    def of(cls, make: Callable[[], Any], name: str = "backend") -> "Backend":
        """In this process, around the object that `make` returns. It is called again for each fresh start."""
        return cls(name, lambda: Host(make, Pins()), Pins())

    def has(self, function: str) -> bool:
        return function in self.declared.functions

    def request(self, function: str, /, *args: Any, last_rows: int | None = None, **kwargs: Any) -> Reply:
        """The result, with what else the call touched. `last_rows` crops it before it is sent."""
        if not self.has(function):
            raise Unsupported(f"no {function} function")
        if unknown := sorted(name for name in kwargs if not self.declared.accepts(function, name)):
            raise Unsupported(f"{function} takes no {unknown[0]} argument")
        if self.declared.contiguous:
            map_arrays(_refuse_view, (args, kwargs))
        if self._abandoned:
            raise CancelledError
        if function in self._given_up:
            raise BackendError(self._given_up[function])
        self._running = self._running or self._start()
        try:
            reply = self._running.call(function, args, kwargs, last_rows, self.rounding)
        except WorkerLost as lost:
            self.close()
            self._crashes[function] += 1
            if lost.hung or self._crashes[function] >= MAX_CRASHES:
                self._given_up[function] = f"{NOT_RUN} {lost}"
            raise
        if reply.emulation:
            self.emulations.append(reply.emulation)
        return reply

    def restart(self) -> bool:
        """To see whether a failure depends on earlier calls. Starting can be slow, so this soon stops trying."""
        if self.fruitless_restarts < MAX_FRUITLESS_RESTARTS:
            self.close()
        return self._running is None

    def abandon(self) -> None:
        """From another thread: ends the call that is running, and the check that made it."""
        self._abandoned = True
        if isinstance(running := self._running, Worker):
            running.kill()

    def close(self) -> None:
        """Stops the backend. A later call starts a fresh one."""
        if self._running is not None:
            self._running.close()
        self._running = None
