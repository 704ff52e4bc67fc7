"""One rank's part in each collective, apart from the transport. `fpsim.run_collective` defines the results.

A plan is a generator. It yields an Exchange, is sent what the ranks addressed to it, and returns its result. A rank
decodes its own message like any other, which is why all ranks end with the same bits.
"""

from collections.abc import Generator, Sequence
from functools import reduce
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fastpath.comm.codecs import Codec

MAX_AXES = 8


class Exchange(NamedTuple):
    messages: list[Tensor]  # flat, one for each rank
    sizes: list[int]  # of the one that each rank will send here


class Rank(NamedTuple):
    number: int
    world_size: int


Plan: TypeAlias = Generator[Exchange, list[Tensor], Any]
Shape: TypeAlias = Sequence[int]


def check_parts(world_size: int, tensors: Sequence[Tensor]) -> None:
    if isinstance(tensors, Tensor) or len(tensors) != world_size:
        raise ValueError(f"all_to_all takes a list with a tensor for each of the {world_size} ranks")


def all_to_all(rank: Rank, tensors: Sequence[Tensor], codec: Codec) -> Plan:
    check_parts(rank.world_size, tensors)
    shapes = yield from _shapes(tensors)
    return (yield from _deliver([codec.encode(x) for x in tensors], shapes, codec, codec.output_dtype))


def all_gather(rank: Rank, x: Tensor, codec: Codec) -> Plan:
    shapes = yield from _shapes([x] * rank.world_size)
    if not all(shapes) or len({tuple(shape[1:]) for shape in shapes}) > 1:
        raise ValueError(f"all_gather joins along the first axis, so the others must match; the ranks hold {shapes}")
    return torch.cat((yield from _deliver([codec.encode(x)] * rank.world_size, shapes, codec, codec.output_dtype)))


def reduce_scatter(rank: Rank, x: Tensor, codec: Codec) -> Plan:
    if not x.ndim:
        raise ValueError("reduce_scatter cuts along the first axis, and a scalar has none")
    return (yield from _sum(rank, x.tensor_split(rank.world_size), codec)).to(codec.output_dtype)


def all_reduce(rank: Rank, x: Tensor, codec: Codec, average: bool = False) -> Plan:
    """The shards are whole rows, so only the last row of all can be short."""
    share, rest = divmod(-(-x.numel() // codec.row_dim), rank.world_size)
    cuts = accumulate((share + (index < rest)) * codec.row_dim for index in range(rank.world_size - 1))
    shards = x.reshape(-1).tensor_split(list(cuts))
    total = yield from _sum(rank, shards, codec)
    if average:
        total /= total.new_full((), rank.world_size)  # given a Python number, a GPU would multiply by its reciprocal
    messages, shapes = [codec.encode(total)] * rank.world_size, [shard.shape for shard in shards]
    return torch.cat((yield from _deliver(messages, shapes, codec, codec.output_dtype))).view(x.shape)


def _sum(rank: Rank, shards: Sequence[Tensor], codec: Codec) -> Plan:
    """Of every rank's shard for this one, in float32 and in the order of the ranks."""
    shapes = [shards[rank.number].shape] * rank.world_size
    parts = yield from _deliver([codec.encode(shard) for shard in shards], shapes, codec, torch.float32)
    return reduce(Tensor.add_, parts)


def _deliver(messages: list[Tensor], shapes: Sequence[Shape], codec: Codec, dtype: torch.dtype) -> Plan:
    received = yield Exchange(messages, [codec.calc_quantized_size(prod(shape)) for shape in shapes])
    pairs = zip(received, shapes, strict=True)
    return [codec.decode(wire, length=prod(shape), dtype=dtype).view(shape) for wire, shape in pairs]


def _shapes(tensors: Sequence[Tensor]) -> Plan:
    """The shape of the tensor that each rank is about to send here."""
    if (axes := max(x.ndim for x in tensors)) > MAX_AXES:
        raise ValueError(f"a tensor can have at most {MAX_AXES} axes here, got {axes}")
    headers = torch.tensor([[*x.shape, *[-1] * (MAX_AXES - x.ndim)] for x in tensors], device=tensors[0].device)
    received = yield Exchange(list(headers), [MAX_AXES] * len(tensors))
    return [[size for size in header if size >= 0] for header in torch.stack(received).tolist()]
