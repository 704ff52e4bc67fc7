"""What the Numba and the Triton kernels must both do. Each function takes the package, `fastpath.cpu` or `.gpu`."""

from importlib import import_module

import numpy as np

import fpsim
from fpsim.backends._layers import Layers
from fpsim.golden.values import both_signs, midpoints, with_neighbours
from fpsim.records.wire import HFP8
from tests.gpu.support import extremes
from tests.training.support import DTYPES, assert_same, assert_same_quantized, gaussian


def awkward_tensors(dtype):
    yield gaussian((3, 5, 37), dtype)
    yield gaussian((48, 7), dtype).T
    yield extremes(dtype)
    yield gaussian((1,), dtype)
    if dtype != "float16":
        yield gaussian((4, 32), dtype) * np.array(2.0**-120, dtype=extremes(dtype).dtype)


def check_stochastic_rounding(package, dtype):
    kernels = import_module(f"{package}.pretraining")
    for x, (seed, stream) in zip(
        awkward_tensors(dtype), [(0, 0), (2**64 - 1, 2**32 - 1), (2**40 + 3, 1)] * 2, strict=False
    ):
        expected = fpsim.pack(fpsim.quantize_stochastic(x, seed=seed, stream=stream))
        assert_same_quantized(kernels.quantize_stochastic(x, seed=seed, stream=stream), expected)
    for shape in ((0, 16), (2, 0)):
        assert kernels.quantize_stochastic(gaussian(shape, dtype), seed=1).shape == shape


def check_hadamard(package, dtype):
    kernels = import_module(f"{package}.pretraining")
    for x in (*awkward_tensors(dtype), gaussian((0, 5), dtype), gaussian((2, 0), dtype)):
        assert_same(kernels.hadamard(x), fpsim.hadamard(x))


def boundaries(codec):
    """One row whose multiplier is 1, with every tie and its neighbours."""
    ties = midpoints(HFP8[codec].element).astype(np.float32)
    return np.append(np.float32(HFP8[codec].top), both_signs(with_neighbours(ties[ties < HFP8[codec].top])))


def check_messages(package, device, codec, dtype):
    ours = Layers(import_module(package), device)
    cases = [(extremes(dtype), 40), (gaussian(257, dtype), 256), (gaussian(23, dtype), 5), (gaussian(3, dtype), 1)]
    if codec in HFP8:
        cases += [(boundaries(codec), 1024), (gaussian(40_001, dtype), 20_001)]
    for (x, row_dim), output_dtype in zip(cases, DTYPES * 2, strict=False):
        wire = fpsim.wire_encode(x, codec, row_dim=row_dim)
        assert_same(ours.wire_encode(x, codec, row_dim=row_dim), wire)
        options = {"row_dim": row_dim, "output_dtype": output_dtype}
        assert_same(ours.wire_decode(wire, codec, **options), fpsim.wire_decode(wire, codec, **options))
