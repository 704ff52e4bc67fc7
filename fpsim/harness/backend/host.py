"""Runs a backend's functions in this process, and turns whatever happens into plain results."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fpsim.harness.backend.declarations import Declarations, Pins, read_declarations
from fpsim.harness.backend.protocol import BackendError, Deferred, Reply, Unavailable, Unsupported
from fpsim.records import Packed, Quantized
from fpsim.records.arguments import is_torch, to_numpy

_PACKAGE = str(Path(__file__).parents[2])
_WATCH_LIMIT = 1 << 22  # bytes; larger arrays are not copied to see whether they change


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """The same structure, with `function` applied to every array in it."""
    if isinstance(value, np.ndarray | np.generic | Deferred) or is_torch(value) or hasattr(value, "__array__"):
        return function(value)
    if isinstance(value, Quantized | Packed):
        names = ("codes" if isinstance(value, Quantized) else "data", "scales", "global_scale")
        return replace(value, **{name: map_arrays(function, getattr(value, name)) for name in names})
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map_arrays(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_arrays(function, item) for key, item in value.items()}
    return value


def _fingerprint(value: Any) -> list[bytes]:
    found: list[bytes] = []
    map_arrays(lambda a: (array := to_numpy(a)).nbytes <= _WATCH_LIMIT and found.append(array.tobytes()), value)  # type: ignore[func-returns-value]
    return found


def _own_copy(argument: Any) -> Any:
    return argument.build() if isinstance(argument, Deferred) else np.array(argument, order="C")


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (Unavailable, Unsupported, BackendError):
        raise
    except NotImplementedError as error:
        raise Unsupported(str(error) or "not implemented") from error
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        outside = [f for f in frames if not f.filename.startswith((_PACKAGE, "<")) and "contextlib" not in f.filename]
        place = f" ({Path(outside[-1].filename).name}, line {outside[-1].lineno})" if outside else ""
        raise BackendError(f"raised {type(error).__name__}: {str(error).strip()[:500]}{place}") from error


class Host:
    def __init__(self, make: Callable[[], Any], pins: Pins) -> None:
        with _plain_errors():
            self._module = make()
            self.declarations: Declarations = read_declarations(self._module, pins)
        self._previous: tuple[Any, list[bytes]] = (None, [])

    def call(self, function: str, args: tuple, kwargs: dict[str, Any], last_rows: int | None = None) -> Reply:
        args, kwargs = map_arrays(_own_copy, (args, kwargs))
        before = _fingerprint((args, kwargs))
        with _plain_errors(), np.errstate(all="ignore"):
            result = getattr(self._module, function)(*args, **kwargs)
            if last_rows is not None:
                result = map_arrays(lambda array: array[-last_rows:] if array.ndim == 2 else array, result)
            value = map_arrays(lambda array: np.array(to_numpy(array), order="C"), result)
            earlier, as_returned = self._previous
            overwritten = _fingerprint(earlier) != as_returned
        self._previous = (result, _fingerprint(value))
        return Reply(value, _fingerprint((args, kwargs)) != before, overwritten)

    def close(self) -> None:
        if callable(close := getattr(self._module, "close", None)):
            close()
