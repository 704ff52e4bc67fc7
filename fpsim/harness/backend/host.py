"""Runs a backend's functions in this process, and turns whatever happens into plain results."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fpsim.harness.backend.declarations import Declarations, Pins, read_declarations
from fpsim.harness.backend.protocol import BackendError, Deferred, Reply, Unavailable, Unsupported
from fpsim.records import Packed, Quantized
from fpsim.records.arguments import to_numpy

_NOT_THE_CULPRIT = (f"{Path(__file__).parents[2]}{os.sep}", str(Path(np.__file__).parent), contextlib.__file__, "<")
_ARRAY_FIELDS = ("codes", "data", "scales", "global_scale")
_WATCH_LIMIT = 1 << 22  # bytes; larger arrays are not copied to see whether they change


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """The same structure, with `function` applied to every array in it."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)([map_arrays(function, item) for item in value])
    if isinstance(value, dict):
        return {key: map_arrays(function, item) for key, item in value.items()}
    if isinstance(value, (Quantized, Packed)):
        return type(value)(**{k: map_arrays(function, v) if k in _ARRAY_FIELDS else v for k, v in vars(value).items()})
    return function(value) if isinstance(value, Deferred) or hasattr(value, "__array__") else value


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
        frames = traceback.extract_tb(error.__traceback__)
        outside = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_CULPRIT)]
        place = f" ({Path(outside[-1].filename).name}, line {outside[-1].lineno})" if outside else ""
        raise BackendError(f"raised {type(error).__name__}: {str(error).strip()[:500]}{place}") from error


class Host:
    def __init__(self, make: Callable[[], Any], pins: Pins) -> None:
        with _plain_errors():
            self._module = make()
            self.declarations: Declarations = read_declarations(self._module, pins)
        self._previous = _Watch()

    def call(self, function: str, args: tuple, kwargs: dict[str, Any], last_rows: int | None = None) -> Reply:
        inputs, outputs = _Watch(), _Watch()
        args, kwargs = map_arrays(lambda argument: inputs.add(_own_copy(argument)), (args, kwargs))
        earlier, self._previous = self._previous, outputs
        with _plain_errors(), np.errstate(all="ignore"):
            result = getattr(self._module, function)(*args, **kwargs)
            if last_rows is not None:
                result = map_arrays(lambda array: array[-last_rows:] if array.ndim == 2 else array, result)
            value = map_arrays(lambda array: np.array(outputs.add(array), order="C"), result)
            return Reply(value, inputs.changed(), earlier.changed())

    def close(self) -> None:
        if callable(close := getattr(self._module, "close", None)):
            close()
