"""Loading a backend and calling it, in a worker process or in this one."""

from fpsim.harness.backend.client import Backend
from fpsim.harness.backend.declarations import Declarations, Pins
from fpsim.harness.backend.protocol import BackendError, Unavailable, Unsupported, View, require

__all__ = ["Backend", "BackendError", "Declarations", "Pins", "Unavailable", "Unsupported", "View", "require"]
