"""Small wrong variants of the reference, which test the suite. Diagnosis never consults them.

Each operation's `mutants` module lists its own in MUTANTS. It may also list correct variants in LAWFUL, and give USUAL:
by operation, a function of a backend object and a subject that returns the backend's values and the reference's on
Gaussian data, for the comparison with the checks that projects usually write.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.records.arguments import WIDE_DTYPES

# From a subject to a backend object.
Make = Callable[[str], Any]


@dataclass(frozen=True)
class Mutant:
    """`fault` is the class that the suite must name on `subject`, and empty for a correct variant."""

    name: str
    fault: str
    operation: str
    subject: str
    bug: str
    make: Make


def through(x: np.ndarray, dtype: str = "bfloat16") -> np.ndarray:
    """Rounded to a narrow dtype and widened again."""
    return np.asarray(x).astype(WIDE_DTYPES[dtype]).astype(np.float32)
