"""Comparing bits."""

from typing import Any

import numpy as np

from fpsim.codec import code_values
from fpsim.golden.model import bits_of
from fpsim.harness.core.errors import BackendError
from fpsim.records import Format


class VacuousComparison(AssertionError):
    """The expected value holds no finite non-zero number, so a backend that returns zeros would pass."""


@np.errstate(invalid="ignore")
def values_of(array: np.ndarray, fmt: Format | None = None) -> np.ndarray:
    """float64 values, of codes if a format is given."""
    return np.asarray(array if fmt is None else code_values(fmt).take(array), np.float64)


def is_vacuous(values: np.ndarray) -> bool:
    return not (np.isfinite(values) & (values != 0)).any()


def differing(
    got: np.ndarray, expected: np.ndarray, fmt: Format | None = None, *, zeros_intended: bool = False
) -> np.ndarray:
    """Where the bits differ; all NaNs count as one. `fmt` says that the arrays hold its codes."""
    # The start of a large array nearly always settles it.
    if not zeros_intended and all(is_vacuous(values_of(part, fmt)) for part in (expected.flat[:64], expected)):
        raise VacuousComparison("the expected value is all zero or NaN, so this comparison could not fail")
    wrong = np.asarray(bits_of(got) != bits_of(expected))
    if wrong.any():
        wrong = np.asarray(wrong & ~(np.isnan(values_of(got, fmt)) & np.isnan(values_of(expected, fmt))))
    return wrong


def is_alike(got: Any, expected: Any) -> bool:
    """Whether a result is an array of the expected dtype and shape."""
    arrays = isinstance(got, np.ndarray) and isinstance(expected, np.ndarray)
    return arrays and (got.dtype, got.shape) == (expected.dtype, expected.shape)


def same(got: Any, predicted: np.ndarray) -> bool:
    """Whether a result has the dtype, shape and bits of a prediction, which may be all zeros."""
    return is_alike(got, predicted) and not differing(got, predicted, zeros_intended=True).any()


def as_array(value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray):
        raise BackendError(f"returned {type(value).__name__}, not an array")
    return value


def as_result(value: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A backend's array, once it is known to have the right shape and dtype."""
    if as_array(value).shape != tuple(shape):
        raise BackendError(f"returned the wrong shape: {value.shape}, not {tuple(shape)}")
    if value.dtype != dtype:
        raise BackendError(f"returned the wrong dtype: {value.dtype}, not {np.dtype(dtype)}")
    return value
