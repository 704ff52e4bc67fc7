"""Between callers' arrays and the flat ones that kernels take."""

from typing import Any

import ml_dtypes
import numpy as np

from fpsim.records.arguments import as_input

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# Numba has no 16-bit floats, so each travels as an integer type of its own.
_CARRIERS: dict[np.dtype, np.dtype] = {BFLOAT16: np.dtype(np.uint16), np.dtype(np.float16): np.dtype(np.int16)}
_ALWAYS_VALID = {np.dtype(np.float32), *_CARRIERS}


def as_floats(x: Any, *, cast: bool) -> np.ndarray:
    """`as_input`, without the microseconds that it spends on naming a usual dtype."""
    return x if type(x) is np.ndarray and x.dtype in _ALWAYS_VALID else as_input(x, cast=cast)


def target(array: np.ndarray) -> np.ndarray:
    """The elements in row-major order, as a view if `array` is contiguous."""
    return array.ravel().view(_CARRIERS.get(array.dtype, array.dtype))


def source(array: np.ndarray) -> np.ndarray:
    """`target`, but always read-only: Numba would compile a kernel once for each kind."""
    flat = target(array)
    flat.setflags(write=False)
    return flat


def to_torch(array: np.ndarray) -> Any:
    """A tensor that shares the array's memory."""
    import torch

    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
