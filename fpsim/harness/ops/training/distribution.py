"""Whether stochastic rounding has the right distribution."""

import numpy as np

from fpsim.golden.values import magnitudes
from fpsim.harness.core.exhibits import number
from fpsim.harness.core.findings import Cause
from fpsim.records.formats import E2M1

# Standard deviations of a binomial count: a fair generator passes this about once in 10^9 counts.
SIGMAS = 6
# Eight random bits, the fewest in use, place a value this coarsely.
RESOLUTION = 2.0**-8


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
