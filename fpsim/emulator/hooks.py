"""Starting and ending an emulation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from fpsim.emulator.session import NEAREST, Emulation, in_progress


@contextmanager
def emulating(
    target: str, rounding: str = NEAREST, *, triton: bool = True, torch_cuda: bool = False
) -> Iterator[Emulation]:
    """Within this, kernels are compiled for `target` and run on arrays and CPU tensors.

    `triton` sends Triton's launches here. `torch_cuda` makes torch report a GPU, for code that insists on one.
    """
    emulation = Emulation(target, rounding)
    with ExitStack() as stack:
        in_progress.append(emulation)
        stack.callback(in_progress.pop)
        if triton and find_spec("triton"):
            from fpsim.emulator.triton_driver import driving

            stack.enter_context(driving(emulation))
        if torch_cuda and find_spec("torch"):
            from fpsim.emulator.torch_cuda import reporting_a_gpu

            stack.enter_context(reporting_a_gpu(emulation))
        yield emulation
