"""What the library adapters share: declining what a library does not offer, and moving bits to torch."""

from typing import Any

import numpy as np

from fpsim.records import Format, get_format
from fpsim.records.arguments import to_torch
from fpsim.records.formats import LIBRARY_NAMES


def offer(what: str, asked: str, *offered: str) -> None:
    if asked not in offered:
        raise NotImplementedError(f"{what} {asked}, which the library does not offer")


def own_overflow(fmt: Format, asked: str, own: str) -> None:
    """For a cast with one policy. In a format with no NaN or infinity, all policies are the same."""
    if fmt.nan_code is not None:
        offer("overflow policy", asked, own)


def one_global_scale(global_scale: Any) -> None:
    if np.ndim(global_scale):
        raise NotImplementedError("a global scale for each expert, which the library does not offer")


def type_name(format: Format | str) -> str:
    """As ml_dtypes, JAX and torch spell it."""
    return LIBRARY_NAMES[get_format(format)]


def tensor(array: Any, format: Format | str | None = None) -> Any:
    """A torch tensor on the same memory, with the same strides; `format` says what its bytes are codes of."""
    import torch

    if array is None:
        return None
    shared = to_torch(array)
    return (
        shared if format is None or shared.dtype == torch.bfloat16 else shared.view(getattr(torch, type_name(format)))
    )


def code_bytes(codes: Any) -> Any:
    """A tensor of a one-byte dtype, as uint8."""
    import torch

    return codes.view(torch.uint8)
