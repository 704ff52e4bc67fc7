"""A producer's operands among a function's parameters; and the user's own float64 function as a producer."""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from operator import attrgetter
from typing import Any

import numpy as np

from fpsim.golden.cases.fused import USUAL_EPS, idle_operands
from fpsim.golden.values import bell
from fpsim.harness.core.bits import as_array, values_of
from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.bare.binding import INPUT, Binding, is_named
from fpsim.harness.sources.bare.calling import Caller
from fpsim.harness.sources.declarations import Pins
from fpsim.harness.sources.locating import locate
from fpsim.records.producers import OWN_PRODUCER, PRODUCERS

# For each operand, the surest names first. A quantizer may have an eps of its own.
_NAMES = {
    "residual": [r"(\w+_)?(residual|res|skip)\d?(_?in(put)?)?"],
    "weight": [r"w|k|(\w+_)?(weight|gamma|gain)s?|(rms|norm|ln)_?(w|scale)"],
    "bias": [r"b|(\w+_)?(bias|beta)"],
    "eps": [r"(var|variance|\w*norm|rms)_?eps(ilon)?", r"eps(ilon)?", r"(?!quant)\w+_eps(ilon)?"],
}
_TRIAL_SHAPE = (4, 1536)


def bind_operands(binding: Binding, operands: Sequence[str]) -> None:
    """By name; and else in the usual order: x, residual, weight, bias, eps. It may have its eps built in."""
    for role in operands:
        for pattern in _NAMES[role]:
            binding.by_name(role, pattern)
    binding.by_name("x", INPUT, required=True)
    binding.by_place("x")
    for role in (role for role in _NAMES if role in operands):
        if role != "eps" or not any(is_named(name, _NAMES["eps"][1]) for name in binding.fixed):
            binding.by_place(role, needed=role != "eps" or binding.takes_more)


class OwnProducer:
    """Takes x and its `operands` by their usual names, in any dtype, and gives float64 rows."""

    def __init__(self, function: Callable[..., Any], module: Any) -> None:
        self._caller = Caller(function, module, {}, None)
        binding = self._caller.binding
        names = list(binding.parameters)[1:]
        self.operands = tuple(
            role for role, patterns in _NAMES.items() if any(is_named(name, "|".join(patterns)) for name in names)
        )
        binding.by_place("x")
        bind_operands(binding, self.operands)
        if missing := binding.free(required=True):
            raise BackendError(f"the producer takes {missing[0]}, but gets only x, {', '.join(_NAMES)}")
        keywords = [Parameter(name, Parameter.KEYWORD_ONLY) for name in self.operands]
        self.__signature__ = Signature([Parameter("x", Parameter.POSITIONAL_OR_KEYWORD), *keywords])
        trial = idle_operands(OWN_PRODUCER, bell("own", _TRIAL_SHAPE), self.operands, np.dtype("float32"), USUAL_EPS)
        self.inputs_per_output = _TRIAL_SHAPE[1] // self._caller.settle([lambda: self(**trial)]).shape[-1]
        self._caller.finish()

    def __call__(self, x: np.ndarray, **operands: Any) -> np.ndarray:
        return own_output(lambda rows, **wide: next(iter(self._caller(wide | {"x": rows}).values()), None), x, operands)


def own_output(function: Callable[..., Any], x: np.ndarray, operands: dict[str, Any]) -> np.ndarray:
    """The function gets float64 matrices, whatever the dtype and the axes of x."""
    rows = values_of(x).reshape(-1, x.shape[-1])
    wide = {name: value if name == "eps" else values_of(value) for name, value in operands.items()}
    if "residual" in wide:
        wide["residual"] = wide["residual"].reshape(rows.shape)
    y = as_array(function(rows, **wide))
    if y.dtype != np.float64 or y.ndim != 2 or len(y) != len(rows) or not y.size or x.shape[-1] % y.shape[-1]:
        raise BackendError(
            "the producer must give float64 rows as wide as those of x, or a whole fraction of that; "
            f"for {list(rows.shape)} it gave {y.dtype}{list(y.shape)}"
        )
    return y.reshape(*x.shape[:-1], -1)


def own_producer(module: Any, pins: Pins) -> OwnProducer:
    """The function that --producer names, or else the one called `producer` in the kernel's file."""
    specs = [spec for spec in pins.producers if ":" in spec]
    if len(specs) > 1:
        raise BackendError(f"one run takes one producer of your own, and got {' and '.join(specs)}")
    module, name = locate(specs[0], "producer", PRODUCERS) if specs else (module, "producer")
    if not name or not callable(function := attrgetter(name)(module) if specs else getattr(module, name, None)):
        raise BackendError("a producer of your own is --producer=file.py:function, or a function named producer")
    return OwnProducer(function, module)
