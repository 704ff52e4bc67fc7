"""Launching a kernel: on a GPU, in Triton's interpreter, or only as far as compiling it."""

import threading
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

INTERPRETED = bool(triton.knobs.runtime.interpret)


class Launch(NamedTuple):
    kernel: Any  # as compiled
    programs: int


# Set by `aot.compiling`: launches on meta tensors are compiled and collected here.
collected: ContextVar[list[Launch] | None] = ContextVar("collected", default=None)

_interpreter_lock = threading.Lock()


def default_device() -> torch.device:
    """Where kernels run for input that is on the host."""
    if INTERPRETED:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(
            "fastpath.gpu found no GPU. Use fastpath.cpu, or set TRITON_INTERPRET=1 before importing triton "
            "to run these kernels slowly on the CPU"
        )
    return torch.device("cuda", torch.cuda.current_device())


def runs_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "meta" and collected.get() is not None)


def target_of(device: torch.device) -> GPUTarget | None:
    """What kernels for `device` are compiled for; None in the interpreter."""
    if INTERPRETED:
        return None
    return triton.runtime.driver.active.get_current_target() if device.type == "meta" else _gpu_target(device)


@cache
def _gpu_target(device: torch.device) -> GPUTarget:
    with torch.cuda.device(device):
        return triton.runtime.driver.active.get_current_target()


def loop_count(count: int) -> Any:
    """A kernel argument that `range` can take. Triton 3.6's interpreter needs a constant there under NumPy 2.4."""
    return tl.constexpr(count) if INTERPRETED else count


def launch(kernel: Any, programs: int, device: torch.device, /, *args: Any, **options: Any) -> None:
    """Run `programs` instances on the current stream of `device`, with no fused multiply-add that was not written.

    The grid has one axis because the other two end at 65,535.
    """
    if not programs:
        return
    options["enable_fp_fusion"] = False
    if INTERPRETED:
        _interpret(kernel, programs, args, options)
    elif (launches := collected.get()) is not None:
        launches.append(Launch(kernel.run(*args, grid=(programs,), warmup=True, **options), programs))
    else:
        with torch.cuda.device(device):  # Triton launches on the current device, wherever the tensors are
            kernel[(programs,)](*args, **options)


def _interpret(kernel: Any, programs: int, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Without two chores that take two thirds of the interpreter's time and change no result.

    It checks integers for overflow only to discard the verdict, and sets `tl` up anew on entering each device function.
    """
    from unittest.mock import patch

    from triton.runtime import interpreter

    set_up, builder = interpreter._patch_lang, interpreter.interpreter_builder

    def set_up_once(function: Any) -> Any:
        already = function.__name__ != kernel.fn.__name__ and function.__module__.startswith("fastpath.")
        return interpreter._LangPatchScope() if already else set_up(function)

    with (
        _interpreter_lock,  # its state is global
        np.errstate(all="ignore"),
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        patch.object(interpreter, "_patch_lang", set_up_once),
    ):
        kernel[(programs,)](*args, **options)
