"""Makes the interpreter refuse an access outside the kernel's tensors, which it would otherwise carry out silently."""

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

_extents = []


def _tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, torch.Tensor) and argument.numel():
            yield argument


def _last_address(x):
    return x.data_ptr() + x.itemsize * sum(
        (length - 1) * step for length, step in zip(x.shape, x.stride(), strict=True)
    )


def _checked(access, pointers_at, mask_at):
    def checked(*arguments, **options):
        addresses = arguments[pointers_at].data[arguments[mask_at].data.astype(bool)]
        if addresses.size:
            low, high = np.min(addresses), np.max(addresses)
            assert any(first <= low and high <= last for first, last in _extents), f"{access.__name__} out of bounds"
        return access(*arguments, **options)

    return checked


def enforce():
    run = GridExecutor.__call__

    def run_within_arguments(self, *arguments, **options):
        _extents[:] = [(x.data_ptr(), _last_address(x)) for x in _tensors((*arguments, *options.values()))]
        return run(self, *arguments, **options)

    GridExecutor.__call__ = run_within_arguments
    for name, places in {"masked_load": (1, 2), "masked_store": (1, 3), "atomic_rmw": (2, 4)}.items():
        setattr(InterpreterBuilder, f"create_{name}", _checked(getattr(InterpreterBuilder, f"create_{name}"), *places))
