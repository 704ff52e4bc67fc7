"""A backend as the checks see it."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from fpsim.harness.backend.declarations import Pins
from fpsim.harness.backend.host import Host
from fpsim.harness.backend.loading import load
from fpsim.harness.backend.protocol import BackendError, Reply, Unsupported
from fpsim.harness.backend.worker import Worker, WorkerLost

DEFAULT_TIMEOUT = 60.0
MAX_CRASHES = 3
MAX_FRUITLESS_RESTARTS = 2


class Backend:
    """Calls give NumPy results, or raise Unsupported or BackendError."""

    def __init__(self, name: str, start: Callable[[], Host | Worker], pins: Pins) -> None:
        self.name, self.pins, self._start = name, pins, start
        self._running: Host | Worker | None = start()
        self.declared = self._running.declarations
        self._crashes: Counter[str] = Counter()
        self._given_up: dict[str, str] = {}
        self.fruitless_restarts = 0

    @classmethod
    def open(
        cls, spec: str, pins: Pins | None = None, *, in_process: bool = False, timeout: float = DEFAULT_TIMEOUT
    ) -> "Backend":
        """`spec` is what `--backend` takes."""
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

    def call(self, function: str, *args: Any, **kwargs: Any) -> Any:
        return self.request(function, args, kwargs).value

    def request(self, function: str, args: tuple, kwargs: dict[str, Any], last_rows: int | None = None) -> Reply:
        """`call`, with what else the call touched. `last_rows` crops the result before it is sent."""
        if not self.has(function):
            raise Unsupported(f"no {function} function")
        parameters = self.declared.functions[function]
        if parameters is not None and (unknown := sorted(set(kwargs) - set(parameters))):
            raise Unsupported(f"{function} takes no {unknown[0]} argument")
        if function in self._given_up:
            raise BackendError(self._given_up[function])
        self._running = self._running or self._start()
        try:
            return self._running.call(function, args, kwargs, last_rows)
        except WorkerLost as lost:
            self.close()
            self._crashes[function] += 1
            if lost.hung or self._crashes[function] >= MAX_CRASHES:
                self._given_up[function] = str(lost)
            raise

    def restart(self) -> bool:
        """To see whether a failure depends on earlier calls. Starting can be slow, so this soon stops trying."""
        if self.fruitless_restarts < MAX_FRUITLESS_RESTARTS:
            self.close()
        return self._running is None

    def close(self) -> None:
        """Stops the backend. A later call starts a fresh one."""
        if self._running is not None:
            self._running.close()
        self._running = None
