"""Calling a function that may want NumPy arrays or torch tensors."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, TypeVar

from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.arguments import map_arrays
from fpsim.harness.sources.declarations import basis
from fpsim.records.arguments import to_numpy, to_torch

T = TypeVar("T")
_WORDS = {"numpy": "NumPy arrays", "torch": "torch tensors", "cuda": "torch tensors on the GPU"}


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

    def is_optional(self, name: str) -> bool:
        return self.parameters[name].default is not inspect.Parameter.empty

    def named(self, **options: Any) -> dict[str, Any]:
        """Those of the options that the function has a parameter for."""
        return {name: value for name, value in options.items() if name in self.parameters}


@contextmanager
def matrices_at_least(shape: tuple[int, ...]) -> Iterator[None]:
    """Most kernels take only matrices, and need not say so."""
    try:
        yield
    except NotImplementedError:
        raise
    except Exception as error:
        if len(shape) == 2:
            raise
        raise NotImplementedError("tensors that are not matrices, on which it raises") from error
