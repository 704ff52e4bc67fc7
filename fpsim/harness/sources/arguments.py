"""Arguments that the backend's own process builds, since pickling would lose their strides or take too long."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.records import Packed, Quantized

_ARRAY_FIELDS = ("codes", "data", "scales", "global_scale")


class Deferred:
    def build(self) -> np.ndarray:
        raise NotImplementedError


@dataclass(frozen=True)
class View(Deferred):
    """An array laid out in memory in a certain way."""

    array: np.ndarray
    kind: str

    KINDS = ("transposed", "sliced", "stepped", "offset")

    def build(self) -> np.ndarray:
        x = self.array
        if self.kind == "transposed":
            return np.ascontiguousarray(x.T).T
        # The gaps hold other valid values, so that reading them gives a wrong answer and not a crash.
        filler = np.roll(x, 1).ravel()[::-1]
        if self.kind == "offset":
            view = np.resize(filler, x.size + 3)[3:].reshape(x.shape)
        else:
            wide = np.resize(filler, (*x.shape[:-1], 2 * x.shape[-1]))
            view = wide[..., ::2] if self.kind == "stepped" else wide[..., : x.shape[-1]]
        view[...] = x
        return view


def viewed(array: np.ndarray, kind: str | None) -> Any:
    return View(array, kind) if kind and array.ndim else array


@dataclass(frozen=True)
class Stacked(Deferred):
    """A matrix too large to send: `body` repeated down to `rows` rows, of which the last are `tail`."""

    body: np.ndarray
    tail: np.ndarray
    rows: int

    def build(self) -> np.ndarray:
        x = np.tile(self.body, (self.rows // len(self.body), 1))
        x[-len(self.tail) :] = self.tail
        return x


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """The same structure, with `function` applied to every array in it."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)([map_arrays(function, item) for item in value])
    if isinstance(value, dict):
        return {key: map_arrays(function, item) for key, item in value.items()}
    if isinstance(value, (Quantized, Packed)):
        return type(value)(**{k: map_arrays(function, v) if k in _ARRAY_FIELDS else v for k, v in vars(value).items()})
    return function(value) if isinstance(value, Deferred) or hasattr(value, "__array__") else value
