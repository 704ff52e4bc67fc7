"""Reading a user's tensors from safetensors, .npy, .npz and .pt files."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, deserialize, safe_open

from fpsim.records.arguments import CAST_DTYPES, is_torch, to_numpy

_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_INTEGERS = {f"{name[0].upper()}{bits}": f"{name}{bits}" for name in ("int", "uint") for bits in (8, 16, 32, 64)}


@contextmanager
def _reading(path: Path, kinds: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, RuntimeError, SafetensorError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot read {path} as {kinds}: {error}") from error


def float_tensor_names(path: Path) -> list[str]:
    """Raises ValueError, with the cause, if the file has none or cannot be read."""
    with _reading(path, "safetensors or .npy"):
        if path.suffix.lower() == ".npy":
            names = [path.stem] if _load_npy(path).dtype.name in CAST_DTYPES else []
        else:
            with safe_open(path, "numpy") as file:
                names = [name for name in file.keys() if file.get_slice(name).get_dtype() in _FLOATS]  # noqa: SIM118
    if not names:
        raise ValueError(f"{path} holds no float32, float16, bfloat16 or float64 tensor")
    return names


def float_tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each with its name, one in memory at a time. Integer and already quantized tensors are passed over."""
    for name in float_tensor_names(path):
        if path.suffix.lower() == ".npy":
            stored = _load_npy(path)
            yield name, np.array(stored, CAST_DTYPES[stored.dtype.name], order="C")
        else:
            with safe_open(path, "numpy") as file:
                yield name, file.get_tensor(name)


def all_tensors(path: Path) -> dict[str, np.ndarray]:
    """Everything in an .npz, .safetensors or .pt file. Narrow floats may come as their bytes."""
    with _reading(path, ".npz, .safetensors or .pt"):
        match path.suffix.lower():
            case ".npz":
                with zipfile.ZipFile(path) as file:
                    return {name.removesuffix(".npy"): _from_npy(file.read(name)) for name in file.namelist()}
            case ".safetensors":
                return {name: _from_bytes(**stored) for name, stored in sorted(deserialize(path.read_bytes()))}
            case ".pt" | ".pth":
                return dict(named_arrays(_load_pt(path)))
        raise ValueError("its name ends in none of these")


def named_arrays(value: Any, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The tensors and numbers in nested dicts and lists, under their dotted paths."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_arrays(item, f"{name}.{key}" if name else str(key))
    elif is_torch(value) or hasattr(value, "__array__") or isinstance(value, float):
        yield name or "tensor", to_numpy(value)


def _load_npy(path: Path) -> np.ndarray:
    return _typed(np.lib.format.open_memmap(path, "r"))


def _from_npy(data: bytes) -> np.ndarray:
    """NumPy saves float8_e5m2 under a type that it cannot load."""
    header, key, body = data.partition(b"'fortran_order'")
    stored = np.lib.format.read_array(BytesIO(header.replace(b"'<f1'", b"'|u1'") + key + body))
    return _typed(stored if stored.dtype.isnative else stored.astype(stored.dtype.newbyteorder()))


def _typed(stored: np.ndarray) -> np.ndarray:
    """NumPy saves ml_dtypes' types as anonymous bytes, and only bfloat16 has two."""
    if stored.dtype.kind != "V" or stored.itemsize > 2:
        return stored
    return stored.view(ml_dtypes.bfloat16 if stored.itemsize == 2 else np.uint8)


def _from_bytes(dtype: str, shape: list[int], data: bytes) -> np.ndarray:
    array = np.frombuffer(data, (_FLOATS | _INTEGERS).get(dtype, "uint8"))
    return array.reshape(*shape[:-1], -1) if dtype == "F4" else array.reshape(shape)  # F4's shape counts nibbles


def _load_pt(path: Path) -> Any:
    try:
        import torch
    except ImportError:
        raise ValueError("reading .pt needs torch; save it as .npz or .safetensors, or pip install torch") from None
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, KeyError, IndexError):
        raise ValueError(
            "it is damaged, or holds objects besides tensors, and loading those could run code; save a dict of tensors"
        ) from None
