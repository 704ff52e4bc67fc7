"""A user's own tensors, from safetensors or .npy files, one in memory at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from fpsim.records.arguments import CAST_DTYPES

_FLOATS = ("F64", "F32", "F16", "BF16")


def tensor_names(path: Path) -> list[str]:
    """The float tensors in a file; raises ValueError, with the cause, if it has none or cannot be read."""
    try:
        if path.suffix.lower() == ".npy":
            names = [path.stem] if _load_npy(path).dtype.name in CAST_DTYPES else []
        else:
            with safe_open(path, "numpy") as file:
                names = [name for name in file.keys() if file.get_slice(name).get_dtype() in _FLOATS]  # noqa: SIM118
    except (OSError, ValueError, EOFError, SafetensorError) as error:
        raise ValueError(f"cannot read {path} as safetensors or .npy: {error}") from error
    if not names:
        raise ValueError(f"{path} holds no float32, float16, bfloat16 or float64 tensor")
    return names


def read_tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each float tensor with its name. Integer and already quantized tensors are passed over."""
    for name in tensor_names(path):
        if path.suffix.lower() == ".npy":
            stored = _load_npy(path)
            yield name, np.array(stored, CAST_DTYPES[stored.dtype.name], order="C")
        else:
            with safe_open(path, "numpy") as file:
                yield name, file.get_tensor(name)


def _load_npy(path: Path) -> np.ndarray:
    stored = np.lib.format.open_memmap(path, "r")
    # np.save writes bfloat16 as two anonymous bytes.
    return stored.view(CAST_DTYPES["bfloat16"]) if stored.dtype == "V2" else stored
