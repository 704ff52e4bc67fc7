"""Imported only while compiling, since `allow_in_graph` spends seconds importing dynamo."""

from typing import Any

import torch
from torch import Tensor

from fastpath.operators.defining import FUNCTIONS


@torch.compiler.allow_in_graph
def apply_function(name: str, *arguments: Any) -> Tensor:
    """dynamo cannot trace an `autograd.Function` that has a `jvp`, but the compiler's later stages can."""
    return FUNCTIONS[name].apply(*arguments)
