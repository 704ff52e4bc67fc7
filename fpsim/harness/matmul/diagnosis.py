"""Names the cause of a wrong product, by taking the problem's features away until the backend gets it right."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

from fpsim.codec import code_values
from fpsim.golden.problems import Problem, elements_of, operand
from fpsim.golden.products import coded
from fpsim.harness.backend import BackendError, Unsupported
from fpsim.harness.compare import VacuousComparison, values_of
from fpsim.harness.diagnosis.causes import Cause
from fpsim.harness.matmul.calls import Multiplier, declared_bits
from fpsim.harness.matmul.epilogue_faults import epilogue_cause
from fpsim.harness.matmul.experiments import close, kept_bits, neutral, small_sums, without_epilogue
from fpsim.harness.matmul.scale_faults import scale_cause
from fpsim.records import FORMATS, Quantized

# Multiples of rows and of K that no kernel's tiles leave a remainder of.
WHOLE_ROWS, WHOLE_COLUMNS = 128, 256


@np.errstate(all="ignore")
def diagnose(run: Multiplier, problem: Problem) -> Cause | None:
    """The first cause that the evidence supports, if any does."""
    with suppress(Unsupported, BackendError, VacuousComparison):
        return next(filter(None, _causes(run, problem)), None)
    return None


def _causes(run: Multiplier, problem: Problem) -> Iterator[Cause | None]:
    plain = Multiplier(run.backend)
    if run.backend.restart():
        if run.passes(problem):
            yield Cause("state", "The result depends on earlier calls: a fresh process gets the same product right.")
        run.backend.fruitless_restarts += 1
    if run != plain and plain.passes(problem):
        if run.view:
            yield Cause("stride", f"The product is right on contiguous operands, and wrong on a {run.view} view.")
        yield Cause("padding", f"Outputs change when the padding of the swizzled scales holds {run.padding:#04x}.")
    # A scale that is read from the padding must not pass for a missing output.
    run, bare = replace(plain, padding=None), without_epilogue(problem)
    if problem.options.keys() != bare.options.keys() and plain.passes(bare):
        yield _unwritten(run, problem) or epilogue_cause(plain, problem)
    yield _narrow_accumulator(run, bare)
    if run.passes(neutral(bare)) and run.passes(small_sums(bare)):
        yield scale_cause(run, bare)
    else:
        yield from _whatever_the_scales(run, bare)
    yield _sums_only(run, bare)


def _whatever_the_scales(run: Multiplier, problem: Problem) -> Iterator[Cause | None]:
    pair, shape = (problem.a.recipe, problem.b.recipe), (WHOLE_ROWS, WHOLE_ROWS, WHOLE_COLUMNS)
    whole = coded(pair, "whole", "", "", shape, sparse=False).but(**problem.options)
    if run.passes(neutral(whole)):
        yield scale_cause(run, whole)
    if not run.passes(problem) and run.passes(problem, columns=WHOLE_COLUMNS):
        yield _tail_of_k(run, problem)
    yield _unwritten(run, problem)
    if not run.passes(problem) and run.passes(problem, rows=WHOLE_ROWS):
        m, n = problem.expected.shape
        yield Cause("ragged", f"A {m} x {n} product is wrong, and right once both are padded to {WHOLE_ROWS}.")
    yield _misread_codes(run, neutral(problem))
    yield _misplaced_elements(run, problem)


def _unwritten(run: Multiplier, problem: Problem) -> Cause | None:
    """Outputs that do not follow the operands: negating a neither negates them nor moves them by the right amount."""
    up, down = (run.values(small_sums(problem, sign)) for sign in (1, -1))
    deaf = ~(((up == -down) & (up != 0)) | close(up - down, 4))
    if not deaf.any():
        return None
    held = np.unique(up[deaf])
    where = "all outputs" if deaf.all() else f"{deaf.sum()} of {deaf.size} outputs"
    mode = " and ".join(f"{k}={v}" if k in ("out_dtype", "split_k") else k for k, v in problem.options.items())
    what = f"hold {held[0]:g}" if len(held) == 1 else "hold stale values"
    return Cause("unwritten", f"{f'With {mode}, ' if mode else 'Here '}{where} {what} whatever the operands are.")


def _narrow_accumulator(run: Multiplier, problem: Problem) -> Cause | None:
    bits, due = kept_bits(run, problem), declared_bits(run.backend.declared)
    if bits is None or bits >= due:
        return None
    like = {8: ", as bfloat16 does", 11: ", as float16 does"}.get(bits, "")
    return Cause("accumulator", f"Sums keep {bits} significant bits{like}, where {due} are due: 2^{bits} + 1 is wrong.")


def _partners(run: Multiplier, problem: Problem) -> np.ndarray:
    """For each column of a, the column of b that it meets: -1 for none, and -2 if the outputs make no sense."""
    k = problem.a.shape[1]
    places = 4 ** np.arange(6)
    a, b = operand(problem.a.recipe, np.eye(k)), operand(problem.b.recipe, np.arange(k) // places[:, None] % 4 + 1)
    digits = run.values(replace(problem, a=a, b=b))
    return np.select([np.isin(digits, (1, 2, 3, 4)).all(1), ~digits.any(1)], [(digits - 1) @ places, -1], -2)


def _tail_of_k(run: Multiplier, problem: Problem) -> Cause:
    k, missing = problem.a.shape[1], _partners(run, problem) == -1
    if missing.any():
        swapped = problem.a.recipe.scheme.element.bits == 4 and k % 2 and missing.sum() == 1
        hint = ", as it also is when both operands are unpacked high nibble first" if swapped else ""
        return Cause("ragged", f"With K = {k}, the tail from column {missing.argmax()} on is left out{hint}.")
    return Cause("padding", f"With K = {k}, something beyond the last column joins the sum; zeros there put it right.")


def _misplaced_elements(run: Multiplier, problem: Problem) -> Cause | None:
    partners = _partners(run, problem)
    columns = np.arange(len(partners))
    if (partners == columns ^ 1)[: len(columns) // 2 * 2].all():
        return Cause(
            "nibble-order", "One operand's neighbouring elements are exchanged; the even one is the low nibble."
        )
    first = int((partners != columns).argmax())
    if first and (partners[first:] == -1).all():
        return _tail_of_k(run, problem)
    return None


def _misread_codes(run: Multiplier, problem: Problem) -> Cause | None:
    """For a problem whose scales are all 1."""
    result = run(problem)
    got, wrong, expected = values_of(result), run.wrong(problem, result), values_of(problem.expected)
    if not wrong.any():
        return None
    if not np.isfinite(expected[wrong]).any():
        return Cause("special-value", f"A NaN or an infinity is lost: {expected[wrong][0]} becomes {got[wrong][0]:g}.")
    scheme, ratio = problem.a.recipe.scheme, got.flat[0] / expected.flat[0]
    constant = ratio != 0 and close(got, ratio * expected).all()
    if constant and scheme.family == "mx":
        return Cause("e8m0-decode", f"Scale byte 127 means 1, but outputs are {ratio:g} times what they should be.")
    siblings = [[f for f in FORMATS.values() if f.bits == q.recipe.scheme.element.bits] for q in (problem.a, problem.b)]
    for left, right in product(*siblings):
        read = code_values(left)[problem.a.codes].astype(np.float64) @ code_values(right)[problem.b.codes].T
        if np.isfinite(got).any() and np.allclose(got, read, rtol=2.0**-20, atol=0, equal_nan=True):
            return Cause("wrong-format", f"The outputs are those of reading a as {left} and b as {right}.")
    if constant:
        return Cause("scale-misapplied", f"Even with every scale at 1, outputs carry a factor of {ratio:g}.")
    if run.passes(replace(problem, a=_without_subnormals(problem.a), b=_without_subnormals(problem.b))):
        return Cause("subnormal", "The product is right once its subnormal elements are replaced by zeros.")
    return None


def _without_subnormals(q: Quantized) -> Quantized:
    values = elements_of(q)
    return operand(q.recipe, np.where(np.abs(values) < 2.0**q.recipe.scheme.element.min_exponent, 0, values))


def _sums_only(run: Multiplier, problem: Problem) -> Cause | None:
    result = run(problem)
    wrong = run.wrong(problem, result)
    error = (np.abs(values_of(result) - problem.expected) / problem.magnitudes())[wrong]
    if not wrong.any() or not error.max() < 2.0**-5:
        return None
    if (np.count_nonzero(elements_of(problem.a), axis=1) < 2).all():
        return None
    if (_partners(run, problem) != np.arange(problem.a.shape[1])).any():
        return None
    return Cause(
        "accumulator",
        f"Single products are right, but sums are off by up to 2^{np.log2(error.max()):.0f} "
        "of their terms: partial sums are held in too narrow a type.",
    )
