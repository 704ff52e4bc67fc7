"""Quantized communication for torch.distributed and TorchRec."""

from fastpath.comm.codecs import BlockCodec, Codec, Fp8Codec
from fastpath.comm.collectives import HookState, all_gather, all_reduce, all_reduce_hook, all_to_all, reduce_scatter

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
