"""Carries out a plan on torch.distributed."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fastpath.comm import plans


class Running:
    """A collective with one exchange in flight, until it is `done` and has its `result`."""

    def __init__(self, start: Callable[..., plans.Plan], group: Any, *arguments: Any) -> None:
        self._plan, self._group = start(rank_in(group), *arguments), group
        self.done, self.result = False, None
        self._send(next(self._plan))

    def advance(self) -> None:
        """Waits for the exchange in flight, and starts the next."""
        self._work.wait()
        try:
            self._send(self._plan.send(list(self._received.split(self._sizes))))
        except StopIteration as finished:
            self.done, self.result = True, finished.value

    def finish(self) -> Any:
        while not self.done:
            self.advance()
        return self.result

    def _send(self, exchange: plans.Exchange) -> None:
        """Of torch's collectives, only this one takes uneven sizes on both gloo and NCCL."""
        sent, lengths = torch.cat(exchange.messages), [len(message) for message in exchange.messages]
        self._received, self._sizes = sent.new_empty(sum(exchange.sizes)), exchange.sizes
        self._work = dist.all_to_all_single(self._received, sent, self._sizes, lengths, self._group, async_op=True)


def rank_in(group: Any) -> plans.Rank:
    rank = plans.Rank(dist.get_rank(group), dist.get_world_size(group))
    if rank.number < 0:
        raise ValueError("this process is not in the group")
    return rank
