"""The kinds of array that a function may take, and the arrays in whatever it returns."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

from fpsim.harness.sources.bare.binding import GLOBAL_SCALE, is_named
from fpsim.records.arguments import WIDE_DTYPES, is_torch, to_numpy, to_torch

KINDS = {"numpy": "NumPy arrays", "torch": "torch tensors", "cuda": "torch tensors on the GPU", "mlx": "MLX arrays"}
DEEPEST_RESULT = 3
_BFLOAT16 = WIDE_DTYPES["bfloat16"]

# The arrays of a result, each under its name or its place.
Named = dict[str, np.ndarray]


class Fp4Pairs(np.ndarray):
    """Bytes that torch is to see as float4_e2m1fn_x2."""


def likely_kinds(module: Any) -> list[str]:
    held = (module, *vars(module).values())
    origins = [one.__name__ if isinstance(one, ModuleType) else getattr(one, "__module__", "") for one in held]
    libraries = {str(origin).partition(".")[0] for origin in origins}
    if "mlx" in libraries:
        return ["mlx", "numpy"]
    uses_torch = any(library.startswith(("torch", "triton")) for library in libraries)
    if uses_torch:
        return ["torch", "cuda", "numpy"]
    return ["numpy", "torch", "cuda"]


def is_available(kind: str) -> bool:
    """So that the lack of torch or of a GPU is never reported as the function's error."""
    if kind not in ("torch", "cuda"):
        return True
    return find_spec("torch") is not None and (kind == "torch" or import_module("torch").cuda.is_available())


def converted(value: Any, kind: str) -> Any:
    """An array, a dtype or a tuple of those, as a function of this kind takes it."""
    if type(value) is tuple:
        return tuple(converted(item, kind) for item in value)
    if isinstance(value, np.dtype) and kind != "numpy":
        if value.name == "float4_e2m1fn":
            return converted(np.empty(1, np.uint8).view(Fp4Pairs), kind).dtype
        return converted(np.empty(1, value), kind).dtype
    if not isinstance(value, np.ndarray):
        return value
    if kind == "numpy":
        return np.asarray(value)
    if kind == "mlx":
        import mlx.core as mx

        if value.dtype == _BFLOAT16:
            return mx.array(value.view(np.uint16)).view(mx.bfloat16)
        return mx.array(value, getattr(mx, value.dtype.name))  # unasked, it would narrow float64
    import torch

    tensor = to_torch(np.asarray(value))
    if kind == "cuda":  # `to` would close the gaps in a view
        tensor = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda").copy_(tensor)
    return tensor.view(torch.float4_e2m1fn_x2) if isinstance(value, Fp4Pairs) else tensor


def named_arrays(result: Any) -> Named:
    """From an array, a tuple, a dict, a record or a tensor subclass."""
    return {name.lstrip("."): array for name, array in _arrays(result, "", DEEPEST_RESULT)}


def _arrays(value: Any, path: str, depth: int) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, float):
        if (name := path.rpartition(".")[2]).isdigit() or is_named(name, GLOBAL_SCALE + "|scale|amax"):
            yield path, np.asarray(value)
        return
    is_array = hasattr(value, "__array__") or hasattr(value, "__dlpack__")
    inner = []
    if depth and (not is_array or _is_tensor_subclass(value)):
        inner = [found for name, item in _members(value) for found in _arrays(item, f"{path}.{name}", depth - 1)]
    yield from inner
    if is_array and not inner and not isinstance(value, type):
        yield path, _on_host(value)


def _is_tensor_subclass(value: Any) -> bool:
    return (
        is_torch(value) and not type(value).__module__.startswith(("torch.nn", "torch._tensor")) and bool(vars(value))
    )


def _members(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))
    if value is None or isinstance(value, str | bytes | int | type | ModuleType):
        return []
    names = getattr(value, "__dict__", None) or [name for name in dir(value) if not name.startswith("_")]
    return [(name.lstrip("_"), getattr(value, name, None)) for name in names]


def _on_host(value: Any) -> np.ndarray:
    if type(value).__module__ != "mlx.core":
        return to_numpy(value)
    import mlx.core as mx

    return np.array(value.view(mx.uint16)).view(_BFLOAT16) if value.dtype == mx.bfloat16 else np.array(value)


def snapshot(array: np.ndarray) -> np.ndarray:
    """A copy with the same strides, since they tell a layout."""
    if not array.size or min(array.strides, default=0) <= 0:
        return array.copy().view(type(array))
    extent = array.itemsize + int(np.dot(np.subtract(array.shape, 1), array.strides))
    copy = np.ndarray(array.shape, array.dtype, np.zeros(extent, np.uint8), strides=array.strides)
    copy[...] = array
    return copy.view(type(array))
