"""Tensors where they lie in a safetensors or GGUF file."""

import json
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

# By safetensors' names. Any other type is read as bytes.
FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
INTEGERS = {
    f"{kind[0].upper()}{bits}": np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
_DTYPES: dict[str, Any] = FLOATS | INTEGERS
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Stored:
    """`shape` counts elements, even where they take less than a byte each."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    nbytes: int

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def read(self) -> np.ndarray:
        """A read-only map of the file: only the part that is used takes memory, and only while the array lives."""
        dtype = _DTYPES.get(self.dtype, np.uint8)
        if not self.nbytes:
            return np.empty(self.shape, dtype)
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), lead + self.nbytes, access=mmap.ACCESS_READ, offset=self.offset - lead)
        return np.frombuffer(mapped, dtype, offset=lead).reshape((*self.shape[:-1], -1) if self.shape else ())

    def pieces(self, nbytes: int) -> Iterator[np.ndarray]:
        """Flat, and each in a map of its own, so that a tensor of any size takes the memory of one piece."""
        for start in range(0, self.nbytes, nbytes):
            yield replace(self, shape=(-1,), offset=self.offset + start, nbytes=min(nbytes, self.nbytes - start)).read()


def read_safetensors(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and the metadata. The library checks the file, but gives NumPy neither FP8 nor a map."""
    opening = _opening(path)
    start = 8 + int.from_bytes(opening[:8], "little")
    try:
        with safe_open(path, "numpy") as checked:
            metadata = checked.metadata() or {}
    except SafetensorError as error:
        header_is_cut = opening[8:9] in (b"{", b"") and start > path.stat().st_size
        if header_is_cut or "incomplete" in str(error).lower():
            raise ValueError(f"cannot read {path}: it is truncated, or not the size that its header gives") from None
        why = error if opening[8:9] == b"{" else "it does not start as one does"
        raise ValueError(f"cannot read {path} as a safetensors file: {why}") from None
    with path.open("rb") as file:
        file.seek(8)
        header = json.loads(file.read(start - 8))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        first, last = entry["data_offsets"]
        tensors[name] = Stored(name, entry["dtype"], tuple(entry["shape"]), path, start + first, last - first)
    return tensors, metadata


def read_gguf(path: Path) -> tuple[dict[str, Stored], dict[str, Any]]:
    """The tensors, with their axes in NumPy's order, and the fields that are not lists."""
    from gguf import GGUFReader, GGUFValueType

    if not _opening(path).startswith(b"GGUF"):
        raise ValueError(f"cannot read {path}: it does not start as a GGUF file does")
    try:
        reader = GGUFReader(path)
        fields = {key: f.contents() for key, f in reader.fields.items() if f.types[0] != GGUFValueType.ARRAY}
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise ValueError(f"cannot read {path} as GGUF, so it is truncated or damaged: {error}") from None
    if reader.byte_order != "I":
        raise ValueError(f"cannot read {path}: its byte order is not this machine's")
    tensors = [
        Stored(t.name, t.tensor_type.name, tuple(t.shape[::-1].tolist()), path, t.data_offset, t.n_bytes)
        for t in reader.tensors
    ]
    return {tensor.name: tensor for tensor in tensors}, fields


def _opening(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            opening = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if opening == _LFS_POINTER:
        raise ValueError(f"cannot read {path}: it is a Git LFS pointer, not the tensors; run `git lfs pull`")
    return opening
