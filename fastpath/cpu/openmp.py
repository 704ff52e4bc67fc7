"""Borrows torch's OpenMP threads. They spin for milliseconds after each of its calls, on the cores that ours need."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

_TASK = ctypes.CFUNCTYPE(None, ctypes.py_object)
_SOFT_PAUSE = 1  # omp_pause_soft
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC

_borrowed = False


def team_size() -> int:
    """How many threads torch runs on, if they can be borrowed; otherwise 1."""
    get_num_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return 1 if get_num_threads is None or _runtime() is None else get_num_threads()


def run_on_team(work: Callable[[], None], size: int) -> None:
    """Calls `work`, which must not raise, on each thread of the team. Another `size` than torch's would rebuild it."""
    global _borrowed
    _borrowed = True
    _runtime().GOMP_parallel(_call, ctypes.py_object(work), size, 0)


@_TASK
def _call(work: Callable[[], None]) -> None:
    work()


@cache
def _runtime() -> Any:
    """None in a forked child, where GNU's runtime would wait for ever for the parent's threads."""
    if sys.platform != "linux" or _is_forked():
        return None
    try:
        # A lookup in a library searches those that it links to, so this finds torch's runtime among any others.
        runtime = ctypes.CDLL(sys.modules["torch"]._C.__file__, os.RTLD_NOLOAD | os.RTLD_LAZY)
    except (OSError, AttributeError):
        return None
    return runtime if hasattr(runtime, "GOMP_parallel") and hasattr(runtime, "omp_pause_resource_all") else None


def _is_forked() -> bool:
    """The kernel knows even of a fork before this module was imported. One that reports no flags cannot be trusted."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (OSError, ValueError, IndexError):
        return True
    return not flags or bool(flags & _FORKED_WITHOUT_EXEC)


def _end_team() -> None:
    """A team that only we had started would hang a child's first torch call. The parent starts another when it must."""
    if _borrowed and (runtime := _runtime()) is not None:
        runtime.omp_pause_resource_all(_SOFT_PAUSE)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_team, after_in_child=_runtime.cache_clear)
