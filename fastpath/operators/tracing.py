"""Tells when a call cannot go straight to the kernels, because torch is watching it or its tensors hold no memory."""

import sys
from typing import Any

import torch


def functions_for(arrays: list[Any]) -> Any:
    """What offers the fastpath's functions for these arrays, or None if the kernels can take them as they are."""
    if not _watched() and all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in _tensors(arrays)):
        return None
    if any(is_distributed(array) for array in arrays):
        raise TypeError("a DTensor's blocks and scales may span ranks; pass its full_tensor() or its to_local()")
    import fastpath.operators.functions as functions

    if isinstance(arrays[0], torch.Tensor):
        return functions
    return functions.OutsideTheGraph() if torch.compiler.is_dynamo_compiling() else None


def is_distributed(value: Any) -> bool:
    """Importing DTensor takes a second, and until somebody has there can be none."""
    if type(value) in (torch.Tensor, torch.nn.Parameter) or "torch.distributed.tensor" not in sys.modules:
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(value, DTensor)


def _tensors(arrays: list[Any]) -> list[Any]:
    return [array for array in arrays if isinstance(array, torch.Tensor)]


def _watched() -> bool:
    return (
        torch.compiler.is_dynamo_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )
