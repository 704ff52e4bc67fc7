"""The kernels of a CUDA C++ file."""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from shutil import which

from fpsim.emulator import toolkit
from fpsim.emulator.kernel import Kernel
from fpsim.emulator.session import current

# Taking a kernel's address instantiates a template, and shows its mangled name.
_MAIN = '#include "{path}"\n__device__ auto fpsim_entry = &{name};\n'


class CudaSource:
    """`source["name"]`, or `source["name<float, 16>"]`, is a `Kernel`, compiled for the target being emulated.

    `options` go to the `compiler`: "nvrtc", which is the default where it is installed, or "nvcc", which also takes
    files that have host code.
    """

    def __init__(self, path: str | PathLike[str], options: Sequence[str] = (), compiler: str | None = None) -> None:
        self.path, self.options = Path(path).expanduser().resolve(), list(options)
        self.compiler = compiler or ("nvrtc" if toolkit.has_bindings() else "nvcc")
        self._kernels: dict[tuple[str, int], Kernel] = {}
        self._statics: dict[int, dict] = {}  # by capability
        if self.compiler not in ("nvrtc", "nvcc"):
            raise ValueError(f"the compiler must be nvrtc or nvcc, got {compiler!r}")
        if not self.path.is_file():
            raise FileNotFoundError(f"no such file: {self.path}")

    def __getitem__(self, name: str) -> Kernel:
        key = name, current().capability
        if key not in self._kernels:
            ptx = self._compile(*key)
            entry, statics = re.findall(r"fpsim_entry = ([\w$]+)", ptx)[0], self._statics.setdefault(key[1], {})
            self._kernels[key] = Kernel(ptx, entry, label=name, statics=statics)
        return self._kernels[key]

    def _compile(self, name: str, capability: int) -> str:
        main = _MAIN.format(path=self.path.as_posix(), name=name).encode()
        options = [f"-arch={toolkit.architecture(capability)}", "-lineinfo", *self.options]
        if self.compiler == "nvcc" and which("nvcc"):
            return toolkit.run_nvcc(main, options).decode()
        if self.compiler == "nvrtc" and toolkit.has_bindings() and (headers := toolkit.find()):
            return toolkit.run_nvrtc(headers, main, options, "PTX").decode()
        raise RuntimeError(f"{self.compiler} is not installed. For NVRTC: pip install {toolkit.WHEELS}")
