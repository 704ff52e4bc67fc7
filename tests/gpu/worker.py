"""The process that tests of this directory run in."""

import os
from importlib import import_module

import pytest


def start(compiled):
    import torch

    torch.set_num_threads(1)
    if compiled:
        os.environ.pop("TRITON_INTERPRET", None)
        return
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
        import_module("tests.gpu.bounds").enforce()
        import_module("fpsim.emulator.hurrying").hurry("fastpath")
    # This fills new tensors with NaN or all ones, so that an unwritten element cannot be right by chance.
    torch.use_deterministic_algorithms(True, warn_only=True)  # it imports triton, so it comes last


def run(module, test, arguments):
    """None if the test passes, or the reason that it skips. pytest's own exceptions do not pickle."""
    try:
        getattr(import_module(f"tests.gpu.{module}"), test)(**arguments)
    except pytest.skip.Exception as skip:
        return skip.msg
    except pytest.fail.Exception as failure:
        raise AssertionError(failure.msg) from failure
    return None


class Lazy:
    """A module imported at first use, which is in the worker and not during collection."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):
            raise AttributeError(attribute)
        return getattr(import_module(self._name), attribute)
