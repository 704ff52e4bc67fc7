"""Launching a kernel: through Triton's active driver, in its interpreter, or only as far as compiling it.

The driver says where tensors must be. A GPU's names that GPU, and the emulator's names the CPU.
"""

import threading
from contextlib import nullcontext
from contextvars import ContextVar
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
    try:
        driver = triton.runtime.driver.active
    except RuntimeError as error:
        raise RuntimeError(
            "fastpath.gpu found no GPU. Use fastpath.cpu. To run these kernels slowly on the CPU, use "
            "fpsim.emulator.emulating, or set TRITON_INTERPRET=1 before importing triton"
        ) from error
    return driver.get_active_torch_device()


def runs_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "meta" and collected.get() is not None)


def target_of(device: torch.device) -> GPUTarget | None:
    """What kernels for `device` are compiled for; None in the interpreter."""
    if INTERPRETED:
        return None
    return _gpu_target(device) if device.type == "cuda" else triton.runtime.driver.active.get_current_target()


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
        with _interpreter_lock, np.errstate(all="ignore"):  # its state is global
            kernel[(programs,)](*args, **options)
    elif (launches := collected.get()) is not None:
        launches.append(Launch(kernel.run(*args, grid=(programs,), warmup=True, **options), programs))
    else:
        # Triton launches on the current GPU, wherever the tensors are.
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            kernel[(programs,)](*args, **options)
