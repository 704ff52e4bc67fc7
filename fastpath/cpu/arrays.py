"""Between callers' arrays and the flat ones that kernels take."""

from math import prod
from typing import Any

import ml_dtypes
import numpy as np

from fastpath.cpu.strides import copy_into
from fpsim.records import Recipe
from fpsim.records.arguments import as_global_scale, as_input, to_numpy

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# Numba has no 16-bit floats, so each travels as an integer type of its own.
_CARRIERS: dict[np.dtype, np.dtype] = {BFLOAT16: np.dtype(np.uint16), np.dtype(np.float16): np.dtype(np.int16)}
_ALWAYS_VALID = {np.dtype(np.float32), *_CARRIERS}
_HUGE_PAGE = 2 << 20


def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty`, but a large array starts on a huge page, which spares it hundreds of faults on small ones."""
    size = prod(shape) * np.dtype(dtype).itemsize
    if size < 2 * _HUGE_PAGE:  # NumPy asks the system for huge pages from this size up
        return np.empty(shape, dtype)
    room = np.empty(size + _HUGE_PAGE, np.uint8)
    start = -room.ctypes.data % _HUGE_PAGE
    return room[start : start + size].view(dtype).reshape(shape)


def as_floats(x: Any, *, cast: bool) -> np.ndarray:
    """`as_input`, without the microseconds that it spends on naming a usual dtype."""
    return x if type(x) is np.ndarray and x.dtype in _ALWAYS_VALID else as_input(x, cast=cast)


def as_scale(global_scale: Any, recipe: Recipe, shape: tuple[int, ...]) -> np.ndarray:
    """`as_global_scale`, likewise quick for a single number that is plainly valid."""
    given = to_numpy(global_scale)
    if recipe.scheme.two_level and given.shape == () and given.dtype.char in "fd" and 1e-38 < float(given) < 1e38:
        return given.astype(np.float32)
    return as_global_scale(given, recipe, shape)


def target(array: np.ndarray) -> np.ndarray:
    """A flat view of a contiguous array, of a type that Numba has."""
    return array.ravel().view(_CARRIERS.get(array.dtype, array.dtype))


def source(array: np.ndarray) -> np.ndarray:
    """`target` for an array of any strides. It is always read-only: Numba would compile a kernel for each kind."""
    if not array.flags.c_contiguous:
        strided, array, bits = array, allocate(array.shape, array.dtype), f"u{array.itemsize}"
        copy_into(array.view(bits), strided.view(bits))
    flat = target(array)
    flat.setflags(write=False)
    return flat
