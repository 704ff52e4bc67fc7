"""The unmutated kernels agree with the simulator, at sizes that reach each of their paths."""

import sys
from contextlib import contextmanager
from importlib import import_module
from inspect import getmembers, isfunction

import numpy as np
import pytest

import fpsim
from fpsim import testing
from mutants.oracle.fused import AddRmsnormTrial, SwigluTrial
from mutants.oracle.grouped import Nvfp4GroupedTrial
from mutants.oracle.products import Fp8BlockProductTrial, Nvfp4ProductTrial
from mutants.oracle.tensors import activations
from mutants.oracle.trial import Unlawful

MATRICES = [(3, 8336), (130, 1104), (4200, 48), (65540, 16)]
RAGGED = [(3, 8333), (130, 2085), (4200, 35)]
PRODUCTS = [(3, 130, 4241), (130, 260, 528), (8300, 9, 144)]


@contextmanager
def every_path_of(name):
    kernel, called = import_module(f"mutants.kernels.{name}"), set()
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
    try:
        yield kernel
    finally:
        sys.setprofile(previous)
    paths = {path: function for path, function in getmembers(kernel, isfunction) if path.endswith("_kernel")}
    assert paths
    assert [path for path, function in paths.items() if function.__code__ not in called] == []


def tensor(shape):
    return activations(np.random.default_rng(0), shape, 16, 3)


def test_nvfp4_quantizer_is_lawful():
    with every_path_of("nvfp4_quantize") as kernel:
        for shape in MATRICES:
            x = tensor(shape)
            q, reference = kernel.quantize(x, "nvfp4"), fpsim.quantize(x, "nvfp4:torchao")
            testing.assert_lawful(x, q)
            np.testing.assert_array_equal(q.scales, reference.scales)


def test_mx_quantizer_gives_the_simulators_bytes():
    with every_path_of("mxfp8_quantize") as kernel:
        for shape in [*RAGGED, MATRICES[-1]]:
            x = tensor(shape)
            q = kernel.quantize(x, "mxfp8-e4m3")
            reference = fpsim.pack(fpsim.quantize(x, "mxfp8-e4m3:round-up"), swizzle=True)
            np.testing.assert_array_equal(q.data, reference.data)
            np.testing.assert_array_equal(q.scales, reference.scales)


def test_row_quantizer_gives_the_simulators_bits():
    with every_path_of("fp8_row_quantize") as kernel:
        for shape in [*RAGGED, MATRICES[-1]]:
            x = tensor(shape)
            q, reference = kernel.quantize(x, "fp8-e4m3fn-row"), fpsim.quantize(x, "fp8-e4m3fn-row:plain")
            np.testing.assert_array_equal(q.codes, reference.codes)
            np.testing.assert_array_equal(q.scales, reference.scales)


@pytest.mark.parametrize(
    ("name", "kind"), [("add_rmsnorm_quantize", AddRmsnormTrial), ("swiglu_quantize", SwigluTrial)]
)
def test_fused_kernels_keep_the_oracles_rule(name, kind):
    with every_path_of(name) as kernel, np.errstate(all="ignore"):
        for shape, data in [((3, 8320), "small"), ((3, 256), "large"), ((260, 1152), "large")]:
            trial = kind(shape, "bfloat16", data)
            trial.verify(answer := trial.call(kernel))
            with pytest.raises(Unlawful):
                trial.verify(answer | {"codes": answer["codes"] ^ 2})


def test_dequantizer_gives_the_simulators_bits():
    with every_path_of("mxfp4_dequantize") as kernel:
        for shape in [(520, 2048), *RAGGED]:
            q = fpsim.pack(fpsim.quantize(tensor(shape), "mxfp4"))
            testing.assert_same_bits(kernel.dequantize(q, "bfloat16"), fpsim.dequantize(q, "bfloat16"))


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [("fp8_block_matmul", Fp8BlockProductTrial, {}), ("nvfp4_matmul", Nvfp4ProductTrial, {"bias": "float32"})],
)
def test_products_give_the_simulators_bits_on_summable_data(name, kind, options):
    with every_path_of(name) as kernel:
        for shape in PRODUCTS:
            trial = kind(shape, "bfloat16", "summable", options)
            a, b = (operand.record for operand in trial.operands)
            reference = fpsim.scaled_mm(a, b, bias=trial.bias, out_dtype="bfloat16")
            np.testing.assert_array_equal(trial.call(kernel)["out"], reference)


def test_the_grouped_product_gives_the_simulators_bits_and_keeps_the_oracles_rule():
    with every_path_of("nvfp4_grouped_matmul") as kernel:
        for shape in [(9, 260, 1061, 4), (300, 9, 80, 5), (4200, 3, 32, 2)]:
            trial = Nvfp4GroupedTrial(
                shape, "float32", "spare", dict.fromkeys(("global_scales", "alpha", "bias"), True)
            )
            trial.verify(answer := trial.call(kernel))
            np.testing.assert_array_equal(
                answer["out"], fpsim.grouped_mm(*trial.operands, trial.ends, **trial.epilogue)
            )
            with pytest.raises(Unlawful):
                trial.verify({"out": np.roll(answer["out"], 1, axis=0)})
