"""What a backend does with the scales, read from outputs that hold one product of ones each."""

from dataclasses import replace
from itertools import product

import numpy as np

from fpsim.blocks import spread
from fpsim.golden.problems import Problem, scales_of
from fpsim.golden.products import scaled
from fpsim.harness.diagnosis.causes import Cause
from fpsim.harness.matmul.calls import Multiplier
from fpsim.harness.matmul.experiments import close, rescaled, with_rows
from fpsim.records import Quantized
from fpsim.records.packing import swizzle

MISUSES = {0: "is never applied", -1: "is inverted", 2: "is applied twice", -2: "is inverted and applied twice"}


def _columns(problem: Problem) -> np.ndarray:
    """The first and the last column of each block."""
    k = problem.a.shape[1]
    starts = np.arange(0, k, problem.a.recipe.scheme.block[1] or k)
    return np.stack([starts, np.append(starts[1:], k) - 1], axis=1).ravel()


def _factors(problem: Problem) -> dict[str, np.ndarray]:
    """Every multiplier by name, shaped to broadcast against [columns, M, N]."""
    factors = {}
    for name, q, axis in (("a", problem.a, 2), ("b", problem.b, 1)):
        scheme = q.recipe.scheme
        kind = "tensor" if scheme.per_tensor else "block" if scheme.block[1] else "row"
        factors[f"{name}'s {kind} scale"] = np.expand_dims(
            spread(scales_of(q), scheme, q.shape)[:, _columns(problem)].T, axis
        )
        if q.global_scale is not None:
            factors[f"{name}'s global scale"] = q.global_scale.astype(np.float64) ** (
                -1 if q.recipe.global_divides else 1
            )
    return factors


def _weights(run: Multiplier, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The weight that the backend gives to a product in each of `_columns`, and the right one."""
    one_hots = (np.arange(problem.a.shape[1]) == column for column in _columns(problem))
    got = np.stack([run.values(with_rows(problem, row, row)) for row in one_hots])
    due = np.ones(got.shape)
    for factor in _factors(problem).values():
        due *= factor
    return got, due


def _first_wrong(run: Multiplier, problem: Problem) -> tuple[int, int, int] | None:
    got, due = _weights(run, problem)
    wrong = np.argwhere(~close(got, due))
    return tuple(wrong[0]) if len(wrong) else None


def scale_cause(run: Multiplier, problem: Problem) -> Cause | None:
    """For a problem that passes once all its scales are 1."""
    if (place := _first_wrong(run, problem)) is None:
        return None
    a, b = (scaled(q.recipe, side, np.zeros(q.shape)) for side, q in enumerate((problem.a, problem.b)))
    if cause := _wrong_power(run, replace(problem, a=a, b=b)):
        return cause
    column, rows = _columns(problem)[place[0]], place[1:]
    a, b = (
        rescaled(q, spread(scales_of(q), q.recipe.scheme, q.shape)[row, column], q.global_scale)
        for q, row in zip((problem.a, problem.b), rows, strict=True)
    )
    uniform = replace(problem, a=a, b=b)
    return _wrong_place(run, problem, uniform) if _first_wrong(run, uniform) is None else _wrong_value(run, uniform)


def _wrong_power(run: Multiplier, uniform: Problem) -> Cause | None:
    """Each scale has a prime of its own, so the weight factors in only one way."""
    (got, due), factors = _weights(run, uniform), _factors(uniform)
    if not (wrong := ~close(got, due)).any():
        return None
    values = np.array([factor.flat[0] for factor in factors.values()])
    ratio = f"outputs are {got[wrong][0] / due[wrong][0]:.6g} times what they should be"
    ratio += "" if wrong.all() else ", in part of the product"
    for powers in product((1, *MISUSES), repeat=len(factors)):
        if not close(np.prod(values**powers), got[wrong][0]) or not close(got[wrong], got[wrong][0]).all():
            continue
        misused = {name: power for name, power in zip(factors, powers, strict=True) if power != 1}
        if sorted(misused.values()) == [0, 2] and len({name[1:] for name in misused}) == 1:
            unused, used = sorted(misused, key=misused.__getitem__)
            return Cause("scale-shared", f"One scale serves both operands: {used} stands in for {unused}, so {ratio}.")
        what = " and ".join(f"{name} {MISUSES[power]}" for name, power in misused.items())
        fault = "scale-misapplied" if any(misused.values()) else "scale-dropped"
        return Cause(fault, f"In the product, {what}: {ratio}.")
    return None


def _wrong_value(run: Multiplier, uniform: Problem) -> Cause | None:
    """For scales that give a wrong weight even when they are the same in every block."""
    (got, due), scheme = _weights(run, uniform), uniform.a.recipe.scheme
    wrong = ~close(got, due)
    seen = f"a product whose scales come to {due[wrong][0]:.9g} is weighed by {got[wrong][0]:.9g}"
    if scheme.family == "mx":
        return Cause(
            "e8m0-decode", f"Scale bytes {uniform.a.scales.flat[0]} and {uniform.b.scales.flat[0]} are misread: {seen}."
        )
    if not got[wrong].any():
        return Cause("zero-collapse", f"A small scale vanishes: {seen}.")

    def floored(q: Quantized) -> Quantized:
        scales, g = (np.ldexp(0.5, np.frexp(x)[1]) for x in (scales_of(q), q.global_scale or 1))
        return rescaled(q, scales, g)

    if _first_wrong(run, replace(uniform, a=floored(uniform.a), b=floored(uniform.b))) is None:
        return Cause("unrounded-scale", f"Scales lose mantissa bits, and only powers of two are sure to hold: {seen}.")
    if uniform.a.recipe == uniform.b.recipe:
        alike = rescaled(uniform.b, scales_of(uniform.a).flat[0], uniform.a.global_scale)
        if _first_wrong(run, replace(uniform, b=alike)) is None:
            return Cause("scale-shared", f"Products are right only while a and b have the same scales: {seen}.")
    if close(got / due, got.flat[0] / due.flat[0]).all():
        return Cause("scale-misapplied", f"Products are right only while the scales are 1: {seen}.")
    return None


def _wrong_place(run: Multiplier, problem: Problem, uniform: Problem) -> Cause:
    """For scales that are right as long as they are the same in every block."""
    for name, q in (("a", problem.a), ("b", problem.b)):
        one_sided = replace(uniform, a=q) if name == "a" else replace(uniform, b=q)
        got, due = _weights(run, one_sided)
        if close(got, due).all():
            continue
        stored = np.atleast_2d(scales_of(q))
        used = got / due * next(f for key, f in _factors(one_sided).items() if key.startswith(name))
        used = used if name == "a" else used.swapaxes(1, 2)
        if not close(used, used[..., :1]).all():
            return Cause("scale-index", f"{name}'s scales are applied along the other operand's rows.")
        at_starts = used[::2, :: q.recipe.scheme.block[0] or q.shape[0], 0].T
        for axis, across in enumerate(("rows", "blocks of a row")):
            if np.ptp(stored, axis).any() and close(at_starts, at_starts.take([0], axis)).all():
                return Cause("scale-shared", f"One of {name}'s scales serves all {across}, though they differ.")
        width = q.recipe.scheme.block[1] or 1
        if q.shape[1] % width and run.passes(problem, columns=width):
            return Cause("ragged", f"When the last block is short, elements get the scale of another block of {width}.")
        how = next((how for how, moved in _layouts(stored) if close(at_starts, moved).all()), "from the wrong places")
        return Cause("scale-index", f"{name}'s scales are read {how}; the product is right when they are all equal.")
    return Cause("scale-index", "The product is right only while one operand's scales are all equal.")


def _layouts(stored: np.ndarray) -> list[tuple[str, np.ndarray]]:
    rows, columns = stored.shape
    tiled = swizzle(stored)[: stored.size].reshape(stored.shape)
    layouts = [
        ("with the wrong block width", stored),
        ("transposed", stored.T.reshape(rows, columns)),
        ("transposed", stored.reshape(columns, rows).T),
        ("in swizzled order", np.where(tiled == 0, stored.flat[0], tiled)),
        ("in swizzled order", tiled),
    ]
    for axis, what in enumerate(("row", "block")):
        layouts.append((f"in reverse order of {what}s", np.flip(stored, axis)))
        layouts += [(f"one {what} off", np.roll(stored, shift, axis)) for shift in (1, -1)]
    return layouts
