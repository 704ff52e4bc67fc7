"""A Triton driver whose device is the emulator. Triton compiles and launches as it would for the real one."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from fpsim.emulator.errors import UnsupportedInstruction
from fpsim.emulator.kernel import Kernel
from fpsim.emulator.replacing import replaced
from fpsim.emulator.session import TARGETS, Emulation, current
from fpsim.emulator.threads import WARP

_FLOATS = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "fp64": np.float64}
# Code that sizes its grid by the device must get some answer. This is an H100's.
MULTIPROCESSORS = 132


def _passed(name: str, kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """The kernel's parameters for one argument: none for a constant, and several for a tuple."""
    if isinstance(kind, tuple):
        for member_kind, member in zip(kind, value, strict=True):
            yield from _passed(name, member_kind, member)
    elif kind.startswith("*"):
        yield name, value if hasattr(value, "untyped_storage") else getattr(value, "base", value)  # triton.reinterpret
    elif kind in _FLOATS:
        yield name, _FLOATS[kind](value)
    elif kind[0] in "iu":
        yield name, int(value)
    elif kind != "constexpr":
        raise UnsupportedInstruction(f"the emulator has no model of an argument of type {kind}")


@lru_cache(maxsize=256)
def _kernel(digest: str, file_name: str, name: str, argument_names: tuple[str, ...]) -> Kernel:
    from triton.runtime.cache import get_cache_manager

    return Kernel(
        Path(get_cache_manager(digest).get_file(file_name)).read_text(),
        name,
        argument_names=argument_names,
        shares_copies=True,
    )


@dataclass
class _Launcher:
    source: Any
    metadata: Any

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        metadata, signature = self.metadata, self.source.signature
        values = rest[-len(signature) :] if signature else ()  # before them come a stream, handles and hooks
        passed = [each for entry in zip(signature, signature.values(), values, strict=True) for each in _passed(*entry)]
        kernel = _kernel(
            metadata.hash, f"{self.source.name[:150]}.ptx", metadata.name, tuple(name for name, _ in passed)
        )
        if metadata.num_ctas > 1:
            raise UnsupportedInstruction("the emulator has no model of clusters (num_ctas > 1)")
        scratch = [np.zeros(x * y * z * metadata.global_scratch_size, np.uint8), None]  # Triton's own two parameters
        kernel[(x, y, z), metadata.num_warps * WARP, metadata.shared](*(value for _, value in passed), *scratch)


@dataclass
class _Driver:
    emulation: Emulation
    launcher_cls = _Launcher

    @property
    def utils(self) -> "_Driver":
        return self

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.emulation.capability, WARP)

    def get_current_device(self) -> str:
        return self.emulation.target  # the key of Triton's caches

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_device_properties(self, device: object) -> dict[str, int]:
        shared = TARGETS[self.emulation.target] * 1024
        return {
            "max_shared_mem": shared,
            "multiprocessor_count": MULTIPROCESSORS,
            "warpSize": WARP,
            "max_num_regs": 65536,
        }

    def load_binary(self, *binary: object) -> tuple[None, None, int, int, int]:
        """No module and no function, so nothing is unloaded later; then registers, spills and most threads."""
        return None, None, 1, 0, 1024

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return _same_time


def _same_time(*call: object, **options: object) -> list[float]:
    """So an autotuner takes its first configuration, and compiles no other."""
    current().autotuned = True
    return [1.0] * 3


@contextmanager
def driving(emulation: Emulation) -> Iterator[None]:
    if "triton" not in sys.modules:
        os.environ.pop("TRITON_INTERPRET", None)  # read when triton is imported
    import triton

    if not isinstance(triton.language.max, triton.JITFunction):
        raise RuntimeError("kernels cannot be emulated in a process that imported triton with TRITON_INTERPRET set")
    with (
        triton.knobs.runtime.scope(),
        triton.knobs.cache.scope(),
        replaced(triton.runtime.driver, _active=_Driver(emulation)),
    ):
        triton.knobs.runtime.interpret = False
        triton.knobs.cache.dir = str(Path(triton.knobs.cache.dir, "emulated"))  # no real autotuner may find our times
        yield
