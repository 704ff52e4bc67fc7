"""Calling a function that may want NumPy arrays or torch tensors, and reading the arrays it returns."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from fpsim.codec import code_values
from fpsim.harness.backend.host import map_arrays
from fpsim.harness.backend.protocol import BackendError
from fpsim.records import Format
from fpsim.records.arguments import to_numpy, to_torch

T = TypeVar("T")
_WORDS = {"numpy": "NumPy arrays", "torch": "torch tensors", "cuda": "torch tensors on the GPU"}


def basis(pinned: object) -> str:
    return "declared" if pinned else "detected"


def _uses_torch(module: ModuleType) -> bool:
    origins = (v.__name__ if isinstance(v, ModuleType) else getattr(v, "__module__", "") for v in vars(module).values())
    return any(str(origin).startswith(("torch", "triton")) for origin in origins)


class Caller:
    def __init__(self, function: Callable[..., Any], module: ModuleType, arrays: str | None) -> None:
        self.function, self.pinned = function, arrays
        self.order = [arrays] if arrays else ["torch", "cuda", "numpy"] if _uses_torch(module) else list(_WORDS)
        self.arrays = self.order[0]
        self.parameters: dict[str, inspect.Parameter] = {}
        with suppress(TypeError, ValueError):  # compiled functions have no signature
            found = inspect.signature(function).parameters
            self.parameters = {n: p for n, p in found.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    @property
    def convention(self) -> str:
        return f"takes {_WORDS[self.arrays]} ({basis(self.pinned)})"

    def settle(self, trial: Callable[[], T]) -> T:
        """Finds the kind of array on which `trial` runs. If none does, the likeliest kind's error stands."""
        errors = []
        for self.arrays in self.order:  # noqa: B020
            try:
                return trial()
            except BackendError:
                raise  # it ran, and returned something unreadable
            except Exception as error:
                errors.append(error)
        raise errors[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.arrays != "numpy":
            device = "cuda" if self.arrays == "cuda" else "cpu"
            args, kwargs = map_arrays(lambda array: to_torch(array).to(device), (args, kwargs))
        return map_arrays(to_numpy, self.function(*args, **kwargs))

    def named(self, **options: Any) -> dict[str, Any]:
        """Those of the options that the function has a parameter for."""
        return {name: value for name, value in options.items() if name in self.parameters}


def as_bytes(array: np.ndarray, fmt: Format, what: str) -> np.ndarray:
    """Codes or packed bytes, from any one-byte dtype, from wider integers, or from floats that the format holds."""
    if array.itemsize == 1:
        return array.view(np.uint8)
    if array.dtype.kind in "iu":
        if array.size and not 0 <= array.min() <= array.max() <= 255:
            raise BackendError(f"returned {what} as {array.dtype}, with values that are not bytes; view them as uint8")
        return array.astype(np.uint8)
    table, values = code_values(fmt), array.astype(np.float32)
    order = np.argsort(table.view(np.uint32))
    codes = order[np.searchsorted(table.view(np.uint32)[order], values.view(np.uint32)).clip(0, table.size - 1)]
    codes = np.where(values == 0, np.signbit(values) * fmt.sign_mask * (fmt.specials != "fnuz"), codes)
    codes = np.where(np.isnan(values), fmt.max_code if fmt.nan_code is None else fmt.nan_code, codes)
    if (stray := (table[codes] != values) & ~np.isnan(values)).any():
        raise BackendError(f"returned {what} as floats, and {values[stray][0]} is not a value of {fmt}")
    return codes.astype(np.uint8)
