from dataclasses import replace

import numpy as np
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

import fpsim
from fpsim import testing
from tests.harness.kernels import backend, nvfp4

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@SEEDED
@given(st.data(), st.sampled_from(list(fpsim.RECIPES.values())))
def test_every_dialect_is_lawful(data, recipe):
    x = data.draw(testing.tensors(recipe))
    g = (
        data.draw(st.none() | testing.global_scales(x, divides=recipe.global_divides))
        if recipe.scheme.two_level
        else None
    )
    testing.assert_lawful(x, fpsim.quantize(x, recipe, global_scale=g), global_scale=g)
    q = data.draw(testing.quantized_tensors(recipe))
    testing.assert_dequantized(q, fpsim.dequantize(q, "bfloat16"))


def test_a_failure_shrinks_to_one_plain_block():
    def fails(x):
        try:
            testing.assert_lawful(x, nvfp4("jax", x, "nvfp4"))
        except AssertionError:
            return True
        return False

    assert find(testing.tensors("nvfp4"), fails, settings=SEEDED).tolist() == [[1] * 16]


def test_cast_inputs_reach_a_tie():
    def differs(x):
        return (fpsim.encode(x, "e4m3fn") != fpsim.encode(x, "e4m3fn", rounding="nearest-away")).any()

    assert find(testing.cast_inputs("e4m3fn"), differs, settings=SEEDED).size == 2


def test_assertions_refuse_zeros():
    zeros = np.zeros((1, 16), np.float32)
    q = fpsim.quantize(zeros, "nvfp4")
    for compare in (
        lambda: testing.assert_same_bits(zeros, zeros),
        lambda: testing.assert_same_bits(q.codes + 8, q.codes + 8, "e2m1"),
        lambda: testing.assert_lawful(zeros, q),
        lambda: testing.assert_dequantized(q, zeros),
        lambda: testing.assert_conforms(object()),
    ):
        with pytest.raises(testing.VacuousComparison):
            compare()


def test_assertions_say_what_is_wrong():
    x = np.full((1, 16), 0.75, np.float32)
    q = fpsim.quantize(x, "nvfp4")
    with pytest.raises(AssertionError, match=r"(?s)zero-collapse: .* Every element becomes zero .* 16 of 16"):
        testing.assert_lawful(x, replace(q, codes=0 * q.codes))
    with pytest.raises(AssertionError, match=r"got = 1\.5 \(x16\)"):
        testing.assert_dequantized(q, 2 * x)
    with pytest.raises(AssertionError, match=r"1 of 2, first at \[1\]"):
        testing.assert_same_bits(np.array([1, -0.0]), np.array([1, 0.0]))
    with pytest.raises(AssertionError, match="zero-collapse"):
        testing.assert_conforms(backend(nvfp4, "jax"), examples=1)
    assert [result.verdict for result in testing.assert_conforms(backend(nvfp4, None), examples=1)] == ["lawful"]


def test_quantized_tensors_are_compared_part_by_part():
    q = fpsim.quantize(np.linspace(-3, 5, 64, dtype=np.float32).reshape(2, 32), "nvfp4")
    testing.assert_same_bits(fpsim.pack(q, swizzle=True), q)
    for other in (replace(q, codes=q.codes ^ 8), replace(q, scales=q.scales - 1), replace(q, global_scale=1)):
        with pytest.raises(AssertionError):
            testing.assert_same_bits(other, q)
