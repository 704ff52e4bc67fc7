"""Collectives with every rank in view. Whatever is sent is rounded, even on its way to the rank that sends it."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from fpsim.records import RecipeLike
from fpsim.records.arguments import as_input, wide_dtype
from fpsim.records.names import choose
from fpsim.records.wire import COLLECTIVES, FORWARD
from fpsim.wire.messages import wire_decode, wire_encode

# What the receiver makes of a tensor, in float32.
Send = Callable[[np.ndarray], np.ndarray]


@np.errstate(all="ignore")
def run_collective(
    name: str, inputs: Sequence[Any], codec: RecipeLike = FORWARD, *, row_dim: int = 256, output_dtype: Any = "float32"
) -> list[Any]:
    """Each rank's result, from each rank's input. For all_to_all both are lists, with a tensor for every rank."""
    name, dtype = choose("collective", name, COLLECTIVES), wide_dtype(output_dtype)

    def send(x: Any) -> np.ndarray:
        x = as_input(x, cast=False)
        return wire_decode(wire_encode(x, codec, row_dim=row_dim), codec, row_dim=row_dim).reshape(x.shape)

    if not len(inputs):
        raise ValueError(f"{name} needs an input for each rank, and got none")
    if name == "all_to_all":
        if any(len(parts) != len(inputs) for parts in inputs):
            raise ValueError(f"all_to_all needs a tensor for each of the {len(inputs)} ranks, from each of them")
        return [[send(parts[rank]).astype(dtype) for parts in inputs] for rank in range(len(inputs))]
    tensors = [as_input(x, cast=False) for x in inputs]
    if name == "all_gather":
        return [np.concatenate([send(x) for x in tensors]).astype(dtype) for _ in tensors]
    if len({x.shape for x in tensors}) > 1:
        raise ValueError(f"{name} needs one shape on every rank, got {', '.join(str(x.shape) for x in tensors)}")
    if name == "reduce_scatter":
        return [total.astype(dtype) for total in _sums([np.array_split(x, len(tensors)) for x in tensors], send)]
    return [_all_reduce(tensors, send, row_dim).astype(dtype)] * len(tensors)


def _sums(shards: list[list[np.ndarray]], send: Send) -> list[np.ndarray]:
    """Each rank adds up what it is sent, in float32 and in the order of the ranks."""
    return [reduce(np.add, map(send, parts)) for parts in zip(*shards, strict=True)]


def _all_reduce(tensors: list[np.ndarray], send: Send, row_dim: int) -> np.ndarray:
    """Whole rows are shared out, summed, and gathered again."""
    rows = np.array_split(np.arange(0, tensors[0].size, row_dim), len(tensors))
    cuts = np.cumsum([len(share) * row_dim for share in rows])[:-1]
    totals = _sums([np.split(x.reshape(-1), cuts) for x in tensors], send)
    return np.concatenate([send(total) for total in totals]).reshape(tensors[0].shape)
