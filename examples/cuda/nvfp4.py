"""Checks a CUDA C++ kernel with no GPU:

fpsim check examples/cuda/nvfp4.py:quantize --recipe nvfp4 --emulate sm_90
"""

from pathlib import Path

import numpy as np

from fpsim.emulator import CudaSource

DTYPES, MULTIPLE_OF, NDIM, GLOBAL_SCALE = ["float32", "bfloat16"], "block", 2, "multiply"

_KERNELS = CudaSource(Path(__file__).with_name("nvfp4.cu"))
_TYPES = {"float32": "float", "bfloat16": "__nv_bfloat16"}
_THREADS = 128


def quantize(x, global_scale):
    rows, columns = x.shape
    codes, scales = np.empty((rows, columns // 2), np.uint8), np.empty((rows, columns // 16), np.uint8)
    count = x.size // 8
    kernel = _KERNELS[f"quantize<{_TYPES[x.dtype.name]}>"]
    kernel[-(-count // _THREADS), _THREADS](np.ascontiguousarray(x), np.asarray(global_scale), codes, scales, count)
    return codes, scales
