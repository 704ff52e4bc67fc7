"""How CPU kernels are compiled and cached."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from numba.core.caching import FunctionCache


def kernel(function: Callable[..., Any]) -> Any:
    """`numba.njit` without the GIL, with IEEE division, and cached on disk wherever Numba finds a place to write."""
    # Numba notices edits to a kernel's own file only, and names cache entries after the function.
    sources = _with_imports(sys.modules[function.__module__], {})
    digest = hashlib.sha256(b"".join(sources[name] for name in sorted(sources)))
    function.__qualname__ += f"_{digest.hexdigest()[:8]}"
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # neither the install nor the user's cache directory is writable
        compiled._cache = _CheckedCache(function)
    return compiled


class _CheckedCache(FunctionCache):
    """Two processes that save at once can leave one's index pointing at the other's code, for another dtype."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        found = super().load_overload(signature, context)
        return found if found is not None and found.signature.args == tuple(signature) else None


def _with_imports(module: ModuleType, sources: dict[str, bytes]) -> dict[str, bytes]:
    """The source of `module` and of the CPU modules that it draws on."""
    sources[module.__name__] = Path(str(module.__file__)).read_bytes()
    for value in list(vars(module).values()):
        name = value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", ""))
        if name.startswith("fastpath.cpu.") and name not in sources:
            _with_imports(sys.modules[name], sources)
    return sources
