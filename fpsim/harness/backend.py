"""The earlier import path of `fpsim.testing.require`, which adapters may use."""

from fpsim.harness.core.errors import require

__all__ = ["require"]
