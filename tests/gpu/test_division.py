"""The fact behind the kernels' cheap division, for every pair of significands."""

import numba
import numpy as np
import pytest
from numba.extending import intrinsic


@intrinsic
def fma(typing_context, a, b, c):
    return a(a, b, c), lambda context, builder, signature, arguments: builder.fma(*arguments)


@numba.njit(error_model="numpy")
def misses(numerators, divisors):
    """How many quotients differ from the rounded one, before and after the correction."""
    before = after = 0
    for index in range(len(divisors)):
        divisor = divisors[index]
        reciprocal = np.float32(1) / divisor
        for place in range(len(numerators)):
            x = numerators[place]
            rough = x * reciprocal
            before += rough != x / divisor
            after += fma(fma(rough, divisor, -x), -reciprocal, rough) != x / divisor
    return before, after


@pytest.mark.slow
def test_one_correction_gives_the_rounded_quotient_of_any_16_bit_float():
    significands = (np.arange(1 << 23, dtype=np.uint32) | 0x3F800000).view(np.float32)
    before, after = misses(significands[:: 1 << 13].copy(), significands)
    assert before > 0
    assert after == 0


@numba.njit(error_model="numpy")
def misses_beside(tie, divisors, steps):
    """The same count, for each divisor's float32 numerator that lies `steps` from `tie` times it."""
    numerators = ((tie * divisors).view(np.int32) + np.int32(steps)).astype(np.int32).view(np.float32)
    before = after = 0
    for index in range(len(divisors)):
        x, divisor = numerators[index], divisors[index]
        reciprocal = np.float32(1) / divisor
        rough = x * reciprocal
        before += rough != x / divisor
        after += fma(fma(rough, -divisor, x), reciprocal, rough) != x / divisor
    return before, after


@pytest.mark.slow
def test_one_correction_gives_the_rounded_quotient_of_any_float32_beside_an_fp8_tie():
    """The CPU's kernels rely on this. Further off, a quotient that is wrong in its last place has the same code."""
    significands = (np.arange(1 << 23, dtype=np.uint32) | 0x3F800000).view(np.float32)
    ties = range(1, 32, 2)  # the significand of a tie has at most five bits
    before, after = np.sum([misses_beside(np.float32(t), significands, n) for t in ties for n in range(-6, 7)], axis=0)
    assert before > 0
    assert after == 0
