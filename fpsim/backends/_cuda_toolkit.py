"""Finding NVIDIA's headers, and running code that is compiled against them on the host or on a GPU."""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from ctypes import byref, c_char_p, c_int, c_longlong, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from shutil import which
from typing import Any

import numpy as np

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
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

    def nvrtc(self) -> Any:
        if (path := next(self.root.glob("lib*/libnvrtc.so.*"), None)) is None:
            raise RuntimeError(f"{self.root} has no NVRTC: pip install nvidia-cuda-nvrtc")
        for builtins in sorted(path.parent.glob("libnvrtc-builtins.so.*"))[:1]:
            ctypes.CDLL(str(builtins))  # NVRTC opens it by name, and a wheel's folder is not searched
        return ctypes.CDLL(str(path))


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


def compile_for_device(toolkit: Toolkit, source: Path, architecture: str, product: str = "CUBIN") -> bytes:
    """`product` is CUBIN or PTX. No driver is needed."""
    nvrtc, program, size = toolkit.nvrtc(), c_void_p(), c_size_t()

    def fetch(what: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    nvrtc.nvrtcCreateProgram(byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    options = [option.encode() for option in (f"--gpu-architecture={architecture}", "-std=c++17", *toolkit.includes)]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options)):
            raise RuntimeError(f"NVRTC cannot compile for {architecture}: {fetch('ProgramLog').decode()}")
        return fetch(product)
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def driver() -> Any:
    """The CUDA driver, if it is installed and sees a GPU."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count = c_int()
    return None if library.cuInit(0) or library.cuDeviceGetCount(byref(count)) or not count.value else library


class DeviceProgram:
    def __init__(self, toolkit: Toolkit, source: Path, cuda: Any) -> None:
        self._cuda, self._module = cuda, c_void_p()
        device, major, minor, context = c_int(), c_int(), c_int(), c_void_p()
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGet", byref(device), 0)
        self._call("cuDeviceGetName", name, len(name), device)
        self._call("cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, device)
        self._call("cuDeviceGetAttribute", byref(minor), _CAPABILITY_MINOR, device)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxSetCurrent", context)
        # Without the "a", Blackwell's FP4 and FP6 instructions are not used.
        architecture = f"sm_{major.value}{minor.value}" + "a" * (major.value >= 10)
        self._call("cuModuleLoadData", byref(self._module), compile_for_device(toolkit, source, architecture))
        self.description = f"ran on a GPU, {name.value.decode()} ({architecture})"

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._cuda, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {status}")

    def run(self, name: str, x: np.ndarray, out: np.ndarray, *options: int) -> None:
        kernel, source, target = c_void_p(), c_uint64(), c_uint64()
        self._call("cuModuleGetFunction", byref(kernel), self._module, name.encode())
        with ExitStack() as allocations:
            for pointer, array in ((source, x), (target, out)):
                self._call("cuMemAlloc_v2", byref(pointer), c_size_t(array.nbytes))
                allocations.callback(self._cuda.cuMemFree_v2, pointer)
            self._call("cuMemcpyHtoD_v2", source, c_void_p(x.ctypes.data), c_size_t(x.nbytes))
            arguments = [source, target, c_longlong(x.size), *map(c_int, options)]
            addresses = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
            self._call("cuLaunchKernel", kernel, -(-x.size // _THREADS), 1, 1, _THREADS, 1, 1, 0, None, addresses, None)
            self._call("cuMemcpyDtoH_v2", c_void_p(out.ctypes.data), target, c_size_t(out.nbytes))
