"""The norms and activations that fused kernels compute before they quantize, in float64."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.quantizer import quantize
from fpsim.records import Quantized, RecipeLike
from fpsim.records.arguments import as_input
from fpsim.records.producers import Producer, ProducerLike, get_producer

# By name: x and a producer's operands, in float64.
Operands = Mapping[str, Any]


@dataclass
class Formula:
    """`narrow(step, value)` rounds the value of each step in the `chain`."""

    producer: Producer
    chain: tuple[str, ...] = ()
    narrow: Callable[[str, np.ndarray], np.ndarray] = lambda step, value: value

    def rounded(self, step: str, value: np.ndarray) -> np.ndarray:
        return self.narrow(step, value) if step in self.chain else value

    def __call__(self, operands: Operands) -> np.ndarray:
        return self.rounded("output", self.output(operands))

    def output(self, operands: Operands) -> np.ndarray:
        raise NotImplementedError


class Norm(Formula):
    def summed(self, operands: Operands) -> np.ndarray:
        x = operands["x"]
        return self.rounded("sum", x + operands["residual"]) if self.producer.adds_residual else x

    def mean_square(self, h: np.ndarray, operands: Operands) -> np.ndarray:
        return np.square(h).sum(axis=-1, keepdims=True) / h.shape[-1]

    def factor(self, mean_square: np.ndarray, eps: float) -> np.ndarray:
        return 1 / np.sqrt(mean_square + eps)

    def gain(self, weight: np.ndarray) -> np.ndarray:
        return weight + self.producer.offset

    def output(self, operands: Operands) -> np.ndarray:
        h, k = self.summed(operands), self.gain(operands["weight"])
        r = self.rounded("factor", self.factor(self.mean_square(h, operands), operands["eps"]))
        if "weighted" in self.chain:
            return self.rounded("weighted", h * k) * r
        return self.rounded("normed", h * r) * k


class Gate(Formula):
    def split(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.producer.halves(x)

    def clamped_gate(self, gate: np.ndarray) -> np.ndarray:
        return gate if self.producer.limit is None else np.minimum(gate, self.producer.limit)

    def clamped_up(self, up: np.ndarray) -> np.ndarray:
        return up if self.producer.limit is None else np.clip(up, -self.producer.limit, self.producer.limit)

    def sigmoid(self, argument: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-argument))

    def activation(self, gate: np.ndarray) -> np.ndarray:
        argument = self.rounded("argument", self.producer.alpha * gate)
        return gate * self.rounded("sigmoid", self.sigmoid(argument))

    def output(self, operands: Operands) -> np.ndarray:
        gate, up = self.split(operands["x"])
        activation = self.rounded("activation", self.activation(self.clamped_gate(gate)))
        return activation * self.rounded("up", self.clamped_up(up) + self.producer.offset)


FORMULAS = {"norm": Norm, "gate": Gate}


@np.errstate(all="ignore")
def produce(
    x: Any, producer: ProducerLike, *, weight: Any = None, eps: Any = None, residual: Any = None, chain: Any = ()
) -> np.ndarray:
    """The float64 values that a fused kernel quantizes. The steps in `chain` are rounded to the dtype of `x`."""
    x, producer = as_input(x, cast=True), get_producer(producer)
    given = {"weight": weight, "eps": eps, "residual": residual}
    operands = {name: as_input(value, cast=True) for name, value in given.items() if value is not None}
    producer.output_shape(x.shape, **operands)

    def narrow(step: str, value: np.ndarray) -> np.ndarray:
        return value.astype(x.dtype).astype(np.float64)

    formula = FORMULAS[producer.kind](producer, producer.chain(chain), narrow)
    return formula({name: value.astype(np.float64) for name, value in {"x": x, **operands}.items()})


@np.errstate(all="ignore")
def fused_quantize(
    x: Any,
    recipe: RecipeLike,
    producer: ProducerLike,
    *,
    weight: Any = None,
    eps: Any = None,
    residual: Any = None,
    global_scale: Any = None,
    scales: Any = None,
) -> Quantized | tuple[Quantized, np.ndarray]:
    """`quantize` of the producer's output in float32. With a residual, also x + residual in the dtype of `x`."""
    x = as_input(x, cast=False)
    y = produce(x, producer, weight=weight, eps=eps, residual=residual)
    q = quantize(y.astype(np.float32), recipe, global_scale=global_scale, scales=scales)
    if residual is None:
        return q
    return q, (x.astype(np.float32) + as_input(residual, cast=False).astype(np.float32)).astype(x.dtype)
