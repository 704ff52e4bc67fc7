"""What each built-in backend is and needs, so that they can be listed without importing any library."""

from ctypes.util import find_library
from dataclasses import dataclass
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from shutil import which

from fpsim.backends import _cuda_toolkit
from fpsim.emulator import toolkit
from fpsim.harness.core.errors import BackendError, Unavailable, Unsupported
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.loading import named_backends


@dataclass(frozen=True)
class Library:
    """Names are separated by spaces. `packages` are those whose versions matter; some are alternatives."""

    about: str
    modules: str = ""
    requirements: str = ""
    packages: str = ""

    def missing(self) -> list[str]:
        return [module for module in self.modules.split() if find_spec(module) is None]

    def remedy(self) -> str:
        """Empty if everything is there."""
        missing = self.missing()
        return f"needs {' and '.join(missing)}: pip install {self.requirements}" if missing else ""


class CudaHeaders(Library):
    def missing(self) -> list[str]:
        if toolkit.find() is None:
            return ["the CUDA headers"]
        # Without them a machine with a GPU would check only the host's conversions.
        return ["cuda-bindings"] if not toolkit.has_bindings() and find_library("cuda") else []

    def remedy(self) -> str:
        compiler = _cuda_toolkit.host_compiler()
        return super().remedy() or ("" if which(compiler) else f"needs a C++ compiler: install {compiler}, or set CXX")


_TORCH_AND_TRITON = "triton torch", '"torch>=2.11" "triton>=3.6"', "triton torch"
LIBRARIES = {
    "fpsim": Library("the simulator itself"),
    "fastpath-cpu": Library("this package's Numba kernels", packages="numba"),
    "triton": Library("this package's Triton kernels", *_TORCH_AND_TRITON),
    "ml_dtypes": Library("ml_dtypes' casts", packages="ml_dtypes"),
    "torch": Library("PyTorch's casts and scaled_mm", "torch", '"torch>=2.11"', "torch"),
    "torchao": Library("torchao's NVFP4, MX and FP8", "torchao torch", "torch torchao", "torchao torch"),
    "jax": Library("JAX's casts and block quantizer", "jax", "jax", "jax jaxlib"),
    "onnxruntime": Library(
        "ONNX Runtime's Cast", "onnx onnxruntime", "onnx onnxruntime", "onnxruntime onnxruntime-gpu onnx"
    ),
    "gguf": Library("gguf's MXFP4 and NVFP4", "gguf", "gguf", "gguf"),
    "modelopt": Library("NVIDIA ModelOpt's NVFP4 and MX", "modelopt", "nvidia-modelopt", "nvidia-modelopt torch"),
    "compressed-tensors": Library(
        "compressed-tensors' NVFP4 and MX", "compressed_tensors", "compressed-tensors", "compressed-tensors torch"
    ),
    "fbgemm": Library(
        "FBGEMM's MX4", "fbgemm_gpu torch", "torch==2.13.0 fbgemm-gpu-cpu==1.8.0", "fbgemm-gpu-cpu fbgemm-gpu torch"
    ),
    "triton-native": Library("Triton's own .to(float8)", *_TORCH_AND_TRITON),
    "cuda": CudaHeaders(
        "NVIDIA's cuda_fp8.h, cuda_fp6.h and cuda_fp4.h",
        requirements=toolkit.WHEELS,
    ),
}


def need(name: str) -> None:
    """For the top of an adapter: makes a missing library a skip, with the command that installs it."""
    if remedy := LIBRARIES[name].remedy():
        raise Unavailable(remedy)


def versions(name: str) -> dict[str, str]:
    found = {package: next(iter(distributions(name=package)), None) for package in LIBRARIES[name].packages.split()}
    return {package: installed.version for package, installed in found.items() if installed}


def expected_failures(name: str) -> str:
    return str(Path(__file__).with_name("expected") / f"{name}.toml")


@dataclass(frozen=True)
class Listing:
    name: str
    available: bool
    about: str
    detail: str  # the versions, or what to do about it


def listings() -> list[Listing]:
    found = []
    for name, library in LIBRARIES.items():
        remedy = library.remedy()
        found.append(Listing(name, not remedy, library.about, remedy or _in_words(versions(name))))
    built_in = {name.replace("_", "-") for name in LIBRARIES}
    others = {name: target for name, target in named_backends().items() if name.replace("_", "-") not in built_in}
    return found + [_registered(name, target) for name, target in others.items()]


def _registered(name: str, target: str) -> Listing:
    """Only loading another package's backend shows whether it works."""
    about = f"from the entry point {target}"
    try:
        backend = Backend.open(name)
    except (Unavailable, Unsupported, BackendError) as error:
        return Listing(name, False, about, str(error))
    backend.close()
    return Listing(name, True, about, _in_words(backend.declared.constants.get("VERSIONS", {})))


def _in_words(installed: dict[str, str]) -> str:
    return ", ".join(f"{name} {number}" for name, number in installed.items())
