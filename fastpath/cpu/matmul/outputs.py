"""The last steps of a product: the scales that are constant along K, the bias and the output's dtype."""

from typing import Any

import numpy as np
from numba import float32
from numba.extending import intrinsic

from fastpath.cpu import pool
from fastpath.cpu.casts import encode
from fastpath.cpu.jit import kernel
from fpsim.records import Quantized
from fpsim.records.arguments import as_global_scale, to_numpy
from fpsim.records.operands import FP8_OUTPUTS, Operand

# How `finish` applies the scales: in float64; by one fused alpha, as cuBLAS does; or one after the other.
WIDE, ALPHA, IN_TURN = range(3)


def row_factors(q: Operand, any_global_scale: bool = False) -> np.ndarray:
    """The tensor, row or global scale as a float64 multiplier for each row, of a matrix or a stack."""
    factor: Any = 1.0
    if q.recipe.scheme.block[1] is None:
        factor = to_numpy(q.scales).reshape(() if q.recipe.scheme.per_tensor else q.shape[:-1])
    elif q.global_scale is not None:
        scale = to_numpy(q.global_scale) if any_global_scale else as_global_scale(q.global_scale, q.recipe, q.shape)
        factor = scale.astype(np.float64)
        factor = 1 / factor if q.recipe.global_divides else factor
        factor = factor[:, None] if factor.ndim == 1 < len(q.shape) - 1 else factor  # one for each expert
    return np.full(q.shape[:-1], factor, np.float64)


def row_major_scales(q: Quantized) -> np.ndarray:
    """Block scales with a row for each row of the codes."""
    return q.scales.repeat(q.recipe.scheme.block[0] or q.shape[-2], axis=-2)[..., : q.shape[-2], :]


@intrinsic
def _fused_multiply_add(_: Any, x: Any, y: Any, z: Any) -> Any:
    return float32(float32, float32, float32), lambda context, builder, signature, args: builder.fma(*args)


@kernel
def finish_rows(acc: Any, rows: Any, columns: Any, bias: Any, gain: Any, order: int, start: int, stop: int) -> None:
    for i in range(start, stop):
        sums, row = acc[i], rows[i]
        if order == WIDE:
            for j in range(len(sums)):
                sums[j] = (sums[j] * (row * columns[j]) + bias[j]) * gain
        elif order == ALPHA:
            for j in range(len(sums)):
                sums[j] = _fused_multiply_add(float32(sums[j]), float32(row) * float32(columns[j]), bias[j]) * gain
        else:
            for j in range(len(sums)):
                sums[j] = (float32(sums[j]) * float32(row) * float32(columns[j]) + bias[j]) * gain


def finish(acc: np.ndarray, rows: np.ndarray, columns: np.ndarray, bias: np.ndarray, gain: Any, order: int) -> None:
    """gain * (acc * rows * columns + bias), in place."""
    pool.run(finish_rows, len(acc), acc.shape[1], acc, rows, columns, bias, gain, order)


def narrowed(y: np.ndarray, dtype: np.dtype, *, hardware_nan: bool) -> np.ndarray:
    """`y` rounded to `dtype`. A GPU's NaN is all ones but the sign."""
    fmt = FP8_OUTPUTS.get(dtype.name)
    out = encode(y, fmt).view(dtype) if fmt else y.astype(dtype, copy=False)
    if hardware_nan and not (fmt and fmt.specials == "fnuz"):
        out.view(f"u{dtype.itemsize}")[np.isnan(y)] = (1 << 8 * dtype.itemsize - 1) - 1
    return out
