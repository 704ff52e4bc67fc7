"""Where each of a producer's outputs may lie. Kernels round at different steps, so no one value is the right one."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np

from fpsim.golden.tensors import BF16, F16
from fpsim.harness.ops.fused.call import FusedCall
from fpsim.producers import Formula, Gate, Norm
from fpsim.records.producers import Producer

BFLOAT16_ROUNDING = 2.0**-8
# The longest chain that a library ships has three and a little.
MOST_ROUNDINGS = 4
# A few float32 operations, with an approximate root, exponential or reciprocal among them.
FLOAT32_NOISE = 2.0**-18
# Absolute errors of a sigmoid that is worked out as (1 + tanh) / 2: with the GPU's 11-bit tanh, and in float32.
APPROXIMATE_TANH, FLOAT32_TANH = 2.0**-12, 2.0**-23
# Terms of a user's own function may cancel. Each is taken to be up to twice its row's RMS, and rounded once.
CANCELLED_TERM = 2 * BFLOAT16_ROUNDING
# These steps are one exact operation on the input, so that they round the same way in every kernel.
_EXACT_STEPS = ("sum", "argument", "up")


@dataclass(frozen=True)
class Interval:
    low: np.ndarray
    high: np.ndarray

    @property
    def least(self) -> np.ndarray:
        """Magnitude."""
        return np.maximum(np.maximum(self.low, -self.high), 0)

    @property
    def most(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)

    def times(self, gain: np.ndarray) -> "Interval":
        """By a positive number."""
        return Interval(self.low * gain, self.high * gain)


# The interval that a formula gives on a call's input.
Tolerance = Callable[[Formula, FusedCall], Interval]


def _gate_and_up(formula: Gate, call: FusedCall) -> tuple[np.ndarray, np.ndarray]:
    gate, up = formula.split(call.operands["x"])
    return formula.clamped_gate(gate), formula.clamped_up(up) + formula.producer.offset


def _noise(formula: Formula, call: FusedCall) -> np.ndarray | float:
    """The relative error of float32 arithmetic."""
    if isinstance(formula, Gate):  # an exponential magnifies its argument's rounding
        return FLOAT32_NOISE + 2.0**-22 * np.abs(formula.producer.alpha * _gate_and_up(formula, call)[0])
    # Each addition in a sum of squares costs 2^-24 at most, and the root halves that.
    return FLOAT32_NOISE + 2.0**-25 * call.operands["x"].shape[-1]


def _underflow(formula: Formula, call: FusedCall) -> np.ndarray | float:
    """What a step loses below the dtype's range, times the factors that come after it."""
    lost = 2.0**-24 if call.dtype == F16 else 2.0**-126
    if isinstance(formula, Gate):
        gate, up = _gate_and_up(formula, call)
        return lost * (1 + np.abs(up)) + (lost + FLOAT32_TANH) * np.abs(gate * up)
    if isinstance(formula, Norm):
        operands = call.operands
        r = formula.factor(formula.mean_square(formula.summed(operands), operands), operands["eps"])
        return lost * (1 + np.abs(formula.gain(operands["weight"])) + r)
    return lost


def rounded(formula: Formula, call: FusedCall, *, cancelling: bool = False) -> Interval:
    """Any chain of roundings to bfloat16. With `cancelling`, also the absolute errors of terms that cancel."""
    y = formula(call.operands)
    share = (1 + BFLOAT16_ROUNDING) ** MOST_ROUNDINGS - 1 + _noise(formula, call)
    error = _underflow(formula, call)
    if isinstance(formula, Gate):
        gate, up = _gate_and_up(formula, call)
        if formula.producer.alpha != 1:  # the sigmoid's argument may be rounded too
            argument = formula.producer.alpha * gate
            share = share + np.expm1(BFLOAT16_ROUNDING * np.abs(argument) / (1 + np.exp(argument)))
        if cancelling:
            error = error + APPROXIMATE_TANH * np.abs(gate * up)
    elif cancelling and not isinstance(formula, Norm):
        error = error + CANCELLED_TERM * np.sqrt(np.square(y).mean(axis=-1, keepdims=True))
    room = share * np.abs(y) + error
    return Interval(y - room, y + room)


lawful: Tolerance = partial(rounded, cancelling=True)


def narrow_dtype(call: FusedCall) -> np.dtype:
    """What a chain rounds to. Rounding to float32 would be no step at all."""
    return F16 if call.dtype == F16 else BF16


def to_nearest(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return value.astype(dtype).astype(np.float64)


@dataclass(frozen=True)
class Chain:
    """The tolerance of a kernel that rounds just these steps: float32's noise, pushed through the roundings."""

    steps: tuple[str, ...]
    rounding: Callable[[np.ndarray, np.dtype], np.ndarray] = to_nearest

    def __str__(self) -> str:
        return ",".join(self.steps) or "none"

    def in_words(self, producer: Producer) -> str:
        rounded_values = ", then ".join(producer.steps[step] for step in self.steps)
        return f"{self} (it rounds {rounded_values or 'nothing before it quantizes'})"

    def __call__(self, formula: Formula, call: FusedCall) -> Interval:
        noise, error = _noise(formula, call), _underflow(formula, call)
        one, other = (self._end(formula, call, 1 + side * noise) for side in (-1, 1))
        return Interval(np.minimum(one, other) - error, np.maximum(one, other) + error)

    def _end(self, formula: Formula, call: FusedCall, nudge: np.ndarray | float) -> np.ndarray:
        """Every later step is a product, so nudging each one the same way gives an end of the interval."""

        def narrow(step: str, value: np.ndarray) -> np.ndarray:
            return self.rounding(value if step in _EXACT_STEPS else value * nudge, narrow_dtype(call))

        chained = copy(formula)
        chained.chain, chained.narrow = self.steps, narrow
        return chained(call.operands) * (1 if "output" in self.steps else nudge)


def chains(producer: Producer) -> Iterator[Chain]:
    """The shortest first."""
    for length in range(len(producer.steps) + 1):
        for steps in combinations(producer.steps, length):
            if not {"normed", "weighted"} <= set(steps):
                yield Chain(steps)
