"""Another format in place of the right one, or a narrow type on the way."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fpsim.codec import encode
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses import Hypothesis
from fpsim.records import FORMATS, Format
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.formats import E4M3FN

# The low bits of a float64 that each type lacks.
_DROPPED_BITS = {"float32": 29, "float16": 42, "bfloat16": 45}


def siblings(fmt: Format) -> list[Format]:
    if fmt.twos_complement:
        return [replace(fmt, name=f"{fmt} in sign and magnitude", twos_complement=False)]
    return [other for other in FORMATS.values() if other.bits == fmt.bits and other != fmt]


def other_formats(fmt: Format, start: str, predict: Callable[[Format, Any], Any]) -> Iterator[Hypothesis]:
    """`start` is "Elements are read", say, and `predict(format, call)` uses that format in place of `fmt`."""
    for other in siblings(fmt):
        yield Hypothesis(Cause("wrong-format", f"{start} as {other}, not {fmt}."), partial(predict, other))


def narrowings(sentence: str) -> Iterator[Hypothesis]:
    """Each intermediate step that kernels are known to take, on float64 values. `sentence` has a {} for its words."""

    def step(words: str, narrow: Callable[[np.ndarray], np.ndarray]) -> Hypothesis:
        return Hypothesis(Cause("double-rounding", sentence.format(words)), narrow)

    for name, dtype in WIDE_DTYPES.items():
        yield step(f"rounded to {name}", partial(_rounded, dtype))
    yield step("rounded to e4m3fn", lambda x: values_of(encode(x, E4M3FN, overflow="nonfinite"), E4M3FN))
    for name, dropped in _DROPPED_BITS.items():
        yield step(f"truncated to {name}", partial(_truncated, dropped))


def _rounded(dtype: np.dtype, x: np.ndarray) -> np.ndarray:
    return values_of(x.astype(dtype))


def _truncated(dropped: int, x: np.ndarray) -> np.ndarray:
    return (x.view(np.uint64) >> dropped << dropped).view(np.float64)
