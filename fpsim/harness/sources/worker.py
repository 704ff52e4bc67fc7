"""A host in a process of its own, so that a crash, a hang or an environment variable stays there."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from fpsim.emulator.session import NEAREST
from fpsim.harness.core.errors import BackendError, Faulted, Raised, Unavailable, UndefinedBits, Unsupported
from fpsim.harness.sources.declarations import Declarations, Pins
from fpsim.harness.sources.host import Host, Reply
from fpsim.harness.sources.loading import load

DEFAULT_TIMEOUT = 60.0
LOAD_TIMEOUT = 180.0  # at least: importing a framework is slow, however quick its calls are
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from fpsim.harness.sources.worker import serve; serve()"
_TRYING_LIMITS = "If it cannot survive being tried on other shapes and dtypes, give --multiple-of and --dtype"
# A backend's own subclass could not be unpickled without importing the backend.
_SENT_ERRORS = (Unavailable, Unsupported, UndefinedBits, Raised, BackendError)


class WorkerLost(BackendError):
    def __init__(self, message: str, *, hung: bool) -> None:
        super().__init__(message)
        self.hung = hung


class Worker:
    def __init__(self, spec: str, pins: Pins, timeout: float | None) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process
        paths = [*filter(None, sys.path), str(Path(__file__).parents[3]), os.getcwd()]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-X", "faulthandler", "-c", _BOOT, *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=os.environ
            | {"FPSIM_CALL_TIMEOUT": str(timeout or DEFAULT_TIMEOUT)},  # for backends that time a program of their own
        )
        self._replies: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self.declarations: Declarations = self._ask((spec, pins), max(timeout or 0, LOAD_TIMEOUT))
        except BaseException as error:
            self.close()
            if isinstance(error, WorkerLost) and not pins.multiple_of and re.search(r":[\w.]+$", spec):
                raise WorkerLost(f"{error}. {_TRYING_LIMITS}", hung=error.hung) from None
            raise
        self._timeout = timeout or float(self.declarations.constants.get("CALL_TIMEOUT", DEFAULT_TIMEOUT))

    def kill(self) -> None:
        self._process.kill()

    def call(
        self, function: str, args: tuple, kwargs: dict[str, Any], last_rows: int | None = None, rounding: str = NEAREST
    ) -> Reply:
        return self._ask(
            (function, args, kwargs, last_rows, rounding), self._timeout * (1 if last_rows is None else 20)
        )

    def close(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            self._process.wait(2)
        self._process.kill()
        self._process.wait()
        self._output.close()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe, suppress(Exception):
            while True:
                self._replies.put(pickle.load(pipe))
        self._replies.put(None)

    def _ask(self, request: tuple, timeout: float) -> Any:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # the listener reports the death
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
        try:
            reply = self._replies.get(timeout=timeout)
        except Empty:
            self._process.kill()
            raise WorkerLost(f"timed out: no answer in {timeout:g} s (--call-timeout sets this)", hung=True) from None
        if reply is None:
            raise WorkerLost(self._cause_of_death(), hung=False)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.poll() or 0
        how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 20_000))
        printed, _, fatal = self._output.read().decode(errors="replace").partition("Fatal Python error")
        last = [line for line in fatal.splitlines() if "File" in line][:1] or printed.strip().splitlines()[-1:]
        return f"crashed with {how}" + "".join(f": {line.strip()[:300]}" for line in last)


def serve() -> None:
    """The worker's side. The pipes move off the standard streams, so that the backend may print."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the suite stops it; dying of Ctrl-C would look like a crash
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    host = None
    while requests.peek(1):
        request = pickle.load(requests)
        reply: Any
        try:
            if host is None:
                spec, pins = request
                host = Host(lambda: load(spec, pins), pins)  # noqa: B023 - called at once
                reply = host.declarations
            else:
                reply = host.call(*request)
                if not _is_result(reply.value):
                    raise BackendError(f"returned a {type(reply.value).__name__}, which the suite cannot read")
        except Faulted as error:
            reply = error
        except (Unavailable, Unsupported, BackendError) as error:
            reply = next(kind for kind in _SENT_ERRORS if isinstance(error, kind))(str(error))
        replies.write(pickle.dumps(reply))
        replies.flush()
    if host is not None:
        host.close()
    os._exit(0)  # a framework's own shutdown can take seconds


def _is_result(value: Any) -> bool:
    """Only types that the harness can unpickle without importing the backend."""
    if isinstance(value, tuple | list | dict):
        return all(map(_is_result, value.values() if isinstance(value, dict) else value))
    known = type(value).__module__.partition(".")[0] in ("numpy", "fpsim")
    return known or isinstance(value, str | bytes | int | float | None)
