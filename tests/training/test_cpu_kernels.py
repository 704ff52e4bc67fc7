import pytest

import fpsim
from fastpath.cpu import pretraining
from tests.training import kernel_cases
from tests.training.support import DTYPES, assert_same, assert_same_quantized, gaussian


@pytest.mark.parametrize("dtype", DTYPES)
def test_stochastic_rounding_has_the_simulators_bits(dtype):
    kernel_cases.check_stochastic_rounding("fastpath.cpu", dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_hadamard_has_the_simulators_bits(dtype):
    kernel_cases.check_hadamard("fastpath.cpu", dtype)


def test_threads_do_not_change_the_bits():
    x = gaussian((601, 523))
    assert_same_quantized(pretraining.quantize_stochastic(x, seed=9), fpsim.pack(fpsim.quantize_stochastic(x, seed=9)))
    assert_same(pretraining.hadamard(x), fpsim.hadamard(x))


@pytest.mark.parametrize("quantize", [fpsim.quantize_stochastic, pretraining.quantize_stochastic])
def test_bad_seeds_are_refused(quantize):
    for options in ({"seed": -1}, {"seed": 2**64}, {"seed": 0, "stream": 2**32}):
        with pytest.raises(ValueError, match="must be from 0 to"):
            quantize(gaussian(16), **options)
    with pytest.raises(TypeError, match="seed must be an integer"):
        quantize(gaussian(16), seed=0.5)
