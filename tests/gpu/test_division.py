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
