"""Reading a user's tensors from checkpoints, and from .npy, .npz and .pt files."""

import pickle
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from fpsim.checkpoints.files import Source, locate, open_files
from fpsim.checkpoints.names import leaf, parent
from fpsim.checkpoints.stored import FLOATS, Stored, read_safetensors
from fpsim.records.arguments import CAST_DTYPES, is_torch, to_numpy

_SCALE = re.compile(r"scale|zero_point|biases|amax|absmax")


@contextmanager
def _reading(path: Path, kinds: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot read {path} as {kinds}: {error}") from error


class _Entry(NamedTuple):
    dtype: str
    ndim: int
    read: Callable[[], np.ndarray]


class Weights:
    """The float tensors of a file, folder, index or Hub id, less the scales of weights that are quantized already.

    Raises ValueError, with the cause, if there are none. `passed_over` says in words what is not among them.
    """

    def __init__(self, source: Source) -> None:
        entries, files_left = _entries(source)
        narrow = {name: entry for name, entry in entries.items() if entry.dtype not in CAST_DTYPES}
        owners = {above for name, entry in narrow.items() if entry.ndim > 1 for above in _modules_above(name)}
        scales = {name for name in entries if _SCALE.search(leaf(name)) and parent(name) in owners}
        self._entries = {name: entry for name, entry in entries.items() if name not in narrow and name not in scales}
        left = defaultdict(list)
        for name, entry in entries.items():
            if name not in self._entries:
                left["of scales" if name in scales else f"in {entry.dtype}"].append(name)
        self.passed_over = [
            f"passed over {len(names)} {'tensor' if len(names) == 1 else 'tensors'} {why}, such as {names[0]}"
            for why, names in left.items()
        ]
        self.passed_over += [f"passed over {name}, which is not among the model's shards" for name in files_left]
        if not self._entries:
            nothing = f"{source} holds no float32, float16, bfloat16 or float64 tensor"
            raise ValueError("; ".join([nothing, *self.passed_over]))

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def __iter__(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each with its name, one in memory at a time."""
        for name, entry in self._entries.items():
            yield name, np.array(entry.read(), CAST_DTYPES[entry.dtype], order="C")


def float_tensor_names(path: Source) -> list[str]:
    return Weights(path).names


def float_tensors(path: Source) -> Iterator[tuple[str, np.ndarray]]:
    return iter(Weights(path))


def _modules_above(name: str) -> list[str]:
    """Its own, and the next, which holds an attention's KV scales."""
    return [parent(name), parent(parent(name)) or parent(name)]


def _entries(source: Source) -> tuple[dict[str, _Entry], list[str]]:
    """The tensors, and the names of the files in a folder that are not read."""
    path = locate(source)
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix not in (".npy", ".npz", ".pt", ".pth", ".bin"):
        files = open_files(path, whole=False)
        return {name: _stored_entry(files.tensors[name]) for name in sorted(files.tensors)}, files.passed_over
    with _reading(path, suffix):
        readers: dict[str, Callable[[], np.ndarray]]
        if suffix == ".npy":
            readers = {path.stem: partial(_load_npy, path)}
        elif suffix == ".npz":
            with zipfile.ZipFile(path) as file:
                readers = {name.removesuffix(".npy"): partial(_from_npz, path, name) for name in file.namelist()}
        else:
            readers = {name: array.view for name, array in named_arrays(_load_pt(path))}
        arrays = ((name, read, read()) for name, read in readers.items())
        return {name: _Entry(array.dtype.name, array.ndim, read) for name, read, array in arrays}, []


def _stored_entry(tensor: Stored) -> _Entry:
    return _Entry(
        np.dtype(FLOATS[tensor.dtype]).name if tensor.is_float else tensor.dtype, len(tensor.shape), tensor.read
    )


def _from_npz(path: Path, member: str) -> np.ndarray:
    with zipfile.ZipFile(path) as file:
        return _from_npy(file.read(member))


def all_tensors(path: Path) -> dict[str, np.ndarray]:
    """Everything in an .npz, .safetensors or .pt file. Narrow floats may come as their bytes."""
    if path.suffix.lower() == ".safetensors":
        return {name: np.array(tensor.read()) for name, tensor in sorted(read_safetensors(path)[0].items())}
    with _reading(path, ".npz, .safetensors or .pt"):
        match path.suffix.lower():
            case ".npz":
                with zipfile.ZipFile(path) as file:
                    return {name.removesuffix(".npy"): _from_npy(file.read(name)) for name in file.namelist()}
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


def _load_pt(path: Path) -> Any:
    try:
        import torch
    except ImportError:
        raise ValueError("reading .pt needs torch; save it as .npz or .safetensors, or pip install torch") from None
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, EOFError, KeyError, IndexError):
        raise ValueError(
            "it is damaged, or holds objects besides tensors, and loading those could run code; save a dict of tensors"
        ) from None
