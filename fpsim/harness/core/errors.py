"""The ways in which a call can end without an answer."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

# How the error starts on the cases that come after a function has been given up.
NOT_RUN = "not run, since an earlier call"


class Unsupported(Exception):
    """The backend declined a call."""


class BackendError(Exception):
    """The backend raised, crashed, hung, or returned something of the wrong shape."""


class Raised(BackendError):
    """The backend raised an exception, which on some inputs is a fair refusal."""


class WrongValues(BackendError):
    """An answer has the right size, and holds what no correct one could. That is never a refusal or a limit."""


class UndefinedBits(BackendError):
    """A hardware simulator gave x or z digits. That is a wrong answer, not a failure to answer."""


class Faulted(BackendError):
    """An emulated kernel went out of bounds, or raced. `fault` is the class of that finding."""

    def __init__(self, fault: str, message: str) -> None:
        super().__init__(fault, message)
        self.fault, self.message = fault, message

    def __str__(self) -> str:
        return self.message


class Unavailable(Exception):
    """A backend cannot load because something is not installed. The message says how to get it."""


NO_ANSWER = (Unsupported, BackendError)


@contextmanager
def may_refuse(what: str | None) -> Iterator[None]:
    """For inputs that a backend need not take: raising on `what` declines them. None allows no refusal."""
    try:
        yield
    except Raised as error:
        if what is None:
            raise
        raise Unsupported(f"{what}, on which it raises") from error


def require(*modules: str, install: str) -> None:
    """For the top of an adapter: makes a missing library a skip, with the command that installs it."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise Unavailable(f"needs {' and '.join(missing)}: {install}")
