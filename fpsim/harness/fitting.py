"""Fitting inputs to what a backend says it takes."""

from math import lcm

import numpy as np

from fpsim.harness.backend import Declarations, Unsupported
from fpsim.records import Quantized, Scheme


def require_dtype(declared: Declarations, dtype: np.dtype) -> None:
    if dtype.name not in declared.dtypes:
        raise Unsupported(f"{dtype.name} input, which the backend does not take")


def whole_blocks(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape with its short blocks filled out."""
    sizes = [1] * len(shape) + [size or 1 for size in scheme.block]
    return tuple(-(-n // size) * size for n, size in zip(shape, sizes[len(sizes) - len(shape) :], strict=True))


def padded(array: np.ndarray, shape: tuple[int, ...], mode: str = "constant") -> np.ndarray:
    if array.shape == shape:
        return array
    return np.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)], mode)  # type: ignore[call-overload]


def _aligned(declared: Declarations, scheme: Scheme, shape: tuple[int, ...], keep_shape: bool) -> tuple[int, ...]:
    rows, columns = (size or 1 for size in scheme.block) if declared.whole_blocks else declared.multiple_of
    if len(shape) != (declared.ndim or len(shape)) or len(shape) < 1 + (rows > 1):
        raise Unsupported("tensors that are not matrices")
    aligned = list(shape)
    for axis, multiple in ((-2, rows), (-1, columns)):
        if multiple > 1 and shape[axis] % multiple:
            if keep_shape:
                raise Unsupported(f"shapes that are not multiples of {rows}x{columns}")
            step = lcm(multiple, scheme.block[axis] or 1)
            aligned[axis] = -(-shape[axis] // step) * step
    return tuple(aligned)


def _repeated(array: np.ndarray, scheme: Scheme, shape: tuple[int, ...]) -> np.ndarray:
    """Whole blocks are repeated, since blocks of zeros would be a test of their own."""
    return padded(padded(array, tuple(map(min, whole_blocks(scheme, array.shape), shape))), shape, "wrap")


def fit(x: np.ndarray, scheme: Scheme, declared: Declarations, *, keep_shape: bool = False) -> np.ndarray:
    """`x`, grown to the backend's alignment. `keep_shape` is for cases that are about their shape."""
    require_dtype(declared, x.dtype)
    return _repeated(x, scheme, _aligned(declared, scheme, x.shape, keep_shape))


def fit_quantized(q: Quantized, declared: Declarations, *, keep_shape: bool = False) -> Quantized:
    scheme = q.recipe.scheme
    shape = _aligned(declared, scheme, q.shape, keep_shape)
    if shape == q.shape:
        return q
    scales = padded(q.scales, scheme.scales_shape(shape), "wrap")
    return Quantized(_repeated(q.codes, scheme, shape), scales, q.global_scale, q.recipe)


def advice(scheme: Scheme, shape: tuple[int, ...], dtype: np.dtype | None = None) -> str:
    """For an error on an unusual input: how a backend says that it does not take such inputs."""
    if len(shape) != 2:
        return ". If it takes only matrices, say so: --ndim=2, or NDIM = 2"
    if whole_blocks(scheme, shape) != tuple(shape):
        return ". If it takes only whole blocks, say so: --multiple-of=block, or MULTIPLE_OF"
    if dtype is not None and dtype != np.float32:
        return ". If it takes only some dtypes, name each: --dtype=NAME, or DTYPES"
    return ""
