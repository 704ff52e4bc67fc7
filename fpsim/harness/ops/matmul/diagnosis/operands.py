"""Guesses at how a product misreads its elements. Each must give the wrong outputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from fpsim.golden.cases.products import every_code
from fpsim.golden.problems import Problem, elements_of
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses import Hypothesis, first_fit
from fpsim.harness.hypotheses.formats import siblings
from fpsim.harness.hypotheses.orders import nibble_orders
from fpsim.harness.ops.matmul.diagnosis.experiments import close, neutral, small_sums
from fpsim.harness.ops.matmul.source import Multiplier
from fpsim.records import Format, Quantized

FLOAT16_LIMIT = 65520  # the least that rounds to infinity
SAMPLED = 64  # rows and columns on which a guess is tried

Read = Callable[[Quantized], np.ndarray]


def misread_operands(run: Multiplier, problem: Problem) -> Cause | None:
    """For a problem whose scales are all 1."""
    result = run(problem)
    got, wrong, expected = values_of(result), run.wrong(problem, result), values_of(problem.expected)
    if not wrong.any():
        return None
    if not np.isfinite(expected[wrong]).any():
        return Cause("special-value", f"A NaN or an infinity is lost: {expected[wrong][0]} becomes {got[wrong][0]:g}.")
    ratio = got[wrong][0] / expected[wrong][0]
    constant = ratio != 0 and wrong.all() and close(got, ratio * expected).all() and _has_factor(run, problem, ratio)
    if constant and problem.a.recipe.scheme.family == "mx" and np.frexp(ratio)[0] == 0.5:
        return Cause(
            "e8m0-decode", f"Under scale byte 127, which means 1, outputs are {ratio:g} times what they should be."
        )
    # Many misreadings of sparse data give zeros, so then the right outputs must fit too.
    if not got[wrong].any() and max(wrong.shape) <= SAMPLED:
        wrong = np.ones_like(wrong)
    rows, columns = np.flatnonzero(wrong.any(axis=1))[:SAMPLED], np.flatnonzero(wrong.any(axis=0))[:SAMPLED]
    a, b = replace(problem.a, codes=problem.a.codes[rows]), replace(problem.b, codes=problem.b.codes[columns])
    got, wrong = got[np.ix_(rows, columns)], wrong[np.ix_(rows, columns)]

    def fits(predict: Callable[[Quantized, Quantized], np.ndarray]) -> bool:
        """It must also leave the right outputs right."""
        predicted = predict(a, b)
        same = close(got, predicted) | np.isnan(got) & np.isnan(predicted)
        untouched = close(predicted, _product(elements_of, elements_of, a, b)) | ~np.isfinite(predicted)
        return bool(np.isfinite(got[wrong]).any() and (same | ~wrong & untouched).all())

    # Any shuffle of sparse operands gives zeros.
    guesses = [guess for guess in _misreadings(problem) if got.any() or guess.cause.fault == "subnormal"]
    if cause := first_fit(guesses, fits):
        return cause
    return (
        Cause("scale-misapplied", f"Even with every scale at 1, outputs carry a factor of {ratio:g}.")
        if constant
        else None
    )


def _has_factor(run: Multiplier, problem: Problem, ratio: float) -> bool:
    """On every code, and at another shape: a few codes that are misread, or rows that are added up, look alike."""
    other = neutral(every_code(problem.pair, specials=False))
    return bool(close(run.values(other), ratio * values_of(other.expected)).all())


def _product(left: Read, right: Read, a: Quantized, b: Quantized) -> np.ndarray:
    return left(a) @ right(b).T


def _read_as(fmt: Format, q: Quantized) -> np.ndarray:
    return values_of(q.codes, fmt)


def _flushed(q: Quantized) -> np.ndarray:
    values = elements_of(q)
    return np.where(np.abs(values) < 2.0**q.recipe.scheme.element.min_exponent, 0, values)


def _misreadings(problem: Problem) -> Iterator[Hypothesis]:
    formats = [recipe.scheme.element for recipe in problem.pair]
    for whose, sides in (("both operands", (True, True)), ("a", (True, False)), ("b", (False, True))):

        def on(read: Read) -> partial:
            left, right = (read if changed else elements_of for changed in sides)  # noqa: B023
            return partial(_product, left, right)

        yield Hypothesis(Cause("subnormal", f"Subnormal elements of {whose} are read as zero."), on(_flushed))
        yield Hypothesis(
            Cause("unclassified", f"The elements of {whose} lose their sign."), on(lambda q: np.abs(elements_of(q)))
        )
    for side, fmt in enumerate(formats):
        for order in nibble_orders(lambda rearrange, q: rearrange(elements_of(q))) if fmt.bits == 4 else ():
            reads = (order.predict, elements_of) if side == 0 else (elements_of, order.predict)
            yield Hypothesis(
                replace(order.cause, sentence=f"In one operand. {order.cause.sentence}"), partial(_product, *reads)
            )
    for left, right in product(*([fmt, *siblings(fmt)] for fmt in formats)):
        cause = Cause("wrong-format", f"The outputs are those of reading a as {left} and b as {right}.")
        yield Hypothesis(cause, partial(_product, partial(_read_as, left), partial(_read_as, right)))


def overflowing_sums(run: Multiplier, problem: Problem) -> Cause | None:
    """Outputs that are not finite, just where a sum of unscaled products is beyond float16."""
    lost = ~np.isfinite(run.values(problem)) & np.isfinite(values_of(problem.expected))
    if not lost.any() or not run.passes(small_sums(problem)):
        return None
    a, b, k = elements_of(problem.a), elements_of(problem.b), problem.shape[2]
    width = problem.a.recipe.scheme.block[1] or k
    blocks = (slice(start, start + width) for start in range(0, k, width))
    beyond = np.logical_or.reduce([np.abs(a[:, block] @ b[:, block].T) >= FLOAT16_LIMIT for block in blocks])
    if not np.array_equal(beyond, lost):
        return None
    return Cause(
        "overflow", "Outputs are not finite wherever a sum exceeds 65504 before it is scaled: it is held in float16."
    )
