"""What stands in for a GPU while a backend runs: the emulator, Triton's interpreter, or nothing."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from fpsim.emulator import Emulation, KernelFault, emulating
from fpsim.harness.core.errors import Faulted, Unsupported
from fpsim.harness.sources.declarations import Declarations

# A first call compiles, which takes minutes on a busy machine.
EMULATED_CALL_TIMEOUT = 600
# The interpreter takes milliseconds for each program, so a call on more elements could be taken for a hang.
INTERPRETED_ELEMENTS = 1 << 18
INTERPRETED = "interpreted on the CPU, not run on a GPU"
_MENDED = (
    "the interpreter's casts and bfloat16 arithmetic were mended for this run. It still differs from compiled code, "
    "which --emulate sm_90 checks"
)


def _is_interpreting() -> bool:
    return "triton.runtime.interpreter" in sys.modules and sys.modules["triton"].knobs.runtime.interpret


def mended_interpreter() -> AbstractContextManager:
    """It does nothing unless Triton's interpreter is in use."""
    if not _is_interpreting():
        return nullcontext()
    from fpsim.emulator.interpreter import mended

    return mended()


class StandIn:
    def __init__(self, target: str | None) -> None:
        self._target, self._mends = target, False

    @contextmanager
    def running(self, rounding: str) -> Iterator[Emulation | None]:
        """Gives the record of the emulation, if there is one."""
        if self._target is not None:
            with emulating(self._target, rounding, torch_cuda=True) as emulation, _reported(emulation):
                yield emulation
        elif self._mends:
            with mended_interpreter():
                yield None
        else:
            yield None

    def adopt(self, module: Any, declared: Declarations) -> Declarations:
        """The declarations of a backend that has just been loaded, with where it runs."""
        constants = declared.constants
        # Of the built-in backends, one needs no mending and the other is there to show the interpreter's bugs.
        built_in = str(getattr(module, "__name__", "")).startswith("fpsim.backends.")
        if self._target is not None:
            constants = (
                {"CALL_TIMEOUT": EMULATED_CALL_TIMEOUT} | constants | {"DEVICE": Emulation(self._target).description}
            )
        elif _is_interpreting() and not built_in:
            self._mends = True
            remarks = {"DEVICE": INTERPRETED, "CONVENTIONS": [*constants.get("CONVENTIONS", ()), _MENDED]}
            constants = {"MAX_ELEMENTS": INTERPRETED_ELEMENTS} | constants | remarks
        return replace(declared, constants=constants)


@contextmanager
def _reported(emulation: Emulation) -> Iterator[None]:
    """What stopped a kernel ends the call, even if the backend caught it and fell back on other code."""
    try:
        yield
    except Exception:
        if emulation.stopped_by is None:
            raise
    if isinstance(stopped_by := emulation.stopped_by, KernelFault):
        raise Faulted(stopped_by.kind, str(stopped_by))
    if stopped_by is not None:
        raise Unsupported(str(stopped_by))
