"""NVIDIA's conversions in cuda_fp8.h, cuda_fp6.h and cuda_fp4.h: on the GPU if there is one, else on the host."""

from pathlib import Path

import numpy as np

from fpsim.backends import _cuda_toolkit
from fpsim.backends._adapting import offer
from fpsim.backends._libraries import expected_failures, need
from fpsim.emulator import toolkit
from fpsim.records import get_format

need("cuda")

_SOURCE = Path(__file__).with_name("_cuda_casts.cu")
_TOOLKIT = toolkit.find()
assert _TOOLKIT is not None
_PROGRAM = _cuda_toolkit.program(_TOOLKIT, _SOURCE)
_ROUND_MODES = {"nearest-even": 0, "toward-zero": 1, "up": 2}  # cudaRoundMode
_ROUNDINGS = {
    "e4m3fn": ["nearest-even"],
    "e5m2": ["nearest-even"],
    "e2m3": ["nearest-even", "toward-zero"],
    "e3m2": ["nearest-even", "toward-zero"],
    "e2m1": ["nearest-even", "toward-zero"],
    "e8m0": ["toward-zero", "up"],
}

FORMATS = list(_ROUNDINGS)
DEVICE = _PROGRAM.description
VERSIONS = {"CUDA": _TOOLKIT.version}
CONVENTIONS = ["__NV_SATFINITE is checked as saturate, and __NV_NOSAT as nonfinite"]
EXPECTED_FAILURES = expected_failures("cuda")


def encode(x: np.ndarray, format: str, *, rounding: str = "nearest-even", overflow: str = "saturate") -> np.ndarray:
    offer("rounding", rounding, *_ROUNDINGS[format])
    if get_format(format).nan_code is not None:
        offer("overflow policy", overflow, "saturate", "nonfinite")
    if format == "e8m0":
        offer("e8m0 from", x.dtype.name, "float64", "float32", "bfloat16")
    return _run(f"encode_{x.dtype.name}", x, np.uint8, format, overflow == "saturate", _ROUND_MODES[rounding])


def decode(codes: np.ndarray, format: str) -> np.ndarray:
    return _run("decode", codes, np.float32, format)


def _run(name: str, x: np.ndarray, dtype: type, format: str, *options: int) -> np.ndarray:
    out: np.ndarray = np.empty(x.shape, dtype)
    if x.size:
        _PROGRAM.run(name, np.ascontiguousarray(x), out, FORMATS.index(format), *options)
    return out
