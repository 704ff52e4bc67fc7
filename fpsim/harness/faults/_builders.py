"""Turning a few wrong lines into a backend."""

from collections.abc import Callable
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.blocks import spread
from fpsim.dialects import dialect_of
from fpsim.harness.compare import values_of
from fpsim.quantizer import quantize, quantize_with
from fpsim.records import Quantized, get_format, get_recipe
from fpsim.records.arguments import WIDE_DTYPES, wide_dtype

Make = Callable[[str], Any]


def through(x: np.ndarray, dtype: str = "bfloat16") -> np.ndarray:
    """Rounded to a narrow dtype and widened again."""
    return np.asarray(x).astype(WIDE_DTYPES[dtype]).astype(np.float32)


def encoder(cast: Callable[..., np.ndarray]) -> Make:
    """`cast(x, fmt, **policy)` stands for `fpsim.encode`."""

    def encode(x: np.ndarray, format: str, *, rounding: str = "nearest-even", **policy: Any) -> np.ndarray:
        return np.asarray(cast(x, get_format(format), rounding=rounding, **policy), np.uint8)

    return lambda subject: SimpleNamespace(FORMATS=[subject], encode=encode)


def decoder(cast: Callable[..., np.ndarray]) -> Make:
    def decode(codes: np.ndarray, format: str) -> np.ndarray:
        return np.asarray(cast(codes, get_format(format)), np.float32)

    return lambda subject: SimpleNamespace(FORMATS=[subject], decode=decode)


def quantizer(function: Callable[..., Any], **declarations: Any) -> Make:
    """`function(x, recipe, global_scale)` stands for `fpsim.quantize`."""

    def wrapped(x: np.ndarray, recipe: str, *, global_scale: Any = None) -> Any:
        return function(x, get_recipe(recipe), global_scale)

    return lambda subject: SimpleNamespace(RECIPES=[subject], quantize=wrapped, **declarations)


def arithmetic(**steps: Callable[..., np.ndarray]) -> Make:
    """A quantizer with some steps of its dialect replaced. Each gets the correct dialect as its first argument."""

    def altered(x: np.ndarray, recipe: Any, global_scale: Any) -> Quantized:
        right = dialect_of(recipe, x.dtype)
        wrong = copy(right)
        for name, step in steps.items():
            setattr(wrong, name, partial(step, right))
        return quantize_with(wrong, x, global_scale)

    return quantizer(altered)


def afterwards(change: Callable[[Quantized], Any], **declarations: Any) -> Make:
    """A quantizer whose right answer is then spoiled."""
    return quantizer(lambda x, recipe, g: change(quantize(x, recipe, global_scale=g)), **declarations)


def dequantizer(function: Callable[..., np.ndarray], **declarations: Any) -> Make:
    """`function(q)` gives the float32 values."""

    def dequantize(q: Any, dtype: str = "float32") -> np.ndarray:
        return np.asarray(function(q), np.float32).astype(wide_dtype(dtype))

    return lambda subject: SimpleNamespace(RECIPES=[subject], dequantize=dequantize, **declarations)


def product(formula: Callable[..., np.ndarray]) -> Make:
    """A dequantizer that computes `formula(f)`. f has each element's `q`, `s` and `g`, its `code` and scale `byte`."""

    def values(q: Quantized) -> np.ndarray:
        scheme = q.recipe.scheme
        byte = spread(q.scales, scheme, q.shape)
        g = np.float32(1) if q.global_scale is None else q.global_scale.reshape((-1,) + (1,) * (q.codes.ndim - 1))
        elements, s = (
            values_of(*pair).astype(np.float32) for pair in ((q.codes, scheme.element), (byte, scheme.scale_format))
        )
        return formula(
            SimpleNamespace(q=elements, s=s, g=1 / g if q.recipe.global_divides else g, code=q.codes, byte=byte)
        )

    return dequantizer(values)
