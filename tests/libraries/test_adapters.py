"""Listing and loading backends, and the parts of adapters that only a GPU would otherwise reach."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.backends import _cuda_toolkit, _libraries
from fpsim.emulator import toolkit as cuda_headers
from fpsim.harness.core.errors import Unavailable
from fpsim.harness.ops import run_check
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.loading import named_backends

CUDA_SOURCE = Path(_cuda_toolkit.__file__).with_name("_cuda_casts.cu")


def needs(name):
    remedy = _libraries.LIBRARIES[name].remedy()
    return pytest.mark.skipif(bool(remedy), reason=remedy)


def test_every_built_in_backend_is_described():
    built_in = {name for name, module in named_backends().items() if module.startswith("fpsim")}
    assert built_in == {name.replace("_", "-") for name in _libraries.LIBRARIES}


def test_a_missing_library_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(_libraries, "find_spec", lambda name: None)
    with pytest.raises(Unavailable, match="needs modelopt: pip install nvidia-modelopt"):
        _libraries.need("modelopt")
    listed = {listing.name: listing for listing in _libraries.listings()}
    assert (listed["gguf"].available, listed["gguf"].detail) == (False, "needs gguf: pip install gguf")
    assert listed["ml_dtypes"].available


def test_a_gpu_is_not_passed_over_for_want_of_the_bindings(monkeypatch):
    monkeypatch.setattr(cuda_headers, "find", lambda: "a toolkit")
    monkeypatch.setattr(cuda_headers, "has_bindings", lambda: False)
    for driver, missing in (("libcuda.so.1", ["cuda-bindings"]), (None, [])):
        monkeypatch.setattr(_libraries, "find_library", lambda name, driver=driver: driver)
        assert _libraries.LIBRARIES["cuda"].missing() == missing


def test_listing_loads_entry_points_and_no_library(tmp_path):
    metadata = tmp_path / "acme-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[fpsim.backends]\nacme = acme_backend\nbroken = not_installed\n")
    (tmp_path / "acme_backend.py").write_text("from fpsim import encode\nFORMATS = ['e2m1']\nVERSIONS = {'acme': '1'}")
    for library in ("torch", "jax", "triton"):
        (tmp_path / f"{library}.py").write_text("raise SystemExit('imported')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    printed = subprocess.check_output([sys.executable, "-m", "fpsim", "backends", "--json"], env=environment)
    listed = {entry["name"]: (entry["available"], entry["detail"]) for entry in json.loads(printed)}
    assert listed["acme"] == (True, "acme 1")
    assert not listed["broken"][0]
    assert "not_installed" in listed["broken"][1]


@pytest.mark.parametrize("name", ["ml_dtypes", pytest.param("cuda", marks=needs("cuda"))])
def test_light_libraries_cast_exactly(name):
    backend = Backend.open(name, in_process=True)
    for operation in ("encode", "decode"):
        for subject in ("e4m3fn", "e2m1", "e8m0"):
            assert run_check(backend, operation, subject).verdict == "exact"


@pytest.fixture(scope="module")
def toolkit():
    pytest.importorskip("cuda.bindings", reason="pip install cuda-bindings")
    return cuda_headers.find()


@needs("cuda")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "types"),
    [("sm_90", ["e4m3x2", "e5m2x2"]), ("sm_100a", ["e4m3x2", "e5m2x2", "e2m3x2", "e3m2x2", "e2m1x2"])],
)
def test_cuda_kernels_compile_to_the_convert_instructions(toolkit, architecture, types):
    ptx = _cuda_toolkit.compile_for_device(toolkit, CUDA_SOURCE, architecture, "PTX").decode()
    assert all(f"cvt.rn.satfinite.{name}.f32" in ptx for name in types)


class DriverOnTheHost:
    """Keeps device memory in host buffers, and runs a launch with the host build of the same source."""

    def __init__(self, toolkit):
        from cuda.bindings import driver

        self.host, self.memory = _cuda_toolkit.HostProgram(toolkit, CUDA_SOURCE), {}
        self.CUdevice_attribute, self.CUdeviceptr = driver.CUdevice_attribute, driver.CUdeviceptr

    def __getattr__(self, name):
        return lambda *arguments: (0, 0)

    def cuDeviceGetName(self, length, device):
        return 0, b"H100\0".ljust(length)

    def cuDeviceGetAttribute(self, attribute, device):
        return 0, {75: 9, 76: 0}[attribute]

    def cuModuleLoadData(self, image):
        self.image = image
        return 0, "module"

    def cuModuleGetFunction(self, module, name):
        return 0, name.decode()

    def cuMemAlloc(self, size):
        buffer = np.zeros(size, np.uint8)
        self.memory[buffer.ctypes.data] = buffer
        return 0, self.CUdeviceptr(buffer.ctypes.data)

    def cuMemFree(self, pointer):
        del self.memory[int(pointer)]

    def cuMemcpyHtoD(self, target, source, size):
        ctypes.memmove(int(target), int(source), size)
        return (0,)

    cuMemcpyDtoH = cuMemcpyHtoD

    def cuLaunchKernel(self, kernel, blocks, _y, _z, threads, _ty, _tz, shared, stream, arguments, extra):
        source, target, count, *options = (kind(value).value for value, kind in zip(*arguments, strict=True))
        x = self.memory[source].view(np.float32)[: min(count, blocks * threads)]
        self.host.run(kernel, x, self.memory[target], *options)
        return (0,)


@needs("cuda")
@pytest.mark.slow
def test_cuda_launches_cover_the_array_and_free_their_memory(toolkit):
    driver = DriverOnTheHost(toolkit)
    x, codes = np.linspace(1, 600, 1000, dtype=np.float32), np.zeros(1000, np.uint8)
    _cuda_toolkit.DeviceProgram(toolkit, CUDA_SOURCE, driver).run("encode_float32", x, codes, 0, 1, 0)
    np.testing.assert_array_equal(codes, fpsim.encode(x, "e4m3fn"))
    assert driver.image.startswith(b"\x7fELF")
    assert not driver.memory


@needs("torch")
@pytest.mark.slow
@pytest.mark.parametrize(
    "recipes",
    [("fp8-e4m3fn-1x128",) * 2, ("fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128"), ("mxfp8-e4m3",) * 2, ("nvfp4",) * 2],
)
def test_torch_is_given_block_scales_as_it_wants_them(monkeypatch, recipes):
    """torch checks the shapes on the meta device, and the fastpath, which takes the same arguments, the values."""
    import fastpath
    from fastpath import functional
    from fpsim.backends import torch as adapter

    random = np.random.default_rng(0)
    a, b = (fpsim.quantize(random.standard_normal((256, 384), np.float32), recipe) for recipe in recipes)
    packed = [fpsim.pack(q, swizzle=q.recipe.scheme.scale_format is not None) for q in (a, b)]
    with monkeypatch.context() as patch:
        patch.setattr(adapter, "_DEVICE", "meta")
        assert adapter.scaled_mm(*packed, out_dtype="bfloat16").shape == (256, 256)
    monkeypatch.setattr(adapter, "_DEVICE", "cpu")
    monkeypatch.setattr(
        adapter, "functional", SimpleNamespace(scaled_mm=functional.scaled_mm, pad=adapter.functional.pad)
    )
    got = adapter.scaled_mm(*packed).numpy()
    np.testing.assert_array_equal(got, fastpath.scaled_mm(*packed))
    assert np.mean(got != 0) > 0.99
