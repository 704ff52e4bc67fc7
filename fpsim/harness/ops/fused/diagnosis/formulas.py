"""Wrong producers. Each hypothesis predicts a formula: the right one with a step or a constant replaced."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fpsim.golden.tensors import BF16, F16
from fpsim.harness.core.findings import Cause
from fpsim.harness.hypotheses import Hypothesis
from fpsim.harness.ops.fused.call import formula_of
from fpsim.harness.ops.fused.intervals import to_nearest
from fpsim.producers import Formula
from fpsim.records.producers import PRODUCERS, Producer

# What models use, and so what a kernel may have built in.
KNOWN_EPS = (1e-5, 1e-6, 1e-8, 1e-12)
KNOWN_LIMITS = (7.0, 10.0)
GPT_OSS = PRODUCERS["clamped-swiglu"]


def producer_fault(fault: str, what: str, topic: str = "") -> Cause:
    return Cause(fault, f"The producer is at fault: {what}.", topic)


def _altered(producer: Producer, steps: dict[str, Callable[..., Any]]) -> Formula:
    """Each step takes the formula as its first argument."""
    right = type(formula_of(producer))
    return type(right.__name__, (right,), steps)(producer)


def _wrong(fault: str, what: str, producer: Producer, **steps: Callable[..., Any]) -> Hypothesis:
    return Hypothesis(producer_fault(fault, what), partial(_altered, producer, steps))


def wrong_formulas(producer: Producer) -> Iterator[Hypothesis]:
    if producer.kind == "norm":
        yield from (*_wrong_eps(producer), *_wrong_means(producer), *_wrong_terms(producer))
    elif producer.kind == "gate":
        yield from (*_wrong_clamps(producer), *_wrong_activations(producer), *_wrong_halves(producer))


def _wrong_eps(producer: Producer) -> Iterator[Hypothesis]:
    def wrong(what: str, factor: Callable[[np.ndarray, float], np.ndarray]) -> Hypothesis:
        return _wrong("epsilon", what, producer, factor=lambda _, mean_square, eps: factor(mean_square, eps))

    yield wrong("eps is left out", lambda mean, eps: mean**-0.5)
    yield wrong("eps is added outside the root, to the RMS", lambda mean, eps: 1 / (np.sqrt(mean) + eps))
    yield wrong("eps is a floor on the mean square, and not added to it", lambda mean, eps: np.fmax(mean, eps) ** -0.5)
    yield wrong("eps is squared", lambda mean, eps: (mean + eps**2) ** -0.5)
    for known in KNOWN_EPS:
        yield wrong(f"eps is {known:g}, whatever is asked for", lambda mean, eps, known=known: (mean + known) ** -0.5)  # type: ignore[misc]
    for times in (10, 0.1, 2):
        yield wrong(f"eps is {times:g} times what is asked for", lambda mean, eps, by=times: (mean + by * eps) ** -0.5)  # type: ignore[misc]
    yield _wrong(
        "epsilon",
        "eps is added to the sum of squares, before that is divided by the width",
        producer,
        mean_square=lambda _, h, operands: _mean(h * h) + operands["eps"] * (1 / h.shape[-1] - 1),
    )


def _mean(values: np.ndarray) -> np.ndarray:
    return values.mean(axis=-1, keepdims=True)


def _wrong_means(producer: Producer) -> Iterator[Hypothesis]:
    def over(what: str, count: Callable[[int], float]) -> Hypothesis:
        def mean_square(_: Formula, h: np.ndarray, operands: Any) -> np.ndarray:
            return _mean(h * h) * h.shape[-1] / count(h.shape[-1])

        return _wrong("normalization", what, producer, mean_square=mean_square)

    padded = "the mean of squares is taken over a padded width, the next"
    yield over(f"{padded} power of two", lambda width: 1 << (width - 1).bit_length())
    for step in (32, 64, 128, 256, 512, 1024, 2048, 4096):
        yield over(f"{padded} multiple of {step}", lambda width, step=step: -(-width // step) * step)  # type: ignore[misc]
    yield over("the sum of squares is divided by the width less one", lambda width: width - 1)
    yield over("the sum of squares is not divided by the width", lambda width: 1)
    for run in (16, 32, 64, 128):
        what = f"each run of {run} columns is divided by its own RMS, and not by the row's"
        yield _wrong("normalization", what, producer, mean_square=staticmethod(partial(_mean_square_by_run, run)))
    halved = "the squares are taken in float16, where they overflow from 256 up"
    yield _wrong("overflow", halved, producer, mean_square=lambda _, h, __: _mean(to_nearest(h * h, F16)))
    variance = "the mean is subtracted before the squares are summed, as in a variance"
    yield _wrong("normalization", variance, producer, mean_square=lambda _, h, __: _mean(np.square(h - _mean(h))))


def _mean_square_by_run(run: int, h: np.ndarray, _: Any) -> np.ndarray:
    starts = np.arange(0, h.shape[-1], run)
    lengths = np.diff(starts, append=h.shape[-1])
    return (np.add.reduceat(h * h, starts, axis=-1) / lengths).repeat(lengths, axis=-1)


def _wrong_terms(producer: Producer) -> Iterator[Hypothesis]:
    summed = type(formula_of(producer)).summed  # type: ignore[attr-defined]

    def centred(formula: Formula, operands: Any) -> np.ndarray:
        return (h := summed(formula, operands)) - _mean(h)

    yield _wrong("normalization", "the row's mean is subtracted, as in a LayerNorm", producer, summed=centred)
    if producer.offset:
        yield _wrong("normalization", f"{producer.offset:g} is not added to the weight", replace(producer, offset=0))
    else:
        gemma = "it multiplies by 1 + weight, as Gemma does (if that is meant, add +offset=1 to the producer)"
        yield _wrong("normalization", gemma, replace(producer, offset=1))
    yield _wrong("normalization", "the weight is left out", producer, gain=lambda _, weight: np.ones_like(weight))
    if producer.adds_residual:
        yield _wrong("residual", "the residual is not added", producer, summed=lambda _, operands: operands["x"])
        for what, term in {"the residual": "x", "x": "residual"}.items():
            alone = partial(_mean_square_of, term)
            yield _wrong(
                "residual", f"the mean of squares leaves out {what}", producer, mean_square=staticmethod(alone)
            )


def _mean_square_of(term: str, h: np.ndarray, operands: Any) -> np.ndarray:
    return _mean(np.square(operands[term]))


def _wrong_clamps(producer: Producer) -> Iterator[Hypothesis]:
    for known in KNOWN_LIMITS:
        if known != producer.limit:
            asked = "and no clamp is asked for" if producer.limit is None else f"not at {producer.limit:g}"
            yield _wrong("clamp", f"gate and up are clamped at {known:g}, {asked}", replace(producer, limit=known))
    if (limit := producer.limit) is None:
        return
    wrong = partial(_wrong, "clamp")
    yield wrong(f"the clamps at {limit:g} are left out", replace(producer, limit=None))
    yield wrong(f"the gate is not clamped at {limit:g}", producer, clamped_gate=lambda _, gate: gate)
    yield wrong(f"up is not clamped at {limit:g}", producer, clamped_up=lambda _, up: up)
    yield wrong(f"up is not clamped below, at {-limit:g}", producer, clamped_up=lambda _, up: np.minimum(up, limit))
    both_sides = f"the gate is clamped below too, at {-limit:g}"
    yield wrong(both_sides, producer, clamped_gate=lambda _, gate: np.clip(gate, -limit, limit))
    if offset := producer.offset:
        late = f"up is clamped after the {offset:g} is added"
        yield wrong(late, producer, clamped_up=lambda _, up: np.clip(up + offset, -limit, limit) - offset)
    activation = type(formula_of(producer)).activation  # type: ignore[attr-defined]
    yield wrong(
        "the gate is clamped after the activation, and not before",
        producer,
        clamped_gate=lambda _, gate: gate,
        activation=lambda formula, gate: np.minimum(activation(formula, gate), limit),
    )


def _wrong_activations(producer: Producer) -> Iterator[Hypothesis]:
    wrong, alpha, offset = partial(_wrong, "activation"), producer.alpha, producer.offset
    if alpha != 1:
        yield wrong(f"the sigmoid's argument lacks its factor of {alpha:g}", replace(producer, alpha=1.0))
    else:
        yield wrong(f"the sigmoid's argument has a factor of {GPT_OSS.alpha:g}", replace(producer, alpha=GPT_OSS.alpha))
    yield wrong(
        f"{offset:g} is not added to up" if offset else "1 is added to up", replace(producer, offset=not offset)
    )
    others: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "GELU": lambda gate: gate * np.vectorize(math.erfc, otypes=[float])(-gate / math.sqrt(2)) / 2,
        "GELU, in its tanh form": lambda gate: (
            gate / (1 + np.exp(-math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)))
        ),
        "ReLU": lambda gate: np.maximum(gate, 0),
        "the sigmoid alone, with no factor of the gate": lambda gate: 1 / (1 + np.exp(-alpha * gate)),
    }
    for name, function in others.items():
        yield wrong(f"the activation is {name}", producer, activation=staticmethod(function))
    yield wrong(
        "the sigmoid goes through a tanh that is rounded to bfloat16, which cancels for negative gates",
        producer,
        sigmoid=lambda _, argument: (1 + to_nearest(np.tanh(argument / 2), BF16)) / 2,
    )


def _wrong_halves(producer: Producer) -> Iterator[Hypothesis]:
    split = type(formula_of(producer)).split  # type: ignore[attr-defined]
    yield _wrong("activation", "gate and up are swapped", producer, split=lambda formula, x: split(formula, x)[::-1])
    other = replace(producer, interleaved=not producer.interleaved)
    words = "alternating columns" if other.interleaved else "halves of a row"
    hint = f"if that is meant, add +interleaved={other.interleaved:d} to the producer"
    yield _wrong("activation", f"gate and up are read as {words} ({hint})", other)
