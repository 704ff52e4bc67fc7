"""Why a training step, a fake quantizer or a stochastic quantizer is wrong."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fpsim.golden.values import magnitudes
from fpsim.gradients.linear import as_rows, fake_quantize
from fpsim.harness.compare import number, values_of
from fpsim.harness.diagnosis.causes import Cause, constant_ratio
from fpsim.records.formats import E2M1

NOUNS = {"grad_input": "input", "grad_weight": "weight", "grad_bias": "bias"}
# Standard deviations of a binomial count: a fair generator passes this about once in 10^9 counts.
SIGMAS = 6
# Eight random bits, the fewest in use, place a value this coarsely.
RESOLUTION = 2.0**-8


def _close(got: np.ndarray, guess: np.ndarray) -> bool:
    """As near as a narrow dtype allows. For telling hypotheses apart, never for passing a result."""
    slack = 2.0**-8 if got.itemsize == 2 else 2.0**-16
    return (
        got.size == guess.size and np.abs(values_of(got).ravel() - guess.ravel()).max() <= slack * np.abs(guess).max()
    )


@np.errstate(all="ignore")
def pattern(got: np.ndarray, due: np.ndarray) -> str | None:
    """How a result relates to the right one, as the end of a sentence."""
    ours, right = values_of(got), values_of(due)
    if not ours.any():
        return "is all zeros"
    if not np.isfinite(ours).all():
        return "is not finite"
    if ratio := constant_ratio(ours / right, 2.0**-7):
        return f"is {number(float(f'{ratio:.4g}'))} times the right one"
    if right.ndim == 2 and _close(got, right.T):
        return "is transposed"
    return "is zero in places where it should not be" if not ours[ours != right].any() else None


def _forward_cause(arguments: dict[str, Any], got: np.ndarray, due: np.ndarray, recipe: str) -> Cause | None:
    x, weight, bias = as_rows(arguments["x"]), arguments["weight"], values_of(arguments.get("bias", np.zeros(1)))
    if bias.any() and _close(got, values_of(due) - bias):
        return Cause("epilogue", "The layer's output lacks its bias.")
    qx, qw = (values_of(fake_quantize(a, recipe)) for a in (x, weight))
    x, weight = values_of(x), values_of(weight)
    guesses = {"both operands": x @ weight.T, "the input": x @ qw.T, "the weight": qx @ weight.T}
    nearest = min(guesses, key=lambda which: np.abs(as_rows(values_of(got)) - bias - guesses[which]).sum())
    if _close(got, guesses[nearest] + bias):
        return Cause("gradient", f"The training forward pass leaves {nearest} unquantized, unlike inference.")
    return None


def _gradient_guesses(name: str, arguments: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    x, weight, dy = (as_rows(values_of(arguments[key])) for key in ("x", "weight", "grad_output"))
    if name == "grad_input":
        yield "is taken with the unquantized weight, not the one that the forward pass used", dy @ weight
    elif name == "grad_weight":
        yield "is taken with the unquantized input, not the one that the forward pass used", dy.T @ x


def step_cause(name: str, arguments: dict[str, Any], got: Any, due: np.ndarray, recipe: str) -> Cause | None:
    """For the first wrong result of a step; None if the evidence says no more than that it is wrong."""
    if name == "output":
        words = pattern(got, due)
        return _forward_cause(arguments, got, due, recipe) or (
            Cause("gradient", f"The training output {words}.") if words else None
        )
    if got is None:
        return Cause("gradient", f"The {NOUNS[name]} gets no gradient.")
    if got.dtype != due.dtype or got.shape != due.shape:
        words = f"is {got.dtype}{list(got.shape)}, where {due.dtype}{list(due.shape)} is due"
    else:
        fitting = (words for words, guess in _gradient_guesses(name, arguments) if _close(got, guess))
        words = next(fitting, None) or pattern(got, due)
    return Cause("gradient", f"The forward pass is right, but the {NOUNS[name]} gradient {words}.") if words else None


def plain_step_cause(name: str) -> Cause:
    if name == "output":
        return Cause("gradient", "The training forward pass is not the product of the values that quantize stores.")
    return Cause("gradient", f"The forward pass is right, but the {NOUNS[name]} gradient is not.")


def fake_cause(x: np.ndarray, got: np.ndarray, due: np.ndarray) -> Cause:
    words = "returns its input" if (got == x).all() else pattern(got, due) or "rounds its elements or scales otherwise"
    return Cause("gradient", f"fake_quantize differs from dequantize(quantize(x)), so training misleads: it {words}.")


def hadamard_cause(got: np.ndarray, due: np.ndarray) -> Cause:
    words = pattern(got, due) or ("has other signs or another order" if (abs(got) == abs(due)).all() else "is wrong")
    return Cause("gradient", f"The Hadamard transform {words}.")


def rounding_cause(scaled: np.ndarray, draws: list[np.ndarray]) -> tuple[Cause, np.ndarray] | None:
    """What is wrong, and where in the first draw, with the values that each seed rounded `scaled` to.

    The rows of `scaled` are alike, so each column is a sample of one value.
    """
    grid, sizes = magnitudes(E2M1), np.abs(scaled)
    low, high = grid[np.searchsorted(grid, sizes, "right") - 1], grid[np.searchsorted(grid, sizes)]
    between, rounded = low != high, np.array(draws) * np.sign(scaled)
    if not rounded.any():
        return Cause("unwritten", "Stochastic rounding returns only zeros."), high > 0
    off = (rounded != low) & (rounded != high)
    if off[:, ~between].mean() < 2 * RESOLUTION:
        # A kernel whose multiplier is an ulp off sees a value on the grid as just beside it.
        off &= between | (np.abs(np.searchsorted(grid, rounded) - np.searchsorted(grid, sizes)) > 1)
    if (strays := off.any(axis=0)).any():
        at = np.unravel_index(strays.argmax(), strays.shape)
        found = next(draw[at] for draw in rounded if draw[at] not in (low[at], high[at]))
        return Cause("stochastic", f"Not a neighbour: {number(sizes[at])} is rounded to {number(found)}."), strays
    ups = ((rounded == high) & between)[..., between[0]]
    shares = (sizes - low)[0, between[0]] / (high - low)[0, between[0]]
    if ups.any() and not (ups != ups[0, 0]).any():
        return Cause("stochastic", "The rounding is not random: each value always goes the same way."), between
    repeat, bias = ups.any() and _repeated_noise(ups), _bias(scaled[0, between[0]], shares, ups)
    if repeat or bias:
        return Cause("stochastic", f"Same noise: {repeat}." if repeat else f"Biased: {bias}."), between
    return None


def _bias(values: np.ndarray, shares: np.ndarray, ups: np.ndarray) -> str | None:
    """A binomial test of each value, and then of larger pools, in which a smaller bias shows."""
    pools = {f"{number(value)} is": values == value for value in dict.fromkeys(values.tolist())}
    pools |= {f"values {share:g} of the way along a gap are": shares == share for share in np.unique(shares)}
    pools |= {"negative values are": values < 0, "positive values are": values > 0, "values are": values != 0}
    for words, pool in pools.items():
        count, rate, share = ups[..., pool].size, ups[..., pool].mean(), shares[pool].mean()
        if abs(rate - share) > RESOLUTION + SIGMAS * np.sqrt(share * (1 - share) / count):
            return f"{words} rounded away from zero {rate:.1%} of the time, not {share:.1%}"
    return None


@np.errstate(all="ignore")
def _repeated_noise(ups: np.ndarray) -> str | None:
    """A row has over a hundred bits of entropy, so no two are equal by chance."""
    rows = ups.reshape(-1, ups.shape[-1])
    if len({draw.tobytes() for draw in ups}) < len(ups):
        return "calls with different seeds round alike"
    if len({row.tobytes() for row in ups[0]}) < len(ups[0]):
        return "rows of one call round alike"
    if len({row.tobytes() for row in rows}) < len(rows):
        return "one seed's noise is another's, shifted"
    if (np.triu(np.corrcoef(rows.T), 1) > 0.5).any():  # by chance it is within 0.2 of zero
        return "elements of one row share their random bits"
    return None
