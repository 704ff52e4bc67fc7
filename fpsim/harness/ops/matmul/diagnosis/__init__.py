"""Names the cause of a wrong product, by taking the problem's features away until the backend gets it right."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fpsim.golden.cases.products import coded
from fpsim.golden.model import bits_of
from fpsim.golden.problems import Problem, elements_of
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.exhibits import extent
from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses.patterns import stride_cause
from fpsim.harness.hypotheses.triggers import boundary
from fpsim.harness.ops.matmul.diagnosis.epilogue import epilogue_cause
from fpsim.harness.ops.matmul.diagnosis.experiments import (
    kept_bits,
    neutral,
    resized,
    small_sums,
    with_rows,
    without_epilogue,
)
from fpsim.harness.ops.matmul.diagnosis.operands import misread_operands, overflowing_sums
from fpsim.harness.ops.matmul.diagnosis.scales import Weights, scale_cause, undecoded_scales
from fpsim.harness.ops.matmul.source import Multiplier, declared_bits, narrow_output

# Multiples of rows and of K that no kernel's tiles leave a remainder of.
WHOLE_ROWS, WHOLE_COLUMNS = 128, 256
# Of the terms' total size: what a narrow accumulator may lose, and a wrong term would exceed.
ACCUMULATOR_ERROR = 2.0**-5


def stage_of(run: Multiplier, problem: Problem) -> str:
    """The first step that a failing problem cannot do without. Faults in different steps are different bugs."""
    plain, bare = run.plain, without_epilogue(problem)
    with suppress(*NO_ANSWER):
        if run != plain and plain.passes(problem):
            return "view" if run.view else "padding"
        if bare.options.keys() != problem.options.keys() and plain.passes(bare):
            return "epilogue"
    return "sums"


def diagnose(run: Multiplier, problem: Problem, narrow_sums_known: bool = False) -> Cause | None:
    """The first cause that the evidence supports, if any does."""
    with suppress(*NO_ANSWER):
        return next(filter(None, _causes(run, problem, narrow_sums_known)), None)
    return None


def _causes(run: Multiplier, problem: Problem, narrow_sums_known: bool) -> Iterator[Cause | None]:
    if narrow_output(run.backend.declared) and (sides := _sides_of_near_misses(run, problem)):
        if sides == {-1} and problem.exact and "bias" not in problem.options:
            yield Cause("rounding", f"Wrong outputs are one step of {problem.out_dtype} nearer zero, as if truncated.")
        return  # a narrow output cannot show which step lost that bit
    plain, stage = run.plain, stage_of(run, problem)
    if stage == "view":
        yield stride_cause(str(run.view))
    if stage == "padding":
        yield Cause("padding", f"Outputs change when the padding of the scales holds {run.padding:#04x}.")
    # A scale that is read from the padding must not pass for a missing output.
    run, bare = replace(plain, padding=None), without_epilogue(problem)
    if stage == "epilogue":
        yield _unwritten(run, problem) or epilogue_cause(plain, problem)
        return
    # Sums in float16 are both narrow and short of range. Those of a block are partial sums, not the accumulator.
    narrow, overflow = None if narrow_sums_known else _narrow_accumulator(run, bare), overflowing_sums(run, bare)
    yield from (overflow, narrow) if problem.a.recipe.scheme.block[1] else (narrow, overflow)
    if run.passes(neutral(bare)) and run.passes(small_sums(bare)):
        yield scale_cause(run, bare)
    else:
        yield from _whatever_the_scales(run, bare)
    yield _sums_only(run, bare)


def _sides_of_near_misses(run: Multiplier, problem: Problem) -> set[int]:
    """If every wrong output is one step from the right one: -1 for those nearer zero, and 1 for those further."""
    got = run(problem)
    steps = set((bits_of(got).astype(int) - bits_of(problem.expected))[run.wrong(problem, got)].tolist())
    return steps if steps <= {-1, 1} else set()


def _whatever_the_scales(run: Multiplier, problem: Problem) -> Iterator[Cause | None]:
    whole = coded(problem.pair, "whole", "", "", (WHOLE_ROWS, WHOLE_ROWS, WHOLE_COLUMNS), sparse=False)
    if run.passes(neutral(whole := whole.but(**problem.options))):
        yield scale_cause(run, whole)
    counted = _miscounted_columns(run, problem)
    if counted and counted.fault != "unclassified":
        yield counted
    yield _unwritten(run, problem)
    yield misread_operands(run, neutral(problem))
    yield undecoded_scales(run, problem)
    yield counted
    yield _remainder(run, problem)


def _remainder(run: Multiplier, problem: Problem) -> Cause | None:
    """Right once zeros fill the tiles. Filling also changes the size, so the same remainder must fail further on."""
    (m, n, k), wrong = problem.shape, run.wrong(problem, run(problem))
    if not wrong.any():
        return None
    if _needs_whole_columns(run, problem):
        filled = f"right once zeros fill K to a multiple of {WHOLE_COLUMNS}"
        return Cause("ragged", f"With K = {k} the product is wrong, and {filled}.")
    further = ((m + WHOLE_ROWS, n, k), (m, n + WHOLE_ROWS, k))
    if run.passes(problem, rows=WHOLE_ROWS) and not any(run.passes(resized(problem, shape)) for shape in further):
        filled = f"right once zeros fill both to a multiple of {WHOLE_ROWS}"
        return Cause("ragged", f"With M = {m} and N = {n} the outputs in {extent(wrong)} are wrong, and {filled}.")
    return None


def _needs_whole_columns(run: Multiplier, problem: Problem) -> bool:
    m, n, k = problem.shape
    if k % WHOLE_COLUMNS == 0 or not run.passes(problem, columns=WHOLE_COLUMNS):
        return False
    return not run.passes(resized(problem, (m, n, k + WHOLE_COLUMNS))) or run.passes(resized(problem, problem.shape))


def _unwritten(run: Multiplier, problem: Problem) -> Cause | None:
    """The wrong outputs hold the same under other operands."""
    got = run(problem)
    wrong, held = run.wrong(problem, got), values_of(got)
    others = (run.values(trial) for trial in (small_sums(problem), small_sums(problem, -1.5), neutral(problem)))
    if not wrong.any() or not all(np.array_equal(other[wrong], held[wrong], equal_nan=True) for other in others):
        return None
    values = np.unique(held[wrong])
    where = "All outputs" if wrong.all() else f"{wrong.sum()} of the outputs in {extent(wrong)}"
    what = f"hold {values[0]:g}" if values.size == 1 else "keep their values"
    return Cause("unwritten", f"{where} {what} under other operands too, as if they were never written.")


def _narrow_accumulator(run: Multiplier, problem: Problem) -> Cause | None:
    bits, needed = kept_bits(run, problem), declared_bits(run.backend.declared)
    if bits is None or bits >= needed:
        return None
    like = {8: ", as in bfloat16", 11: ", as in float16"}.get(bits, "")
    return Cause("accumulator", f"Sums keep {bits} significant bits{like}, not {needed}: 2^{bits} + 1 is wrong.")


def _miscounted_columns(run: Multiplier, problem: Problem) -> Cause | None:
    """With ones for elements and scales, each output counts the columns that take part."""
    k, ones = problem.shape[2], neutral(problem)
    wrong = run.wrong(problem, run(problem))
    if not wrong.any() or k >= 1 << declared_bits(run.backend.declared):
        return None

    def count(start: int, stop: int) -> float:
        row = (np.arange(k) >= start) & (np.arange(k) < stop)
        return float(run.values(with_rows(ones, row, row)).flat[wrong.argmax()])

    total = count(0, k)
    if total == k:
        return None
    filled = f"right once zeros fill K to a multiple of {WHOLE_COLUMNS}"
    if not total <= k and _needs_whole_columns(run, problem):
        return Cause("padding", f"With K = {k}, a sum of ones comes to {total:g}, and is {filled}.")
    if total == 0 and _needs_whole_columns(run, problem):
        return Cause("ragged", f"With K = {k} no column is summed, and the product is {filled}.")
    if not 0 < total < k or count(0, 0) or not (found := boundary(lambda stop: count(0, stop) != stop, 0, k)):
        return None
    if found[0] == total and count(found[0], k) == 0:
        fault = "ragged" if k - found[0] < WHOLE_COLUMNS else "unclassified"  # more than a tile is no remainder
        return Cause(fault, f"With K = {k}, the columns from {found[0]} on are left out of the sum.")
    return Cause(
        "unclassified",
        f"With K = {k}, a sum of ones comes to {total:g}; column {found[0]} is the first that is miscounted.",
    )


def _sums_only(run: Multiplier, problem: Problem) -> Cause | None:
    result = run(problem)
    wrong = run.wrong(problem, result)
    error = (np.abs(values_of(result) - problem.expected) / problem.magnitudes())[wrong]
    if (
        not wrong.any()
        or not error.max() < ACCUMULATOR_ERROR
        or np.count_nonzero(elements_of(problem.a), axis=1).max() < 2
    ):
        return None
    # A small term that is wrong gives a small error too, but does not clear the result's low bits.
    has_low_bits = (np.frexp(values_of(result)[wrong])[0] * 2 ** declared_bits(run.backend.declared) % 1).any()
    if has_low_bits and problem.summable:
        return None
    if Weights(run, problem).wrong.any():
        return None
    within = f"2^{np.ceil(np.log2(error.max())):.0f} of their terms"
    return Cause(
        "accumulator",
        f"The single products tried are right, but sums are off by up to {within}, as when partial sums are narrowed.",
    )
