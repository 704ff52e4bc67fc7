"""Wrong maxima."""

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np

from fpsim.harness.ops.mutants import Mutant
from fpsim.quantizer import amax


def _mutant(name: str, fault: str, bug: str, function: Callable[[np.ndarray], np.ndarray]) -> Mutant:
    return Mutant(f"amax-{name}", fault, "amax", "tensor", bug, lambda _: SimpleNamespace(amax=function))


MUTANTS = [
    _mutant("tail-dropped", "ragged", "A short last step is left out.", lambda x: amax(x.flat[: x.size // 8 * 8])),
    _mutant("nan-wins", "special-value", "NaN takes part.", lambda x: np.abs(x.astype(np.float32)).max()),
]
