"""A backend module, with casts and an MXFP8 quantizer built on ml_dtypes: fpsim check examples/numpy_backend.py"""

import numpy as np
from ml_dtypes import float8_e4m3fn

from fpsim import Quantized

FORMATS = ["e4m3fn"]
RECIPES = ["mxfp8-e4m3"]  # no dialect is declared, so the suite identifies it
MULTIPLE_OF = 32


def encode(x, format, *, overflow="saturate"):
    if overflow != "nonfinite":
        raise NotImplementedError("saturating casts")
    return x.astype(float8_e4m3fn).view(np.uint8)


def decode(codes, format):
    return codes.view(float8_e4m3fn).astype(np.float32)


def quantize(x, recipe):
    blocks = x.astype(np.float32).reshape(*x.shape[:-1], x.shape[-1] // 32, 32)
    amax = np.abs(blocks).max(axis=-1)
    exponent = np.clip(np.frexp(amax)[1] - 9, -127, 127)
    codes = np.clip(np.ldexp(blocks, -exponent[..., None]), -448, 448).astype(float8_e4m3fn)
    scales = np.where(np.isfinite(amax), exponent + 127, 0xFF).astype(np.uint8)
    return Quantized(codes.view(np.uint8).reshape(x.shape), scales, None, recipe)
