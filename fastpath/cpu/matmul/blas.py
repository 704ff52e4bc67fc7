"""The CPU's own accumulation: elements times their block scales, multiplied by BLAS."""

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from fastpath.cpu import pool
from fastpath.cpu.casts import value_table
from fastpath.cpu.dequantizer import dequantize
from fastpath.cpu.matmul.outputs import row_major_scales
from fpsim.records import Format, Packed, Scheme
from fpsim.records.arguments import to_numpy
from fpsim.records.operands import Operand

# Products of magnitudes in this range, and sums of millions of them, are normal float32 numbers.
LEAST, GREATEST = 2.0**-60, 2.0**50
# Block scales in this range keep every element inside that one.
LEAST_SCALE, GREATEST_SCALE = 2.0**-43, 2.0**34
# OpenBLAS itself uses one thread for fewer multiplications than this.
SERIAL_WORK = 1 << 18
MULTIPLIES_PER_CAST = 16  # as `pool.run` counts work


def block_sums(a: Operand, b: Operand) -> np.ndarray:
    """a @ b.T without tensor and row scales, in float32; in float64 if a product might leave float32's range."""
    return product(*block_values(a, b))


def block_values(a: Operand, b: Operand) -> tuple[np.ndarray, np.ndarray]:
    """Both operands' elements times their block scales, in the type that `block_sums` takes."""
    left, right = _values(a), _values(b)
    if all(has_safe_scales(q.recipe.scheme, to_numpy(q.scales)) or is_safe(x) for q, x in ((a, left), (b, right))):
        return left, right
    del left, right
    return _wide(a), _wide(b)


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """left @ right.T, a panel a thread of our pool.

    OpenBLAS's own threads spin for tens of milliseconds after a call, and starve the torch operations that follow.
    """
    (m, k), n = left.shape, len(right)
    if m * n * k < SERIAL_WORK:
        return left @ right.T
    out, panels = np.empty((m, n), left.dtype), pool.get_num_threads()

    @np.errstate(all="ignore")
    def multiply(start: int, stop: int) -> None:
        rows = slice(m * start // panels, m * stop // panels) if m > n else slice(None)
        columns = slice(None) if m > n else slice(n * start // panels, n * stop // panels)
        np.matmul(left[rows], right[columns].T, out=out[rows, columns])

    on_our_threads(multiply, panels, m * n * k)
    return out


def on_our_threads(multiply: Callable[[int, int], None], count: int, multiplications: int) -> None:
    """`pool.run` for work that calls BLAS."""
    libraries, lock = _blas_threads()
    with lock, libraries.limit(limits=1):  # the limit is the whole process's, so calls take turns
        pool.run(multiply, count, multiplications // (MULTIPLIES_PER_CAST * count))


@cache
def _blas_threads() -> tuple[ThreadpoolController, threading.Lock]:
    return ThreadpoolController().select(user_api="blas"), threading.Lock()


_blas_threads()  # now, so that two first calls cannot each make a lock
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_blas_threads.cache_clear)  # a child may inherit the lock held


def wide_values(
    codes: np.ndarray, fmt: Format, scales: np.ndarray | None, scale_format: Format | None, block: int
) -> np.ndarray:
    values = value_table(fmt).astype(np.float64)[codes]
    if scales is not None:
        factors = scales if scale_format is None else value_table(scale_format)[scales]
        values *= factors[..., np.arange(codes.shape[-1]) // block]
    return values


def _values(q: Operand) -> np.ndarray:
    if q.recipe.scheme.block[1] is None:
        q = replace(q, scales=np.ones(np.shape(q.scales), np.float32))
    return to_numpy(dequantize(q))


def has_safe_scales(scheme: Scheme, scales: np.ndarray) -> bool:
    """If not, only the values can tell: zero blocks and padding have tiny scales too."""
    if scheme.family == "nvfp4" or scheme.block[1] is None or not scales.size:
        return True
    if scheme.scale_format is not None:
        codes = scales.view(np.uint8) if scales.itemsize == 1 else scales
        least, greatest = value_table(scheme.scale_format)[[codes.min(), codes.max()]]
        return bool(least >= LEAST_SCALE and greatest <= GREATEST_SCALE)
    return _within(scales, LEAST_SCALE, GREATEST_SCALE)


def is_safe(values: np.ndarray) -> bool:
    return _within(values, LEAST, GREATEST)


def _within(values: np.ndarray, least: float, greatest: float) -> bool:
    flat, step = values.reshape(-1), 1 << 16
    magnitudes = (np.abs(flat[start : start + step]) for start in range(0, flat.size, step))
    return not any(((part > greatest) | ((part < least) & (part > 0))).any() for part in magnitudes)


def _wide(operand: Operand) -> np.ndarray:
    q = (operand.unpack() if isinstance(operand, Packed) else operand).checked()
    scheme = q.recipe.scheme
    return wide_values(q.codes, scheme.element, row_major_scales(q), scheme.scale_format, scheme.block[1] or 1)
