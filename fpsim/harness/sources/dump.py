"""Finding the input, the codes and the scales among the tensors that a job saved."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from fpsim.harness.core.exhibits import listed
from fpsim.harness.sources.storage import could_be_scales
from fpsim.records import Scheme
from fpsim.records.arguments import CAST_DTYPES
from fpsim.records.names import unknown_name

# The names that kernels and exporters give each part, as the last words of a tensor's name.
_NAMES = {
    "global": r"global\w*|scale_?2|tensor_scale|per_tensor_scale|gs|g|alpha",
    "scales": r"scales?|scale_inv|sf|s|block_?scales?",
    "codes": r"codes?|q|xq|qdata|qweight|data|packed|quantized|blocks|fp[468]|out|output",
    "x": r"x|input|in|original|weight|w|activations?",
}


@dataclass(frozen=True)
class Dump:
    """`found` says which tensor was taken for each part, and why."""

    x: np.ndarray
    codes: np.ndarray
    scales: np.ndarray
    global_scale: np.ndarray | None
    found: tuple[str, ...] = ()


def _check_input(x: np.ndarray, scheme: Scheme) -> None:
    if x.dtype.name not in CAST_DTYPES or x.ndim <= scheme.tiled or not x.size:
        kind = "matrix" if scheme.tiled else "tensor"
        raise ValueError(f"the input must be a {kind} of floats, and is {x.dtype}{list(x.shape)}; --x names it")


def find_parts(tensors: Mapping[str, np.ndarray], scheme: Scheme, pins: Mapping[str, str | None]) -> Dump:
    """`pins` may name the tensor of "x", "codes", "scales" and "global"; the last may be a number too."""
    if not tensors:
        raise ValueError("the dump holds no tensors")
    search = _Search(tensors, pins)
    x = search.take("x", _input_test(tensors))
    _check_input(x, scheme)
    codes = search.take("codes", lambda array: _holds_codes(array, x.shape, scheme))
    # A small tensor has one block scale and one global scale, which only their names tell apart.
    scales = search.take("scales", lambda array: could_be_scales(scheme, x.shape, array))
    global_scale = None
    if scheme.two_level:
        sizes = (prod(x.shape[:-1]),) if scheme.global_per_row else (1, len(x)) if x.ndim == 3 else (1,)
        global_scale = search.take("global", lambda array: array.size in sizes and array.dtype.name in CAST_DTYPES)
    elif pins.get("global"):
        raise ValueError(f"{scheme} has no global scale, so --global has no use")
    found = [f"took {', '.join(search.taken)}"]
    if search.left:
        found.append(f"not used: {listed(search.left)}")
    return Dump(x, codes, scales, global_scale, tuple(found))


def _input_test(tensors: Mapping[str, np.ndarray]) -> Callable[[np.ndarray], bool]:
    largest = max((array.size for array in tensors.values() if array.dtype.name in CAST_DTYPES), default=0)
    return lambda array: array.dtype.name in CAST_DTYPES and array.size == largest


def _holds_codes(array: np.ndarray, shape: tuple[int, ...], scheme: Scheme) -> bool:
    packed_bytes = prod(shape[:-1]) * -(-shape[-1] // 2)
    return array.size == prod(shape) or (scheme.element.bits == 4 and array.nbytes == packed_bytes)


def _part_named(name: str) -> str | None:
    words = re.sub(r"[^a-z0-9]+", "_", name.lower())
    return next((part for part, pattern in _NAMES.items() if re.search(rf"(^|_)({pattern})$", words)), None)


class _Search:
    def __init__(self, tensors: Mapping[str, np.ndarray], pins: Mapping[str, str | None]) -> None:
        self.tensors, self.pins = tensors, pins
        self.left = [name for name in tensors if name not in pins.values()]
        self.taken: list[str] = []

    def take(self, part: str, fits: Callable[[np.ndarray], bool]) -> np.ndarray:
        if pin := self.pins.get(part):
            self.taken.append(f"{pin} for {part} (declared)")
            return self._pinned(part, pin)
        fitting = [name for name in self.left if fits(self.tensors[name])]
        named = [name for name in self.left if _part_named(name) == part]
        unclaimed = [name for name in fitting if _part_named(name) is None]
        # A tensor with the name and not the shape comes last, so that its shape gets a message of its own.
        choices = [name for name in named if name in fitting] or unclaimed or named or fitting
        if part == "codes":  # floats of the same shape may be the dequantized output
            choices = [name for name in choices if self.tensors[name].dtype.name not in CAST_DTYPES] or choices
        if len(choices) != 1:
            raise ValueError(self._complaint(part, choices))
        self.left.remove(name := choices[0])
        self.taken.append(f"{name} for {part} (by {'name' if name in named else 'shape'})")
        return self.tensors[name]

    def _pinned(self, part: str, pin: str) -> np.ndarray:
        if pin in self.tensors:
            return self.tensors[pin]
        if part == "global" and re.fullmatch(r"\d*\.?\d+(e[-+]?\d+)?", pin.lower()):
            return np.array(float(pin), np.float32)
        raise unknown_name("tensor", pin, self.tensors)

    def _complaint(self, part: str, choices: list[str]) -> str:
        if choices:
            return f"{listed(choices)} could each be {part}; say which with --{part}=NAME"
        forms = (f"{name} {self.tensors[name].dtype}{list(self.tensors[name].shape)}" for name in self.left)
        held = f"left: {listed(forms, 8) or 'none'}"
        remedy = "--global=NAME or a number, or try nvfp4-1level" if part == "global" else f"--{part}=NAME"
        return f"no tensor has the name or the shape of {part} ({held}); check --recipe, or give {remedy}"
