"""What passes between the harness and a backend, besides arrays."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np


class Unsupported(Exception):
    """The backend declined a call."""


class BackendError(Exception):
    """The backend raised, crashed, hung, or returned something of the wrong shape."""

    @property
    def refusal(self) -> bool:
        """Whether it raised an exception, which on some inputs is a fair answer."""
        return str(self).startswith("raised")


class UndefinedBits(BackendError):
    """A hardware simulator gave x or z digits. That is a wrong answer, not a failure to answer."""


class Unavailable(Exception):
    """A backend cannot load because something is not installed. The message says how to get it."""


def require(*modules: str, install: str) -> None:
    """For the top of an adapter: makes a missing library a skip, with the command that installs it."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise Unavailable(f"needs {' and '.join(missing)}: {install}")


class Deferred:
    """An array argument that the backend's own process builds."""

    def build(self) -> np.ndarray:
        raise NotImplementedError


@dataclass(frozen=True)
class View(Deferred):
    """An array laid out in memory in a certain way, which pickling would lose."""

    array: np.ndarray
    kind: str

    KINDS = ("transposed", "sliced", "stepped", "offset")

    def build(self) -> np.ndarray:
        x = self.array
        if self.kind == "transposed":
            return np.ascontiguousarray(x.T).T
        # The gaps hold other valid values, so that reading them gives a wrong answer and not a crash.
        filler = np.roll(x, 1).ravel()[::-1]
        if self.kind == "offset":
            view = np.resize(filler, x.size + 3)[3:].reshape(x.shape)
        else:
            wide = np.resize(filler, (*x.shape[:-1], 2 * x.shape[-1]))
            view = wide[..., ::2] if self.kind == "stepped" else wide[..., : x.shape[-1]]
        view[...] = x
        return view


@dataclass(frozen=True)
class Stacked(Deferred):
    """A matrix too large to send: `body` repeated down to `rows` rows, of which the last are `tail`."""

    body: np.ndarray
    tail: np.ndarray
    rows: int

    def build(self) -> np.ndarray:
        x = np.tile(self.body, (self.rows // len(self.body), 1))
        x[-len(self.tail) :] = self.tail
        return x


@dataclass(frozen=True)
class Reply:
    value: Any
    input_changed: bool = False
    earlier_result_changed: bool = False

    @property
    def side_effect(self) -> str | None:
        if self.input_changed:
            return "The call overwrites its input"
        return "The call overwrites what the call before it returned" if self.earlier_result_changed else None
