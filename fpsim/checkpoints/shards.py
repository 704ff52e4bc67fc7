"""Safetensors files that are laid out first and filled in pieces. The library writes only from whole tensors."""

import json
import shutil
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fpsim.checkpoints.files import INDEX, WEIGHTS

_BITS = {"BOOL": 8, "BF16": 16, "C64": 64}


class Slot(NamedTuple):
    """The place of a tensor. `dtype` is by safetensors' name."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def bits(self) -> int:
        return _BITS.get(self.dtype) or int(self.dtype[1:].partition("_")[0])

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.bits // 8


class Shards:
    """Several threads may write at once, each to tensors of its own."""

    def __init__(self, folder: Path, shards: Sequence[Sequence[Slot]], metadata: dict[str, str] | None = None) -> None:
        self._metadata = (metadata or {}) | {"format": "pt"}
        slots = [slot for shard in shards for slot in shard]
        self.nbytes = sum(slot.nbytes for slot in slots)
        if self.nbytes > (free := shutil.disk_usage(folder).free):
            raise ValueError(f"the checkpoint needs {self.nbytes / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} free")
        self._places: dict[str, tuple[Path, int, int]] = {}  # of the bytes still to be written
        for number, shard in enumerate(shards, 1):
            name = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            self._lay_out(folder / name, shard)
        if len(shards) > 1:
            places = {name: path.name for name, (path, _, _) in sorted(self._places.items())}
            write_json(folder / INDEX, {"metadata": {"total_size": self.nbytes}, "weight_map": places})

    def _lay_out(self, path: Path, slots: Sequence[Slot]) -> None:
        entries: dict[str, dict[str, Any]] = {}
        end = 0
        for slot in sorted(slots, key=lambda slot: (-slot.bits, slot.name)):  # which aligns every tensor
            if slot.name in entries or slot.name in self._places:
                raise ValueError(f"two tensors would be named {slot.name}")
            entries[slot.name] = {"dtype": slot.dtype, "shape": slot.shape, "data_offsets": (end, end + slot.nbytes)}
            end += slot.nbytes
        header = json.dumps({"__metadata__": self._metadata, **entries}, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        for name, entry in entries.items():
            first, last = (8 + len(header) + offset for offset in entry["data_offsets"])
            self._places[name] = path, first, last

    def append(self, slot: Slot, array: np.ndarray) -> None:
        """Writes the tensor's next bytes."""
        path, first, last = self._places[slot.name]
        with path.open("r+b") as file:
            file.seek(first)
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self._places[slot.name] = path, first + array.nbytes, last

    def require_full(self) -> None:
        for name, (_, first, last) in self._places.items():
            if first != last:
                raise ValueError(f"{name} is not the size that was planned, so its source changed while it was read")


def write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")
