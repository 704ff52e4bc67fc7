"""Quantized communication for torch.distributed and TorchRec."""

from fastpath.comm.codecs import BlockCodec, Codec, Fp8Codec
from fastpath.comm.collectives import all_gather, all_reduce, all_to_all, reduce_scatter
from fastpath.comm.ddp import HookState, all_reduce_hook

__all__ = [
    "BlockCodec",
    "Codec",
    "Fp8Codec",
    "HookState",
    "all_gather",
    "all_reduce",
    "all_reduce_hook",
    "all_to_all",
    "reduce_scatter",
]
