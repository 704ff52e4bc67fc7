"""Quantized collectives on torch.distributed.

Each returns new tensors in the codec's `output_dtype`, outside autograd. The default codec is `Fp8Codec()`, and all
ranks must use equal ones.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastpath.comm import plans
from fastpath.comm.codecs import Codec, Fp8Codec
from fastpath.comm.transport import Running

_DEFAULT_CODEC = Fp8Codec()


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


def _run(start: Callable[..., plans.Plan], given: Any, codec: Codec | None, group: Any, *options: Any) -> Any:
    if torch.compiler.is_compiling():
        from fastpath.comm.compiled import run_compiled

        return run_compiled(start, given, codec or _DEFAULT_CODEC, group, *options)
    return Running(start, group, given, codec or _DEFAULT_CODEC, *options).finish()
