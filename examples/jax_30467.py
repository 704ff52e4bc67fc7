"""The bug of jax-ml/jax#30467, in NumPy. The global scale reaches the block scales but not the elements.

fpsim check examples/jax_30467.py:quantize --recipe nvfp4     # names the bug
fpsim check examples/jax_30467.py:fixed --recipe nvfp4        # passes
"""

import numpy as np
from ml_dtypes import float4_e2m1fn, float8_e4m3fn

MULTIPLE_OF = 16
NDIM = 2


def quantize(x, global_scale):
    blocks, scales = _blocks_and_scales(x, global_scale)
    return _codes(blocks, scales.astype(np.float32)), scales


def fixed(x, global_scale):
    blocks, scales = _blocks_and_scales(x, global_scale)
    return _codes(blocks, scales.astype(np.float32) * global_scale), scales


def _blocks_and_scales(x, global_scale):
    blocks = x.astype(np.float32).reshape(-1, 16)
    amax = np.abs(blocks).max(axis=1, keepdims=True)
    return blocks, np.minimum(amax / 6 / global_scale, 448).astype(float8_e4m3fn)


def _codes(blocks, divisor):
    scaled = np.divide(blocks, divisor, out=np.zeros_like(blocks), where=divisor > 0)
    return np.clip(scaled, -6, 6).astype(float4_e2m1fn)
