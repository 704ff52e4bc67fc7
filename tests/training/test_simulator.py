from fractions import Fraction

import numpy as np
import pytest

import fpsim
from fpsim.gradients import philox
from fpsim.records.training import HADAMARD_SIGNS
from tests.training.support import assert_same, gaussian


def test_philox_gives_random123s_known_answer():
    assert philox(np.array(0), seed=0).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_hadamard_is_the_signed_sylvester_matrix_and_keeps_products():
    sylvester = np.array([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    assert [i for i, sign in enumerate(HADAMARD_SIGNS) if sign < 0] == [3, 5, 6, 7, 8, 9, 10, 12, 14, 15]
    assert_same(fpsim.hadamard(np.eye(16, dtype=np.float32)), np.float32(np.diag(HADAMARD_SIGNS) @ sylvester / 4))
    a, b = np.round(8 * gaussian((2, 3, 21)))
    assert_same(fpsim.hadamard(a) @ fpsim.hadamard(b).T, a @ b.T)


def test_gradients_are_true_sums_of_the_dequantized_operands():
    x, weight, dy = gaussian((5, 20)), gaussian((4, 20), seed=1), gaussian((5, 4), seed=2)
    step = fpsim.linear_step(x, weight, dy, "nvfp4", bias=np.zeros(4, np.float32))

    def exact(array):
        return np.array([[Fraction(value) for value in row] for row in array.tolist()])

    assert_same(step.grad_input, np.float32(exact(dy) @ exact(fpsim.fake_quantize(weight, "nvfp4"))))
    assert_same(step.grad_weight, np.float32(exact(dy).T @ exact(fpsim.fake_quantize(x, "nvfp4"))))
    assert_same(step.grad_bias, np.float32(exact(dy).sum(axis=0)))


def test_square_tiles_give_a_weight_and_its_transpose_the_same_values():
    weight = gaussian((40, 23))
    assert_same(fpsim.fake_quantize(weight.T, "nvfp4-2d"), fpsim.fake_quantize(weight, "nvfp4-2d").T)


def test_bad_shapes_are_refused():
    with pytest.raises(ValueError, match="in_features = 4"):
        fpsim.linear_step(gaussian((2, 3)), gaussian((5, 4)), gaussian((2, 5)), "nvfp4")
    with pytest.raises(ValueError, match="grad_output must have"):
        fpsim.linear_step(gaussian((2, 4)), gaussian((5, 4)), gaussian((5, 2)), "nvfp4")
    with pytest.raises(ValueError, match="one shape on every rank"):
        fpsim.run_collective("all_reduce", [gaussian(2), gaussian(3)])
    with pytest.raises(ValueError, match="unknown codec"):
        fpsim.wire_encode(gaussian(2), "fbgemm")
