"""Running a converted model in float."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from fastpath.nn.linear import quantizing_layers


def set_enabled(model: nn.Module, enabled: bool) -> nn.Module:
    """Switches each converted layer on or off, and returns `model`. One that is off is the float layer that it was."""
    for layer in quantizing_layers(model).values():
        layer.enabled = bool(enabled)
    return model


@contextmanager
def disabled(model: nn.Module) -> Iterator[nn.Module]:
    """Within this the model runs in float, and afterwards each layer is as it was."""
    before = [(layer, layer.enabled) for layer in quantizing_layers(model).values()]
    try:
        yield set_enabled(model, False)
    finally:
        for layer, enabled in before:
            layer.enabled = enabled


@contextmanager
def observed(model: nn.Module, observer: Callable[[Any, Tensor, Tensor], Tensor]) -> Iterator[None]:
    """Runs the model in float and in eval mode, with `observer(layer, input, output)` giving each layer's output."""
    layers, modes = quantizing_layers(model).values(), [(module, module.training) for module in model.modules()]
    try:
        for layer in layers:
            layer.observer = observer
        with disabled(model.eval()):
            yield
    finally:
        for layer in layers:
            del layer.observer
        for module, training in modes:
            module.training = training


def run_batch(model: nn.Module, batch: Any) -> Any:
    """A mapping holds keyword arguments, a tuple or a list positional ones, and anything else is the only argument."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)
