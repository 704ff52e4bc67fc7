"""The backends of one run: loading them, running their checks, and stopping them."""

import traceback
from argparse import Namespace
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeGuard

from fpsim.emulator import Emulation
from fpsim.golden.store import DamagedVectors
from fpsim.harness.core.errors import NO_ANSWER, BackendError, Faulted, Unavailable, Unsupported
from fpsim.harness.core.results import Error, Result
from fpsim.harness.ops import checks_of, run_check
from fpsim.harness.ops.emulated import stopped_at_once
from fpsim.harness.report.writing import describe
from fpsim.harness.runner.lanes import Lanes
from fpsim.harness.runner.options import pins_from, settings_from
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.declarations import Pins
from fpsim.harness.sources.loading import DEFAULT_BACKENDS
from fpsim.records import get_recipe

LOAD = "load"  # the pseudo-operation under which a backend that does not start is reported
_NOTHING_DECLARED = (
    "nothing to check: a backend needs FORMATS with encode or decode, or RECIPES with quantize, dequantize or "
    "scaled_mm. For a bare function write file.py:function, and add --recipe or --format"
)

# A backend's spec, an operation and a subject.
Key = tuple[str, str, str]


def unused_recipes(results: list[Result], pins: Pins) -> list[str]:
    """A complaint if a whole run checked other things, such as casts, and nothing under the recipes that were named."""
    ran = [result for result in results if result.verdict != "unsupported"]
    schemes = [get_recipe(name).scheme.name for name in pins.recipes]
    if not (ran and schemes) or any(r.operation == LOAD or any(one in r.subject for one in schemes) for r in ran):
        return []
    return [f"nothing was checked under {', '.join(pins.recipes)}: no function takes it, or every case was declined"]


class Backends:
    def __init__(self, options: Namespace) -> None:
        self.options, self.pins, self.settings = options, pins_from(options), settings_from(options)
        self.specs = list(dict.fromkeys(options.backend)) or (["triton"] if options.emulate else list(DEFAULT_BACKENDS))
        self._loaded: dict[str, Backend | Exception] = {}
        self._checks: dict[str, list[tuple[str, str]]] = {}
        self._lanes: dict[str, Lanes] = {}
        self._started: dict[Key, Future[Result]] = {}

    def _open(self, spec: str) -> Backend:
        return Backend.open(spec, self.pins, in_process=self.options.in_process, timeout=self.options.call_timeout)

    def __getitem__(self, spec: str) -> Backend | Exception:
        """The backend, or why it cannot be checked."""
        if spec not in self._loaded:
            try:
                self._loaded[spec] = backend = self._open(spec)
                self._checks[spec] = checks_of(backend.declared)
                if not self._checks[spec]:
                    raise BackendError(_NOTHING_DECLARED)
            except (*NO_ANSWER, Unavailable, ValueError) as error:
                if isinstance(opened := self._loaded.get(spec), Backend):
                    opened.close()
                self._loaded[spec], self._checks[spec] = error, [(LOAD, "backend")]
        return self._loaded[spec]

    def checks(self, spec: str) -> list[tuple[str, str]]:
        self[spec]
        return self._checks[spec]

    def description(self, spec: str) -> dict[str, Any]:
        """The backend's entry in the results, with the path of its own expected failures."""
        if isinstance(backend := self[spec], Backend):
            constants = backend.declared.constants
            return describe(spec, constants) | {"expected_failures": constants.get("EXPECTED_FAILURES")}
        if self._was_stopped(backend):
            return describe(spec, {"DEVICE": Emulation(self.options.emulate).description})
        unloaded = describe(spec, {"DEVICE": "not loaded"})
        return unloaded | {"skipped": str(backend)} if isinstance(backend, Unavailable) else unloaded

    def _was_stopped(self, backend: Backend | Exception) -> TypeGuard[Faulted | Unsupported]:
        """By the emulator, while it loaded."""
        return bool(self.pins.emulate) and isinstance(backend, Faulted | Unsupported)

    def start(self, keys: list[Key]) -> None:
        """In the background, so that backends run side by side."""
        for spec, operation, subject in keys:
            if isinstance(backend := self[spec], Backend):
                if spec not in self._lanes:
                    self._lanes[spec] = Lanes(backend, partial(self._open, spec), self.settings)
                self._started[spec, operation, subject] = self._lanes[spec].submit(operation, subject)

    def result(self, key: Key) -> Result:
        spec, operation, subject = key
        if isinstance(backend := self[spec], Unavailable):
            return Result(*key)
        if self._was_stopped(backend):
            return stopped_at_once(Result(*key), backend, self.pins)
        if isinstance(backend, Exception):
            return Result(*key, "error", errors=[Error(str(backend), [f"{LOAD}/{subject}"])])
        try:
            started = self._started.pop(key, None)
            return started.result() if started else run_check(backend, operation, subject, self.settings)
        except Exception as error:
            if self.options.in_process:
                raise
            cause = str(error) if isinstance(error, DamagedVectors) else f"a bug in fpsim: {traceback.format_exc(-3)}"
            return Result(*key, "error", errors=[Error(cause, [f"{operation}/{subject}"])])

    def close(self) -> None:
        for lanes in self._lanes.values():
            lanes.close()
        for backend in self._loaded.values():
            if isinstance(backend, Backend):
                backend.close()
