"""Finding NVIDIA's headers, and compiling CUDA C++ against them. No driver is needed."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from typing import Any

WHEELS = "nvidia-cuda-runtime nvidia-cuda-crt nvidia-cuda-cccl nvidia-cuda-nvrtc cuda-bindings"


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


def has_bindings() -> bool:
    return find_spec("cuda") is not None and find_spec("cuda.bindings") is not None


def checked(reply: tuple) -> Any:
    """cuda-bindings returns a status, and then the result if there is one."""
    if reply[0]:
        raise RuntimeError(f"CUDA failed with {reply[0].name}")
    return reply[-1]


def architecture(capability: int) -> str:
    """Without the "a", Blackwell's FP4 and FP6 instructions are not used."""
    return f"sm_{capability}a" if capability >= 100 else f"sm_{capability}"


def run_nvrtc(toolkit: Toolkit, source: bytes, options: Sequence[str], product: str) -> bytes:
    """`product` is CUBIN or PTX."""
    from cuda.bindings import nvrtc

    def fetch(what: str) -> bytes:
        buffer = bytearray(checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    program = checked(nvrtc.nvrtcCreateProgram(source, b"main.cu", 0, [], []))
    words = [word.encode() for word in (*options, *toolkit.includes)]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(words), words)[0]:
            raise RuntimeError(f"NVRTC cannot compile it: {fetch('ProgramLog').decode().rstrip(chr(0))}")
        return fetch(product)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def run_nvcc(source: bytes, options: Sequence[str]) -> bytes:
    """The PTX."""
    with tempfile.TemporaryDirectory() as folder:
        main, ptx = Path(folder, "main.cu"), Path(folder, "main.ptx")
        main.write_bytes(source)
        built = subprocess.run(
            ["nvcc", "--ptx", *options, main, "-o", ptx], capture_output=True, text=True, check=False
        )
        if built.returncode:
            raise RuntimeError(f"nvcc cannot compile it: {built.stderr}")
        return ptx.read_bytes()
