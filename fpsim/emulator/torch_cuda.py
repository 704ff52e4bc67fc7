"""Makes torch report a GPU and keep "cuda" tensors on the CPU, since libraries hide their kernels without one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fpsim.emulator.replacing import replaced
from fpsim.emulator.session import TARGETS, Emulation
from fpsim.emulator.triton_driver import MULTIPROCESSORS

_UNINITIALISED = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)
# NaN in most formats.
_UNWRITTEN_BYTE = 0xFF
_CUDA_VERSION = "13.0"


def _on_the_cpu(device: Any) -> Any:
    is_gpu = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
    return "cpu" if is_gpu else device


class _TensorsStayOnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.to:
            args = (*args[:1], *map(_on_the_cpu, args[1:2]), *args[2:])
        options = {name: _on_the_cpu(value) if name == "device" else value for name, value in (kwargs or {}).items()}
        result = function(*args, **options)
        if function in _UNINITIALISED and type(result) is torch.Tensor and result.is_cpu:
            result.untyped_storage().fill_(_UNWRITTEN_BYTE)  # or an unwritten element could be right by chance
        return result


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


@contextmanager
def reporting_a_gpu(emulation: Emulation) -> Iterator[None]:
    major, minor = divmod(emulation.capability, 10)
    properties = SimpleNamespace(
        name=f"emulated {emulation.target}",
        major=major,
        minor=minor,
        multi_processor_count=MULTIPROCESSORS,
        shared_memory_per_block_optin=TARGETS[emulation.target] * 1024,
        total_memory=80 << 30,
        warp_size=32,
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": properties.name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "current_stream": SimpleNamespace(cuda_stream=0, synchronize=_always(None)),
        "set_device": None,
        "synchronize": None,
    }
    selecting_a_device = type("device", (nullcontext,), {})
    with (
        replaced(torch.cuda, device=selecting_a_device, **{name: _always(answer) for name, answer in answers.items()}),
        replaced(torch.version, cuda=torch.version.cuda or _CUDA_VERSION),
        replaced(torch.Tensor, is_cuda=property(lambda tensor: tensor.is_cpu)),
        _TensorsStayOnTheCpu(),
    ):
        yield
