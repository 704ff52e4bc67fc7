"""ml_dtypes' casts, through NumPy's `astype`."""

import ml_dtypes
import numpy as np

import fpsim
from fpsim.backends._adapting import own_overflow, type_name
from fpsim.backends._libraries import expected_failures, versions

FORMATS = list(fpsim.FORMATS)
VERSIONS = versions("ml_dtypes")
EXPECTED_FAILURES = expected_failures("ml_dtypes")


def encode(x: np.ndarray, format: str, *, overflow: str = "saturate") -> np.ndarray:
    own_overflow(fpsim.get_format(format), overflow, "nonfinite")
    return x.astype(getattr(ml_dtypes, type_name(format))).view(np.uint8)


def decode(codes: np.ndarray, format: str) -> np.ndarray:
    return codes.view(getattr(ml_dtypes, type_name(format))).astype(np.float32)
