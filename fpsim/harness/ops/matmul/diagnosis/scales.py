"""What a backend does with the scales, read from outputs that hold one product of ones each."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np

from fpsim.golden.cases.products import scaled
from fpsim.golden.problems import Problem, scales_of
from fpsim.harness.core.errors import NO_ANSWER
from fpsim.harness.core.exhibits import first_place
from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses import first_fit
from fpsim.harness.hypotheses.orders import scale_orders
from fpsim.harness.hypotheses.powers import MISUSES, fault_of
from fpsim.harness.hypotheses.triggers import boundary
from fpsim.harness.ops.matmul.diagnosis.experiments import close, leading_columns, rescaled, resized, with_rows
from fpsim.harness.ops.matmul.source import Multiplier, narrow_output
from fpsim.records import Quantized
from fpsim.records.arguments import WIDE_DTYPES

# Each block costs two calls, so a long K is sampled.
MOST_BLOCKS = 10
# A whole tile of any layout, so that a wrong offset lands on a real scale.
TELLING_ROWS = 128


def telling_blocks(run: Multiplier, problem: Problem) -> np.ndarray:
    """All the blocks of K; or the first few, the last, and those around the first that goes wrong."""
    width = problem.a.recipe.scheme.block[1] or problem.shape[2]
    count = -(-problem.shape[2] // width)
    if count <= MOST_BLOCKS:
        return np.arange(count)
    found = boundary(lambda blocks: blocks > 0 and not run.passes(leading_columns(problem, blocks * width)), 0, count)
    return np.unique(np.clip([0, 1, count - 1, *(np.arange(-1, 3) + (found[0] if found else 2))], 0, count - 1))


class Weights:
    """The weight that the backend gives to a product in the first and the last column of some blocks.

    Arrays are [columns, M, N], or broadcast to that.
    """

    def __init__(self, run: Multiplier, problem: Problem, blocks: np.ndarray | None = None) -> None:
        self.run, self.problem = run, problem
        self.blocks = telling_blocks(run, problem) if blocks is None else blocks
        k = problem.shape[2]
        width = problem.a.recipe.scheme.block[1] or k
        columns = np.stack([self.blocks * width, np.minimum((self.blocks + 1) * width, k) - 1], axis=1).ravel()
        self.got = np.stack([run.values(with_rows(problem, *[np.arange(k) == column] * 2)) for column in columns])
        self.right = np.ones(self.got.shape)
        for factor in self.factors.values():
            self.right *= factor
        self.wrong = ~close(self.got, self.right)

    def of(self, problem: Problem) -> "Weights":
        return Weights(self.run, problem, self.blocks)

    def by_row(self, q: Quantized, scales: np.ndarray) -> np.ndarray:
        """A matrix like the scales of `q`, as [columns, rows of q]."""
        return np.atleast_2d(scales)[np.arange(q.shape[0]) // (q.recipe.scheme.block[0] or q.shape[0])][
            :, self.blocks.repeat(2)
        ].T

    @cached_property
    def factors(self) -> dict[str, np.ndarray]:
        """Every multiplier, by name."""
        factors = {}
        for name, q, axis in (("a", self.problem.a, 2), ("b", self.problem.b, 1)):
            scheme = q.recipe.scheme
            kind = "block" if scheme.block[1] else "row"
            factors[f"{name}'s {'tensor' if scheme.per_tensor else kind} scale"] = np.expand_dims(
                self.by_row(q, scales_of(q)), axis
            )
            if q.global_scale is not None:
                factors[f"{name}'s global scale"] = q.global_scale.astype(np.float64) ** (
                    -1 if q.recipe.global_divides else 1
                )
        return factors

    @property
    def seen(self) -> str:
        right, got = self.right[self.wrong][0], self.got[self.wrong][0]
        return f"a product whose scales come to {right:.9g} is weighed by {got:.9g}"


def scale_cause(run: Multiplier, problem: Problem) -> Cause | None:
    """For a problem that passes once all its scales are 1."""
    if not (weights := Weights(run, problem)).wrong.any():
        return None
    a, b = (scaled(q.recipe, side, np.zeros(q.shape)) for side, q in enumerate((problem.a, problem.b)))
    if cause := _wrong_power(weights.of(replace(problem, a=a, b=b))):
        return cause
    column, *rows = first_place(weights.wrong)
    a, b = (
        rescaled(q, weights.by_row(q, scales_of(q))[column, row], q.global_scale)
        for q, row in zip((problem.a, problem.b), rows, strict=True)
    )
    uniform = weights.of(replace(problem, a=a, b=b))
    return _wrong_value(uniform) if uniform.wrong.any() else _wrong_place(weights, uniform.problem)


def undecoded_scales(run: Multiplier, problem: Problem) -> Cause | None:
    """The byte of a scale stands for its value."""
    if not all(recipe.scheme.scale_format for recipe in problem.pair):
        return None
    a, b = rescaled(problem.a, 2), rescaled(problem.b, 8)
    weights = Weights(run, replace(problem, a=a, b=b))
    bytes_of = {
        "a": int(a.scales.flat[0]) * 8,
        "b": 2 * int(b.scales.flat[0]),
        "a and b": int(a.scales.flat[0]) * int(b.scales.flat[0]),
    }
    for whose, weight in bytes_of.items() if weights.wrong.any() else ():
        if close(weights.got[weights.wrong], weight).all():
            fault = "e8m0-decode" if a.recipe.scheme.family == "mx" else "wrong-format"
            return Cause(
                fault, f"The scale byte of {whose} is used as a number, without being decoded: {weights.seen}."
            )
    return None


def _wrong_power(uniform: Weights) -> Cause | None:
    """Each scale has a prime of its own, so the weight factors in only one way."""
    got, wrong, factors = uniform.got, uniform.wrong, uniform.factors
    if not wrong.any() or not close(got[wrong], got[wrong][0]).all():
        return None
    values = np.array([factor.flat[0] for factor in factors.values()])
    which = "outputs" if wrong.all() else "some products"
    ratio = f"{which} are {got[wrong][0] / uniform.right[wrong][0]:.6g} times what they should be"
    choices = sorted(
        product((1, *MISUSES), repeat=len(factors)), key=lambda powers: sum(power != 1 for power in powers)
    )
    for powers in choices:
        weight = np.prod(values ** np.array(powers))
        if narrow := narrow_output(uniform.run.backend.declared):
            if len(set(powers) - {1}) > 1 or sum(power != 1 for power in powers) > 2 or min(powers) < -1:
                continue  # in so few bits, some far-fetched choice always fits
            weight = weight.astype(np.float32).astype(WIDE_DTYPES[narrow]).astype(np.float64)
        if not close(weight, got[wrong][0]):
            continue
        misused = {name: power for name, power in zip(factors, powers, strict=True) if power != 1}
        if sorted(misused.values()) == [0, 2] and len({name[1:] for name in misused}) == 1:
            unused, used = sorted(misused, key=misused.__getitem__)
            return Cause("scale-shared", f"One scale serves both operands: {used} stands in for {unused}, so {ratio}.")
        what = " and ".join(f"{name} is {MISUSES[power]}" for name, power in misused.items())
        topic = "global-scale" if all("global" in name for name in misused) else "block-scale"
        return Cause(fault_of(*misused.values()), f"In the product, {what}: {ratio}.", topic)
    return None


def _wrong_value(uniform: Weights) -> Cause | None:
    """For scales that give a wrong weight even when they are the same in every block."""
    problem, seen = uniform.problem, uniform.seen
    a, b = problem.a, problem.b
    if a.recipe.scheme.family == "mx":
        return Cause("e8m0-decode", f"Under scale bytes {a.scales.flat[0]} and {b.scales.flat[0]}, {seen}.")
    if not uniform.got[uniform.wrong].any():
        return Cause("zero-collapse", f"Products vanish under some scales: {seen}.")

    def floored(q: Quantized) -> Quantized:
        return rescaled(q, *(np.ldexp(0.5, np.frexp(scale)[1]) for scale in (scales_of(q), q.global_scale or 1)))

    if not uniform.of(replace(problem, a=floored(a), b=floored(b))).wrong.any():
        return Cause("unrounded-scale", f"Scales are right as powers of two, and not with more mantissa bits: {seen}.")
    if (
        a.recipe == b.recipe
        and not uniform.of(replace(problem, b=rescaled(b, scales_of(a).flat[0], a.global_scale))).wrong.any()
    ):
        return Cause("scale-shared", f"Products are right when a and b have the same scales, but {seen}.")
    if close(uniform.got / uniform.right, uniform.got.flat[0] / uniform.right.flat[0]).all():
        return Cause("scale-misapplied", f"Products are right while the scales are 1, but {seen}.", "block-scale")
    return None


def _wrong_place(weights: Weights, uniform: Problem) -> Cause:
    """For scales that are right as long as they are the same in every block."""
    problem = weights.problem
    for name, q in (("a", problem.a), ("b", problem.b)):
        one_sided = weights.of(replace(uniform, a=q) if name == "a" else replace(uniform, b=q))
        if not one_sided.wrong.any():
            continue
        used = one_sided.got / one_sided.right * next(f for key, f in one_sided.factors.items() if key.startswith(name))
        used = used if name == "a" else used.swapaxes(1, 2)
        if not close(used, used[..., :1]).all():
            return Cause(
                "scale-index", f"Which of {name}'s scales a product gets changes with the other operand's row."
            )
        return _misplaced(name, q, used[..., 0], weights)
    return Cause("scale-index", "The product is right while one operand's scales are all equal, and not otherwise.")


def _misplaced(name: str, q: Quantized, used: np.ndarray, weights: Weights) -> Cause:
    """`used` is the scale that each sampled column of each row was given. On few rows, many a wrong order fits."""
    width = q.recipe.scheme.block[1] or 1
    is_ragged = q.shape[1] % width and weights.run.passes(weights.problem, columns=width)
    if q.shape[0] < TELLING_ROWS and not is_ragged:
        with suppress(*NO_ANSWER):
            cause = scale_cause(weights.run, resized(weights.problem, (TELLING_ROWS, TELLING_ROWS, q.shape[1])))
            if cause and cause.fault in ("scale-index", "scale-shared"):
                return cause
    stored = np.atleast_2d(scales_of(q))
    # So far the padding has held the first scale, so a read from it looks like a read of that.
    zero_padded = Weights(replace(weights.run, padding=0), weights.problem, weights.blocks)
    reads_padding = not close(zero_padded.got, weights.got).all()
    for axis, across in () if reads_padding else ((1, "rows"), (0, "blocks of a row")):
        if np.ptp(weights.by_row(q, stored), axis).any() and close(used, used.take([0], axis)).all():
            return Cause("scale-shared", f"One of {name}'s scales serves all {across}, though they differ.")
    if is_ragged:
        return Cause("ragged", f"When the last block is short, elements get the scale of another block of {width}.")

    def fits(rearrange: object) -> bool:
        moved = weights.by_row(q, rearrange(stored))  # type: ignore[operator]
        # Zero is the padding. Any wrong offset may land there, so some real scale must be seen to move.
        telling = ((moved != 0) & (moved != weights.by_row(q, stored))).any()
        return bool(telling and close(used, np.where(moved == 0, stored.flat[0], moved)).all())

    start = f"{name}'s scales are read from the wrong places"
    if reads_padding:
        start += ", the padding among them"
    cause = None if reads_padding and q.shape[0] < TELLING_ROWS else first_fit(scale_orders(start), fits)
    return cause or Cause("scale-index", f"{start}; the product is right when they are all equal.")
