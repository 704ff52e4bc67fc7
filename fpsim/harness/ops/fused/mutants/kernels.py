"""Fused kernels as libraries write them, in float32, with a step for each place where they differ or go wrong."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.harness.ops.mutants import Make
from fpsim.quantizer import quantize
from fpsim.records.producers import get_producer

Step = Callable[..., Any]
ONE = np.float32(1)


def mean(values: np.ndarray) -> np.ndarray:
    return values.mean(axis=-1, keepdims=True, dtype=np.float32)


@dataclass(frozen=True)
class Kernel:
    """`rounds` names the steps that are rounded, by `narrow`. `quantizer` also gets the call's operands."""

    rounds: str = ""
    narrow: Step = lambda value, dtype: value.astype(dtype).astype(np.float32)
    # A norm's steps
    mean_square: Step = lambda h, x: mean(h * h)
    factor: Step = lambda mean_square, eps: ONE / np.sqrt(mean_square + np.float32(eps))
    centred: Step = lambda h: h
    gain: Step = lambda weight: weight
    written_back: Step = lambda h, residual: h
    # A gate's
    halves: Step = lambda gate, up: (gate, up)
    clamped: Step = lambda gate, up, limit: (np.minimum(gate, limit), np.clip(up, -limit, limit))
    sigmoid: Step = lambda argument: ONE / (ONE + np.exp(-argument))
    quantizer: Step = lambda y, recipe, global_scale, **_: quantize(y, recipe, global_scale=global_scale)
    # Constants that it has in place of the producer's
    alpha: float | None = None
    offset: float | None = None

    def backend(self, dialect: str | None = None, **declarations: Any) -> Make:
        """With `dialect`, that is what it speaks, whatever it is asked."""

        def fused_quantize(
            x: np.ndarray,
            recipe: str,
            producer: str,
            *,
            weight: Any = None,
            eps: Any = None,
            residual: Any = None,
            global_scale: Any = None,
        ) -> Any:
            h = x.astype(np.float32) if residual is None else x.astype(np.float32) + residual.astype(np.float32)
            y = self._gate(x, producer) if weight is None else self._norm(x, h, weight.astype(np.float32), eps)
            spoken = f"{recipe.partition(':')[0]}:{dialect}" if dialect else recipe
            q = self.quantizer(self._rounded("output", y, x), spoken, global_scale, weight=weight)
            return q if residual is None else (q, self.written_back(h, residual).astype(x.dtype))

        def make(subject: str) -> Any:
            producer, _, recipe = subject.partition("@")
            return SimpleNamespace(
                PRODUCERS=[producer], RECIPES=[recipe], fused_quantize=fused_quantize, **declarations
            )

        return make

    def _rounded(self, step: str, value: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self.narrow(value, x.dtype) if step in self.rounds.split(",") else value

    def _norm(self, x: np.ndarray, h: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
        h = self.centred(self._rounded("sum", h, x))
        r = self._rounded("factor", self.factor(self.mean_square(h, x.astype(np.float32)), eps), x)
        if "weighted" in self.rounds:
            return self._rounded("weighted", h * self.gain(weight), x) * r
        return self._rounded("normed", h * r, x) * self.gain(weight)

    def _gate(self, x: np.ndarray, name: str) -> np.ndarray:
        producer, wide = get_producer(name), x.astype(np.float32)
        gate, up = self.halves(*((wide[..., ::2], wide[..., 1::2]) if producer.interleaved else np.split(wide, 2, -1)))
        gate, up = self.clamped(gate, up, np.float32(producer.limit or np.inf))
        argument = self._rounded("argument", np.float32(self.alpha or producer.alpha) * gate, x)
        activation = self._rounded("activation", gate * self._rounded("sigmoid", self.sigmoid(argument), x), x)
        offset = np.float32(producer.offset if self.offset is None else self.offset)
        return activation * self._rounded("up", up + offset, x)
