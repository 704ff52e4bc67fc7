"""FBGEMM's MX4, the MXFP4 of its communication codec, on the CPU and in its default rounding mode."""

# ruff: noqa: E402
from typing import Any

import numpy as np

from fpsim.backends._adapting import tensor
from fpsim.backends._libraries import expected_failures, need, versions
from fpsim.records import Packed, get_recipe, packed_shapes

need("fbgemm")

from fbgemm_gpu.quantize_utils import fp32_to_mx4, mx4_to_fp32

RECIPES = ["mxfp4"]
LAYOUT = "packed"
DTYPES = ["float32"]
MULTIPLE_OF = 32
VERSIONS = versions("fbgemm")
CONVENTIONS = ["a block is 16 bytes of codes and then its scale byte"]
EXPECTED_FAILURES = expected_failures("fbgemm")


def quantize(x: np.ndarray, recipe: str) -> Packed:
    blocks = fp32_to_mx4(tensor(x)).reshape(-1, 17)
    data_shape, scales_shape = packed_shapes(get_recipe(recipe), x.shape, swizzled=False)
    return Packed(blocks[:, :16].reshape(data_shape), blocks[:, 16].reshape(scales_shape), None, recipe, x.shape)


def dequantize(q: Packed) -> Any:
    blocks = np.hstack([q.data.reshape(-1, 16), q.scales.reshape(-1, 1)])
    return mx4_to_fp32(tensor(blocks)).reshape(q.shape)
