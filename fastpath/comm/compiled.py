"""The collectives as operators, for torch.compile. A codec and a process group travel by name."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastpath.comm import plans
from fastpath.comm.codecs import BlockCodec, Codec, Fp8Codec
from fastpath.comm.transport import Running, rank_in
from fastpath.operators.defining import operator
from fpsim.records.wire import BACKWARD, HFP8


def run_compiled(start: Callable[..., plans.Plan], given: Any, codec: Codec, group: Any, average: bool = False) -> Any:
    if type(codec) not in (Fp8Codec, BlockCodec):  # a subclass cannot be rebuilt from a name
        options = [average] if start is plans.all_reduce else []
        return torch.compiler.disable(lambda: Running(start, group, given, codec, *options).finish())()
    several = start is plans.all_to_all
    if several:
        plans.check_parts(dist.get_world_size(group), given)
    tensors, group = [x.detach() for x in (given if several else [given])], group or dist.group.WORLD
    results = collective(
        tensors, start.__name__, codec.name, codec.row_dim, codec.output_dtype, group.group_name, average
    )
    return results if several else results[0]


def _empty_results(
    tensors: list[Tensor], name: str, codec: str, row_dim: int, dtype: torch.dtype, group: str, average: bool
) -> list[Tensor]:
    rank, shape, unknown = rank_in(_named(group)), tensors[0].shape, torch.library.get_ctx().new_dynamic_size
    if name == "all_to_all":
        shapes = [[unknown() for _ in x.shape] for x in tensors]
    elif name == "all_gather":
        shapes = [[unknown(), *shape[1:]]]
    elif name == "reduce_scatter":
        shapes = [tensors[0].tensor_split(rank.world_size)[rank.number].shape]
    else:
        shapes = [shape]
    return [tensors[0].new_empty(each, dtype=dtype) for each in shapes]


@operator(_empty_results)
def collective(
    tensors: list[Tensor], name: str, codec: str, row_dim: int, dtype: torch.dtype, group: str, average: bool
) -> list[Tensor]:
    rebuilt = Fp8Codec(row_dim, dtype, codec == BACKWARD) if codec in HFP8 else BlockCodec(codec, row_dim, dtype)
    if name != "all_to_all":
        options = [average] if name == "all_reduce" else []
        return [Running(getattr(plans, name), _named(group), tensors[0], rebuilt, *options).finish()]
    received = Running(plans.all_to_all, _named(group), tensors, rebuilt).finish()
    if [x.ndim for x in received] != [x.ndim for x in tensors]:
        raise ValueError("a compiled all_to_all needs each rank to send here as many axes as it is sent")
    return received


# Every rank must make every call, in order, even one whose result it does not use.
torch.library._register_effectful_op(collective, torch.library.EffectType.ORDERED)


def _named(group: str) -> Any:
    return dist.distributed_c10d._resolve_process_group(group)
