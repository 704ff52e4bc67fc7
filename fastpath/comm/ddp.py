"""The hook for DistributedDataParallel, whose traffic overlaps the backward pass."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fastpath.comm import plans
from fastpath.comm.codecs import Codec, Fp8Codec
from fastpath.comm.transport import Running


@dataclass(frozen=True)
class HookState:
    codec: Codec = field(default_factory=Fp8Codec)
    group: Any = None


class _Bucket(NamedTuple):
    average: Running
    gradients: Tensor
    future: Any


# By process group, oldest first.
_in_flight: dict[Any, list[_Bucket]] = {}


def all_reduce_hook(state: HookState | None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """For `DistributedDataParallel.register_comm_hook`: averages the gradients with `all_reduce`.

    A bucket takes two exchanges. Starting the second when the first ends would let ranks start theirs in different
    orders, so each call moves the earlier buckets on by one exchange, and the last bucket's call finishes them all.
    """
    state, gradients = state or HookState(), bucket.buffer()
    future = torch.futures.Future(devices=[gradients.device] if gradients.is_cuda else None)
    _advance(state.group)
    average = Running(plans.all_reduce, state.group, gradients, state.codec, True)
    _in_flight.setdefault(state.group, []).append(_Bucket(average, gradients, future))
    if bucket.is_last():
        _finish(state.group)
    elif torch._C._current_graph_task_id() != -1:  # under skip_all_reduce_unused_params the last may never come
        torch.autograd.Variable._execution_engine.queue_callback(lambda: _finish(state.group))
    return future


def _advance(group: Any) -> None:
    for bucket in _in_flight.pop(group, []):  # so that an error leaves nothing behind for the next step
        bucket.average.advance()
        if bucket.average.done:
            bucket.future.set_result(bucket.gradients.copy_(bucket.average.result))
        else:
            _in_flight.setdefault(group, []).append(bucket)


def _finish(group: Any) -> None:
    while group in _in_flight:
        _advance(group)
