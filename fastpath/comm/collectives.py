"""Quantized collectives on torch.distributed.

Each returns new tensors in the codec's `output_dtype`, outside autograd. The default codec is `Fp8Codec()`, and all
ranks must use equal ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastpath.comm import plans
from fastpath.comm.codecs import Codec, Fp8Codec


def all_to_all(tensors: Sequence[Tensor], codec: Codec | None = None, *, group: Any = None) -> list[Tensor]:
    """Sends `tensors[r]` to rank r, and returns what each rank sent here. They may have any shapes."""
    return _run(plans.all_to_all, tensors, codec, group)


def all_gather(x: Tensor, codec: Codec | None = None, *, group: Any = None) -> Tensor:
    """Every rank's tensor, joined along the first axis, in which they may differ."""
    return _run(plans.all_gather, x, codec, group)


def reduce_scatter(x: Tensor, codec: Codec | None = None, *, group: Any = None) -> Tensor:
    """This rank's part of the sum over ranks, which is cut along the first axis as `tensor_split` cuts."""
    return _run(plans.reduce_scatter, x, codec, group)


def all_reduce(x: Tensor, codec: Codec | None = None, *, group: Any = None, average: bool = False) -> Tensor:
    """The sum or the `average` over ranks. It is rounded twice, however many they are."""
    return _run(plans.all_reduce, x, codec, group, average)


@dataclass(frozen=True)
class HookState:
    codec: Codec = field(default_factory=Fp8Codec)
    group: Any = None


def all_reduce_hook(state: HookState | None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """For `DistributedDataParallel.register_comm_hook`: averages the gradients with `all_reduce`."""
    state, gradients = state or HookState(), bucket.buffer()
    future = torch.futures.Future(devices=[gradients.device] if gradients.is_cuda else None)
    future.set_result(gradients.copy_(all_reduce(gradients, state.codec, group=state.group, average=True)))
    return future


def _run(start: Callable[..., plans.Plan], given: Any, codec: Codec | None, group: Any, *options: Any) -> Any:
    rank = plans.Rank(dist.get_rank(group), dist.get_world_size(group))
    if rank.number < 0:
        raise ValueError("this process is not in the group")
    plan = start(rank, given, codec or Fp8Codec(), *options)
    try:
        exchange = next(plan)
        while True:
            exchange = plan.send(_exchange(exchange, group))
    except StopIteration as finished:
        return finished.value


def _exchange(exchange: plans.Exchange, group: Any) -> list[Tensor]:
    """Of torch's collectives, only this one takes uneven sizes on both gloo and NCCL."""
    sent = torch.cat(exchange.messages)
    received = sent.new_empty(sum(exchange.sizes))
    dist.all_to_all_single(received, sent, exchange.sizes, [len(message) for message in exchange.messages], group)
    return list(received.split(exchange.sizes))
