"""What the layers' judges share: results that are sums, and the patterns in which they go wrong."""

import numpy as np

from fpsim.harness.core.bits import differing, values_of
from fpsim.harness.core.calls import Call
from fpsim.harness.core.exhibits import number
from fpsim.harness.core.judges import ArrayJudge
from fpsim.harness.hypotheses.patterns import LOW_BITS, constant_ratio


class SumJudge(ArrayJudge):
    def wrong(self, call: Call, name: str) -> np.ndarray:
        """Bit for bit, but for the sign of a zero sum, which depends on the order."""
        got, expected = call.outputs[name], call.expected[name]
        return differing(got, expected) & (got != expected)


def resembles(got: np.ndarray, guess: np.ndarray) -> bool:
    """As near as a narrow dtype allows. For telling hypotheses apart, never for passing a result."""
    slack = 2.0**-8 if got.itemsize == 2 else 2.0**-16
    return (
        got.size == guess.size and np.abs(values_of(got).ravel() - guess.ravel()).max() <= slack * np.abs(guess).max()
    )


def pattern(got: np.ndarray, expected: np.ndarray) -> str | None:
    """How a result relates to the right one, as the end of a sentence."""
    ours, right = values_of(got), values_of(expected)
    if not ours.any():
        return "is all zeros"
    if not np.isfinite(ours).all():
        return "is not finite"
    if ratio := constant_ratio(ours / right, LOW_BITS):
        return f"is {number(float(f'{ratio:.4g}'))} times the right one"
    if right.ndim == 2 and resembles(got, right.T):
        return "is transposed"
    return "is zero in places where it should not be" if not ours[ours != right].any() else None
