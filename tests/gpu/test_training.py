"""The kernels of training and communication. tests/training runs the same cases on the CPU's."""

import pytest

from tests.gpu.support import gpu_tiles, runtime
from tests.training import kernel_cases
from tests.training.support import DTYPES


@pytest.mark.parametrize("dtype", DTYPES)
def test_stochastic_rounding_has_the_simulators_bits(dtype):
    kernel_cases.check_stochastic_rounding("fastpath.gpu", dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_hadamard_has_the_simulators_bits(dtype):
    kernel_cases.check_hadamard("fastpath.gpu", dtype)


@pytest.mark.parametrize(
    ("codec", "dtype"), list(zip(["fbgemm-forward", "fbgemm-backward", "nvfp4"], DTYPES, strict=True))
)
def test_messages_have_the_simulators_bytes(codec, dtype):
    with gpu_tiles(large=False):
        kernel_cases.check_messages("fastpath.gpu", runtime.default_device().type, codec, dtype)
