"""A backend's function as a source of calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Generic

from fpsim.harness.core.calls import C, Call
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.sources.backend import Backend


class LiveSource(ABC, Generic[C]):
    """An operation's subclass turns a case into arguments, and the reply into outputs."""

    def __init__(self, backend: Backend, subject: str) -> None:
        self.backend, self.declared, self.subject = backend, backend.declared, subject

    @abstractmethod
    def __call__(self, case: Call) -> C:
        """Raises Unsupported or BackendError if there is no answer."""

    def advice(self, case: Call) -> str:
        """What to add to an error on this case."""
        return ""

    def afresh(self, case: Call, differs: Callable[[C], bool]) -> C | None:
        if not self.backend.restart():
            return None
        with suppress(*NO_ANSWER):
            if differs(fresh := self(case)):
                return fresh
        self.backend.fruitless_restarts += 1
        return None
