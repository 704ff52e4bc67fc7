"""Static input scales, so that a row's output depends on no other row."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastpath import dispatch
from fastpath.nn.linear import quantizing_layers
from fastpath.nn.switching import observed, run_batch
from fastpath.operators.tracing import is_distributed
from fpsim.records import get_recipe
from fpsim.records.training import FLOAT


def calibrate(model: nn.Module, batches: Iterable[Any], *, group: Any = None) -> dict[str, float]:
    """Fixes each layer's global or per-tensor input scale at that of the largest input it meets in the float model.

    A batch is a mapping of keyword arguments, a tuple or list of arguments, or one argument. With a process `group`,
    the largest is taken over its ranks, which must all call this. Returns the new `input_amax` of each layer by name.
    """
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("calibrate takes an iterable of batches; put a single batch in a list")
    layers = quantizing_layers(model)
    largest = {layer: 0.0 for layer in layers.values() if layer.takes_calibration}
    devices = {layer: next(layer.parameters()).device for layer in largest}

    def observe(layer: Any, x: Any, output: Tensor) -> Tensor:
        if layer in largest:
            amax = dispatch.amax(x.full_tensor() if is_distributed(x) else x)
            largest[layer], devices[layer] = max(largest[layer], amax.item()), amax.device
        return output

    with torch.no_grad(), observed(model, observe):
        count = sum(1 for _ in (run_batch(model, batch) for batch in batches))
    if not count and group is None:
        raise ValueError("calibrate needs at least one batch")
    if group is not None:
        gathered: list[Any] = [None] * torch.distributed.get_world_size(group)
        torch.distributed.all_gather_object(gathered, list(largest.values()), group)
        largest = dict(zip(largest, map(max, zip(*gathered, strict=True)), strict=True))

    found = {name: largest[layer] for name, layer in layers.items() if largest.get(layer)}
    for name, amax in found.items():
        with torch.inference_mode(False):  # the model may go on to train
            layers[name].input_amax = torch.tensor(amax, dtype=torch.float32, device=devices[layers[name]])
    _warn_of_the_rest(layers, found)
    return found


def _warn_of_the_rest(layers: dict[str, Any], found: dict[str, float]) -> None:
    complaints = {
        "met no input but zeros, and keep the scale that they had": [
            name for name, layer in layers.items() if layer.takes_calibration and name not in found
        ],
        "are pretraining, which has no static scale": [name for name, layer in layers.items() if layer.pretraining],
        "quantize inputs in tiles, so their rows still share scales": [
            name
            for name, layer in layers.items()
            if layer.input_recipe != FLOAT and get_recipe(layer.input_recipe).scheme.tiled
        ],
    }
    for complaint, names in complaints.items():
        if names:
            listed = ", ".join(name or "the model itself" for name in names)
            warnings.warn(f"calibrate: these layers {complaint}: {listed}", stacklevel=3)
