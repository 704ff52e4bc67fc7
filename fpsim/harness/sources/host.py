"""Runs a backend's functions in this process, and turns whatever happens into plain results."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.emulator.session import NEAREST, Emulation
from fpsim.harness.core.errors import BackendError, Raised, Unavailable, Unsupported
from fpsim.harness.sources.arguments import Deferred, map_arrays
from fpsim.harness.sources.declarations import Declarations, Pins, read_declarations
from fpsim.harness.sources.emulation import StandIn
from fpsim.harness.sources.tracebacks import described
from fpsim.records.arguments import to_numpy

_WATCH_LIMIT = 1 << 22  # bytes; larger arrays are not copied to see whether they change


@dataclass(frozen=True)
class Reply:
    value: Any
    side_effect: str | None = None
    emulation: Emulation | None = None


class _Watch:
    """Arrays with a copy of their bytes, to see later whether something wrote to them."""

    def __init__(self) -> None:
        self._arrays: list[tuple[Any, bytes]] = []

    def add(self, array: Any) -> np.ndarray:
        held = to_numpy(array)
        if held.nbytes <= _WATCH_LIMIT:
            self._arrays.append((array, held.tobytes()))
        return held

    def changed(self) -> bool:
        return any(to_numpy(array).tobytes() != before for array, before in self._arrays)


def _own_copy(argument: Any) -> Any:
    return argument.build() if isinstance(argument, Deferred) else np.array(argument, order="C")


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (Unavailable, Unsupported, BackendError):
        raise
    except NotImplementedError as error:
        raise Unsupported(str(error) or "not implemented") from error
    except (Exception, SystemExit) as error:
        raise Raised(described(error)) from error


class Host:
    def __init__(self, make: Callable[[], Any], pins: Pins) -> None:
        self._stand_in = StandIn(pins.emulate)
        with _plain_errors(), self._stand_in.running(NEAREST):
            self._module = make()
            self.declarations: Declarations = self._stand_in.adopt(self._module, read_declarations(self._module, pins))
        self._previous = _Watch()

    def call(
        self, function: str, args: tuple, kwargs: dict[str, Any], last_rows: int | None = None, rounding: str = NEAREST
    ) -> Reply:
        inputs, outputs = _Watch(), _Watch()
        args, kwargs = map_arrays(lambda argument: inputs.add(_own_copy(argument)), (args, kwargs))
        earlier, self._previous = self._previous, outputs
        with _plain_errors(), np.errstate(all="ignore"):
            with self._stand_in.running(rounding) as emulation:
                result = getattr(self._module, function)(*args, **kwargs)
            if last_rows is not None:
                result = map_arrays(lambda array: array[-last_rows:] if array.ndim == 2 else array, result)
            value = map_arrays(lambda array: np.array(outputs.add(array), order="C"), result)
            if inputs.changed():
                return Reply(value, "The call overwrites its input", emulation)
            side_effect = "The call overwrites what the call before it returned" if earlier.changed() else None
            return Reply(value, side_effect, emulation)

    def close(self) -> None:
        try:
            inspect.signature(self._module.close).bind()
        except (AttributeError, TypeError):  # it has none, or one that needs arguments, which is some helper
            return
        self._module.close()
