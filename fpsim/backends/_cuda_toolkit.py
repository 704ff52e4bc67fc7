"""Finding NVIDIA's headers, and running code that is compiled against them on the host or on a GPU."""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from ctypes import c_int, c_longlong, c_void_p
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from typing import Any

import numpy as np

_LONGEST_NAME = 256
_THREADS = 256


@dataclass(frozen=True)
class Toolkit:
    root: Path

    @property
    def includes(self) -> list[str]:
        return [f"-I{self.root / 'include'}", f"-I{self.root / 'include' / 'cccl'}"]

    @property
    def version(self) -> str:
        header = (self.root / "include" / "cuda_runtime_api.h").read_text("latin-1")
        number = int(re.findall(r"define\s+CUDART_VERSION\s+(\d+)", header)[0])
        return f"{number // 1000}.{number % 1000 // 10}"


def find() -> Toolkit | None:
    """NVIDIA's wheels, or else an installed toolkit that is recent enough to have FP4."""
    roots = [root for entry in sys.path for root in sorted(Path(entry).glob("nvidia/cu[0-9]*"), reverse=True)]
    roots += [Path(home) for home in (os.environ.get("CUDA_HOME"),) if home]
    roots += [Path(nvcc).resolve().parents[1] for nvcc in (which("nvcc"),) if nvcc]
    for include in (root / "include" for root in (*roots, Path("/usr/local/cuda"))):
        has_target = (include / "nv").is_dir() or (include / "cccl").is_dir()
        if has_target and (include / "cuda_fp4.h").is_file() and (include / "crt").is_dir():
            return Toolkit(include.parent)
    return None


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


def has_bindings() -> bool:
    return find_spec("cuda") is not None and find_spec("cuda.bindings") is not None


def _checked(reply: tuple) -> Any:
    """cuda-bindings returns a status, and then the result if there is one."""
    if reply[0]:
        raise RuntimeError(f"CUDA failed with {reply[0].name}")
    return reply[-1]


def compile_for_device(toolkit: Toolkit, source: Path, architecture: str, product: str = "CUBIN") -> bytes:
    """`product` is CUBIN or PTX. No driver is needed."""
    from cuda.bindings import nvrtc

    def fetch(what: str) -> bytes:
        buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    program = _checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    options = [option.encode() for option in (f"--gpu-architecture={architecture}", "-std=c++17", *toolkit.includes)]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            raise RuntimeError(f"NVRTC cannot compile for {architecture}: {fetch('ProgramLog').decode()}")
        return fetch(product)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def driver() -> Any:
    """The CUDA driver, if it is installed and sees a GPU."""
    try:
        from cuda.bindings import driver as cuda

        _checked(cuda.cuInit(0))
        return cuda if _checked(cuda.cuDeviceGetCount()) else None
    except (ImportError, RuntimeError):
        return None


class DeviceProgram:
    def __init__(self, toolkit: Toolkit, source: Path, cuda: Any) -> None:
        self._cuda, attributes = cuda, cuda.CUdevice_attribute
        device = _checked(cuda.cuDeviceGet(0))
        name = _checked(cuda.cuDeviceGetName(_LONGEST_NAME, device)).partition(b"\0")[0].decode()
        major = _checked(cuda.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
        minor = _checked(cuda.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
        _checked(cuda.cuCtxSetCurrent(_checked(cuda.cuDevicePrimaryCtxRetain(device))))
        # Without the "a", Blackwell's FP4 and FP6 instructions are not used.
        architecture = f"sm_{major}{minor}a" if major >= 10 else f"sm_{major}{minor}"
        self._module = _checked(cuda.cuModuleLoadData(compile_for_device(toolkit, source, architecture)))
        self.description = f"ran on a GPU, {name} ({architecture})"

    def run(self, name: str, x: np.ndarray, out: np.ndarray, *options: int) -> None:
        cuda = self._cuda
        kernel = _checked(cuda.cuModuleGetFunction(self._module, name.encode()))
        with ExitStack() as allocations:
            allocations.callback(cuda.cuMemFree, source := _checked(cuda.cuMemAlloc(x.nbytes)))
            allocations.callback(cuda.cuMemFree, target := _checked(cuda.cuMemAlloc(out.nbytes)))
            _checked(cuda.cuMemcpyHtoD(source, x.ctypes.data, x.nbytes))
            values = (int(source), int(target), x.size, *map(int, options))
            types = (c_void_p, c_void_p, c_longlong, *[c_int] * len(options))
            blocks = -(-x.size // _THREADS)
            _checked(cuda.cuLaunchKernel(kernel, blocks, 1, 1, _THREADS, 1, 1, 0, 0, (values, types), 0))
            _checked(cuda.cuMemcpyDtoH(out.ctypes.data, target, out.nbytes))
