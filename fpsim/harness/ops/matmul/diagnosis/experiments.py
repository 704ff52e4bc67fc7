"""Variations on a failing problem, each of which changes one thing."""

from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.golden.cases.products import bias_for, ladder
from fpsim.golden.cases.sizes import sized_product, with_options
from fpsim.golden.problems import FLOAT32_BITS, Problem, elements_of, operand, scales_of
from fpsim.harness.core.bits import values_of
from fpsim.harness.ops.matmul.source import Multiplier, narrow_output
from fpsim.records import Quantized


def without_epilogue(problem: Problem) -> Problem:
    return problem.but(bias=None, out_dtype=None, out_scale=None)


def rescaled(q: Quantized, scales: Any, global_scale: Any = 1) -> Quantized:
    return operand(q.recipe, elements_of(q), scales, global_scale)


def neutral(problem: Problem) -> Problem:
    """With every scale at 1."""
    return replace(problem, a=rescaled(problem.a, 1), b=rescaled(problem.b, 1))


def with_rows(problem: Problem, a_row: Any, b_row: Any) -> Problem:
    """The same shapes, scales and options, and these elements in every row."""
    a, b = (
        operand(q.recipe, np.broadcast_to(row, q.shape), scales_of(q), q.global_scale)
        for q, row in ((problem.a, a_row), (problem.b, b_row))
    )
    return replace(problem, a=a, b=b)


def leading_columns(problem: Problem, count: int) -> Problem:
    """With zeros in the other columns of a."""
    return replace(problem, a=replace(problem.a, codes=problem.a.codes * (np.arange(problem.shape[2]) < count)))


def resized(problem: Problem, shape: tuple[int, ...]) -> Problem:
    """A problem of another shape, with the same recipes and options."""
    other = sized_product(problem.pair, shape)
    bias = problem.options.get("bias")
    return with_options(other, **problem.options | {"bias": None if bias is None else bias_for(other, bias.dtype.name)})


def small_sums(problem: Problem, sign: float = 1) -> Problem:
    """Every sum is 2 * sign, the bias is 0 and all scales are 1."""
    first_two = np.arange(problem.a.shape[1]) < 2
    options = {
        key: np.full_like(problem.options[key], key == "out_scale")
        for key in problem.options.keys() & {"bias", "out_scale"}
    }
    return neutral(with_rows(problem, sign * first_two + 0.0, first_two)).but(**options)


def close(x: Any, y: Any) -> np.ndarray:
    """Equal but for the roundings of a few float32 operations."""
    return np.isclose(x, y, rtol=2.0**-20, atol=0)


def kept_bits(run: Multiplier, like: Problem) -> int | None:
    """The significant bits that the accumulator keeps, up to 24; None if the ladder fails in some other way."""
    if narrow_output(run.backend.declared):
        return None
    problem = replace(ladder((like.a.recipe, like.b.recipe), FLOAT32_BITS), options=without_epilogue(like).options)
    got, expected = run.values(problem), values_of(problem.but(unit=None).expected)
    small = expected.min() / 2
    lost = got != expected
    if not lost.any():
        return FLOAT32_BITS
    # The narrowest sum that fails is 2^bits + 1 small terms, and none near it is off by much; larger ones may overflow.
    bits = int(np.log2(expected[lost].min() / small))
    near = (np.abs(got - expected) <= 2 * small + expected * 2.0**-bits) | (expected > small * 2.0 ** (bits + 2))
    return bits if bits > 2 and near.all() else None
