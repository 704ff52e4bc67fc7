"""Refuses the collectives of TorchRec that would misuse a message. It tells a codec nothing of which one is calling."""

import os
import sys
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

_COLLECTIVES = os.path.join("torchrec", "distributed", "comm_ops.py")


def check_caller(x: Tensor, *, has_context: bool) -> None:
    """Its all-to-alls give the codec a context, and encode within an autograd function unless they are synchronous."""
    loses_gradient = x.requires_grad and torch.is_grad_enabled()
    if (has_context and not loses_gradient) or not _called_by_torchrec():
        return
    if not has_context:
        raise NotImplementedError(
            "TorchRec's reduce-scatters and its all-gather add encoded buffers, or take them for matrices of elements, "
            "which no format with scales allows. Give them no codec, or use fastpath.comm.reduce_scatter or all_gather"
        )
    raise NotImplementedError(
        "TorchRec's synchronous collectives encode outside autograd, so the embeddings would get no gradient. "
        "Train with set_use_sync_collectives(False)"
    )


def _called_by_torchrec() -> bool:
    if "torchrec.distributed.comm_ops" not in sys.modules:
        return False
    traced = [frame.filename for frame in torch._guards.TracingContext.extract_stack()]
    running = [frame.f_code.co_filename for frame, _ in walk_stack(sys._getframe())]
    return any(path.endswith(_COLLECTIVES) for path in traced + running)


# What `torch.compiler.assume_constant_result` does, without its seconds of importing dynamo.
_marked: Any = _called_by_torchrec
_marked._dynamo_marked_constant = True
