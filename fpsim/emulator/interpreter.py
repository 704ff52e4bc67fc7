"""Mends the arithmetic of Triton's interpreter, which has no hooks for that."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np
from triton.runtime import interpreter

from fpsim.emulator.ieee import F64, bits_of
from fpsim.emulator.replacing import replaced

_WIDE = {"fp16": "f16", "bf16": "bf16", "fp32": "f32", "fp64": "f64"}
_DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "fp64": np.float64,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}


@contextmanager
def mended() -> Iterator[None]:
    """Casts round to nearest-even and FP8 saturates, as compiled ones do. bfloat16 is computed as a float."""
    builder, convert = interpreter.InterpreterBuilder, interpreter._convert_float
    cast, binary = builder.cast_impl, builder.binary_op

    @np.errstate(all="ignore")
    def convert_float(data: np.ndarray, source: Any, to: Any, rounding: Any) -> np.ndarray:
        toward_zero = rounding == interpreter._ir.ROUNDING_MODE.RTZ
        if not {source.name, to.name} <= _DTYPES.keys() or (toward_zero and to.name not in _WIDE):
            return convert(data, source, to, rounding)
        values = np.ravel(data).view(_DTYPES[source.name]).astype(F64)
        if to.name in _WIDE:
            return bits_of(values, _WIDE[to.name], "rz" if toward_zero else "rn").reshape(data.shape)
        largest = float(ml_dtypes.finfo(_DTYPES[to.name]).max)
        return values.clip(-largest, largest).astype(_DTYPES[to.name]).view(np.uint8).reshape(data.shape)

    def cast_through_float32(self: Any, source: Any, to: Any) -> Any:
        if source.dtype.scalar.is_bf16() or to.scalar.is_bf16():
            source = cast(self, source, interpreter.tl.float32)
        return cast(self, source, to)

    def binary_in_float32(self: Any, left: Any, right: Any, operation: Any) -> Any:
        if not left.dtype.scalar.is_bf16():
            return binary(self, left, right, operation)
        result = binary(self, *(cast(self, side, interpreter.tl.float32) for side in (left, right)), operation)
        return result if result.data.dtype == bool else cast(self, result, left.dtype)

    with (
        replaced(interpreter, _convert_float=convert_float),
        replaced(builder, cast_impl=cast_through_float32, binary_op=binary_in_float32),
    ):
        yield
