"""Running code that is compiled against NVIDIA's headers: on the host, on a GPU, or emulated."""

import ctypes
import os
import subprocess
import tempfile
from contextlib import ExitStack
from ctypes import c_int, c_longlong, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from fpsim.emulator import CudaSource
from fpsim.emulator.session import current, in_progress
from fpsim.emulator.toolkit import Toolkit, architecture, checked, run_nvrtc

_LONGEST_NAME = 256
_THREADS = 256


def host_compiler() -> str:
    return os.environ.get("CXX", "g++")


class HostProgram:
    description = "NVIDIA's software conversions, compiled for the CPU; not run on a GPU"

    def __init__(self, toolkit: Toolkit, source: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            library = str(Path(folder) / "casts.so")
            options = ["-std=c++17", "-O1", "-shared", "-fPIC", *toolkit.includes, "-o", library, "-x", "c++"]
            built = subprocess.run([host_compiler(), *options, source], capture_output=True, text=True, check=False)
            if built.returncode:
                raise RuntimeError(f"{host_compiler()} cannot compile NVIDIA's headers: {built.stderr}")
            self._library = ctypes.CDLL(library)

    def run(self, name: str, x: np.ndarray, out: np.ndarray, *options: int) -> None:
        """Both arrays are contiguous."""
        getattr(self._library, name)(c_void_p(x.ctypes.data), c_void_p(out.ctypes.data), c_longlong(x.size), *options)


class EmulatedProgram:
    def __init__(self, source: Path) -> None:
        self._kernels, self.description = CudaSource(source, ["-std=c++17"]), current().description

    def run(self, name: str, x: np.ndarray, out: np.ndarray, *options: int) -> None:
        self._kernels[name][-(-x.size // _THREADS), _THREADS](x, out, x.size, *options)


def compile_for_device(toolkit: Toolkit, source: Path, architecture: str, product: str = "CUBIN") -> bytes:
    return run_nvrtc(toolkit, source.read_bytes(), [f"--gpu-architecture={architecture}", "-std=c++17"], product)


def driver() -> Any:
    """The CUDA driver, if it is installed and sees a GPU."""
    try:
        from cuda.bindings import driver as cuda

        checked(cuda.cuInit(0))
        return cuda if checked(cuda.cuDeviceGetCount()) else None
    except (ImportError, RuntimeError):
        return None


class DeviceProgram:
    def __init__(self, toolkit: Toolkit, source: Path, cuda: Any) -> None:
        self._cuda, attributes = cuda, cuda.CUdevice_attribute
        device = checked(cuda.cuDeviceGet(0))
        name = checked(cuda.cuDeviceGetName(_LONGEST_NAME, device)).partition(b"\0")[0].decode()
        major = checked(cuda.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
        minor = checked(cuda.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
        checked(cuda.cuCtxSetCurrent(checked(cuda.cuDevicePrimaryCtxRetain(device))))
        target = architecture(10 * major + minor)
        self._module = checked(cuda.cuModuleLoadData(compile_for_device(toolkit, source, target)))
        self.description = f"ran on a GPU, {name} ({target})"

    def run(self, name: str, x: np.ndarray, out: np.ndarray, *options: int) -> None:
        cuda = self._cuda
        kernel = checked(cuda.cuModuleGetFunction(self._module, name.encode()))
        with ExitStack() as allocations:
            allocations.callback(cuda.cuMemFree, source := checked(cuda.cuMemAlloc(x.nbytes)))
            allocations.callback(cuda.cuMemFree, target := checked(cuda.cuMemAlloc(out.nbytes)))
            checked(cuda.cuMemcpyHtoD(source, x.ctypes.data, x.nbytes))
            values = (int(source), int(target), x.size, *map(int, options))
            types = (c_void_p, c_void_p, c_longlong, *[c_int] * len(options))
            blocks = -(-x.size // _THREADS)
            checked(cuda.cuLaunchKernel(kernel, blocks, 1, 1, _THREADS, 1, 1, 0, 0, (values, types), 0))
            checked(cuda.cuMemcpyDtoH(out.ctypes.data, target, out.nbytes))


def program(toolkit: Toolkit, source: Path) -> HostProgram | EmulatedProgram | DeviceProgram:
    if in_progress:
        return EmulatedProgram(source)
    return DeviceProgram(toolkit, source, cuda) if (cuda := driver()) else HostProgram(toolkit, source)
