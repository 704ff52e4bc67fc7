"""Quantized products of DTensors. Each rank multiplies its own shards, quantized as the whole tensors would be."""

import warnings
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from fastpath.nn.operands import largest_of_ranks
from fastpath.nn.products import Recipes, Sharding, rowwise_linear
from fpsim.records import get_recipe
from fpsim.records.training import FLOAT, check_linear


def sharded_linear(
    x: Any,
    weight: Any,
    bias: Any,
    recipes: Recipes,
    seed: Tensor | None,
    input_amax: Tensor | None,
    weight_amax: Tensor | None,
) -> Tensor:
    if not all(isinstance(tensor, DTensor) for tensor in (x, weight, weight if bias is None else bias)):
        raise TypeError("the input, the weight and the bias must all be DTensors, or none of them")
    check_linear(x.shape, weight.shape)
    mesh, last = weight.device_mesh, x.ndim - 1
    splits = _splits(x, weight, recipes)
    groups = [mesh.get_group(index).group_name for index in range(mesh.ndim)]
    sharding = Sharding(*[[g for g, split in zip(groups, splits, strict=True) if split == axis] for axis in _AXES])

    def placed(rows: Any, outputs: Any, inputs: Any) -> list[Any]:
        """A placement for each axis of the mesh, by what it splits. None stands for the input's own."""
        choices = {"rows": rows, "outputs": outputs, "inputs": inputs, None: Replicate()}
        return [choices[split] or own for split, own in zip(splits, x.placements, strict=True)]

    def local(tensor: Any, placements: list[Any]) -> Tensor:
        """A tensor that is partial in `placements` is whole on each rank, and only its gradient is partial."""
        held = [Replicate() if placement.is_partial() else placement for placement in placements]
        return tensor.redistribute(mesh, held).to_local(grad_placements=placements)

    local_x = local(x, placed(None, Partial(), Shard(last)))
    local_weight = local(weight, placed(Partial(), Shard(0), Shard(1)))
    bias_waits = "inputs" in splits  # every rank would add it to its part of the sum
    local_bias = None if bias is None or bias_waits else local(bias, placed(Partial(), Shard(0), None))
    seed = None if seed is None else largest_of_ranks(seed, groups)  # so that replicas round alike
    input_amax = input_amax.full_tensor() if isinstance(input_amax, DTensor) else input_amax
    local_y = rowwise_linear(
        local_x, local_weight, local_bias, recipes, seed, input_amax, sharding, weight_amax=weight_amax
    )

    shape = (*x.shape[:-1], weight.shape[0])
    stride = tuple([prod(shape[axis + 1 :]) for axis in range(len(shape))])
    y = DTensor.from_local(local_y, mesh, placed(None, Shard(last), Partial()), shape=torch.Size(shape), stride=stride)
    return y + bias.to(y.dtype) if bias_waits and bias is not None else y


def on_whole(function: Callable[[Tensor], Tensor], x: Any) -> Tensor:
    """`function` of the whole tensor, which keeps its shape, sharded as `x` is."""
    mesh = x.device_mesh
    whole = DTensor.from_local(function(x.full_tensor()), mesh, [Replicate()] * mesh.ndim)
    return whole.redistribute(
        mesh, [placement if type(placement) is Shard else Replicate() for placement in x.placements]
    )


_AXES = Sharding._fields


def _splits(x: Any, weight: Any, recipes: Recipes) -> list[str | None]:
    """The axis of the product that each axis of the mesh shards, or None where the operands must be whole."""
    steps, parts = _block_steps(recipes), dict.fromkeys(_AXES, 1)
    splits: list[str | None] = []
    for index, (of_x, of_weight) in enumerate(zip(x.placements, weight.placements, strict=True)):
        if type(of_weight) is Shard:
            axis, length, run = _AXES[1 + of_weight.dim], weight.shape[of_weight.dim], 1
        elif type(of_x) is Shard and of_x.dim < x.ndim - 1:
            axis, length, run = "rows", x.shape[of_x.dim], prod(x.shape[of_x.dim + 1 : -1])
        else:
            splits.append(None)
            continue
        count = parts[axis] * weight.device_mesh.size(index)
        if steps[axis] == 1 or (length % count == 0 and length // count * run % steps[axis] == 0):
            parts[axis] = count
            splits.append(axis)
            continue
        splits.append(None)
        if not torch.compiler.is_compiling():
            warnings.warn(
                f"sharding {length} {axis} over {count} ranks would cut blocks of {steps[axis]}, so every rank gathers "
                f"the whole product for a {recipes.weight} weight of shape {tuple(weight.shape)}",
                stacklevel=2,
            )
    return splits


def _block_steps(recipes: Recipes) -> dict[str, int]:
    """For each axis of the product, what a shard's length must be a multiple of. Block sizes are powers of two."""
    blocked = [(recipes.input, "rows", "inputs"), (recipes.weight, "outputs", "inputs")]
    if recipes.gradient is not None:
        blocked.append((recipes.gradient, "rows", "outputs"))
        blocked += [(recipe, across, down) for recipe, down, across in blocked]
    steps = dict.fromkeys(_AXES, 1)
    for recipe, down, across in blocked:
        height, width = (1, 1) if recipe == FLOAT else get_recipe(recipe).scheme.block
        steps[down], steps[across] = max(steps[down], height or 1), max(steps[across], width or 1)
    return steps
