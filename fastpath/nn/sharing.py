"""One global scale for the layers that servers fuse, so that a model trains on the weights that it will ship."""

from collections import defaultdict

from torch import nn

from fastpath.nn.linear import quantizing_layers
from fpsim.checkpoints.names import fused_name
from fpsim.records import get_recipe


def share_scales(model: nn.Module) -> list[list[str]]:
    """From now on, q, k and v take one global scale from their largest weight, as do gate and up. Returns the groups.

    Pretraining layers keep their own.
    """
    layers, groups = quantizing_layers(model), defaultdict(list)
    for name, layer in layers.items():
        layer.fused = ()
        if get_recipe(layer.recipe).scheme.two_level and not layer.pretraining:
            groups[fused_name(name), layer.matrix.shape[1], layer.recipe].append(name)
    shared = [names for names in groups.values() if len(names) > 1]
    for names in shared:
        for name in names:
            layers[name].fused = tuple(layers[member] for member in names)
    return shared
