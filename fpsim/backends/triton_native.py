"""Triton's own `.to()`, to and from float8: on the GPU if there is one, and otherwise interpreted; or emulated."""

# ruff: noqa: E402
from typing import Any

import numpy as np

from fpsim.backends._adapting import code_bytes, tensor, type_name
from fpsim.backends._libraries import expected_failures, need, versions
from fpsim.records import Quantized

need("triton-native")

from fpsim.backends import _triton_device as _device

# isort: split
import torch
import triton
from triton import language as tl

_BLOCK = 1 << 14 if _device.INTERPRETED else 1 << 10

FORMATS = ["e4m3fn", "e5m2"]
# Dequantizing is the only operation that ends in bfloat16, and so shows that cast.
RECIPES = ["fp8-e4m3fn-tensor"]
DTYPES = ["float32", "float16", "bfloat16"]
DEVICE = _device.DESCRIPTION
VERSIONS = versions("triton-native")
CONVENTIONS = ["checked as saturating, which compiled kernels are (cvt.rn.satfinite)"]
EXPECTED_FAILURES = expected_failures("triton-native") if _device.INTERPRETED else None


@triton.jit
def _convert(source, scale, target, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + offsets, offsets < count)
    if scale is not None:
        values = values.to(tl.float32) * tl.load(scale)
    tl.store(target + offsets, values.to(target.dtype.element_ty), offsets < count)


def _converted(source: Any, dtype: str, scale: Any = None) -> Any:
    source = source.to(_device.TENSORS).contiguous()
    target = torch.empty_like(source, dtype=getattr(torch, dtype))
    _convert[(triton.cdiv(source.numel(), _BLOCK),)](source, scale, target, source.numel(), _BLOCK)
    return target


def encode(x: np.ndarray, format: str) -> Any:
    return code_bytes(_converted(tensor(x), type_name(format)))


def decode(codes: np.ndarray, format: str) -> Any:
    return _converted(tensor(codes, format), "float32")


def dequantize(q: Quantized, dtype: str = "float32") -> Any:
    return _converted(tensor(q.codes, q.recipe.scheme.element), dtype, tensor(q.scales).reshape(1).to(_device.TENSORS))
