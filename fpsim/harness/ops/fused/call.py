"""One call of a fused kernel."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fpsim.harness.core.bits import values_of
from fpsim.harness.core.calls import Call
from fpsim.harness.ops.quantize.call import Quantization
from fpsim.producers import FORMULAS, Formula, Operands
from fpsim.records import Quantized, Recipe
from fpsim.records.producers import OWN_PRODUCER, Producer

OPERANDS = ("x", "weight", "bias", "residual", "eps")


class Given(Formula):
    """A user's own function, which has run already."""

    def output(self, operands: Operands) -> np.ndarray:
        return operands["y"]


def formula_of(producer: Producer) -> Formula:
    return FORMULAS.get(producer.kind, Given)(producer)


def wide_operands(case: Call) -> dict[str, Any]:
    """A row of x that is not finite becomes all NaN, since any answer will do for it."""
    operands = {name: values_of(case.inputs[name]) for name in OPERANDS if name in case.inputs}
    if "edge" in case.tags:
        operands["x"] = np.where(np.isfinite(operands["x"]).all(axis=-1, keepdims=True), operands["x"], np.nan)
    return operands | case.expected


@dataclass(eq=False)
class FusedCall(Call):
    """The inputs are among OPERANDS, with perhaps "global_scale". The outputs are a Quantization's, and "residual".

    `dialects` are those whose scales are lawful. A user's own function has its result in `expected`, as "y".
    """

    producer: Producer = OWN_PRODUCER
    dialects: tuple[Recipe, ...] = ()
    slack: float = 0.0

    @property
    def dtype(self) -> np.dtype:
        return self.inputs["x"].dtype

    @property
    def q(self) -> Quantized:
        return self.outputs["q"]

    @property
    def formula(self) -> Formula:
        return formula_of(self.producer)

    @cached_property
    def operands(self) -> dict[str, Any]:
        return wide_operands(self)

    @cached_property
    def answer(self) -> Quantization:
        """The call as a quantizer's, of the exact output."""
        inputs = {"x": self.formula(self.operands).astype(np.float32), "global_scale": self.inputs.get("global_scale")}
        return Quantization(self.case, inputs, self.tags, outputs=self.outputs, slack=self.slack)

    def under(self, **parts: Any) -> Self:
        """The same input, with these parts of the answer replaced."""
        return replace(self, outputs=self.outputs | {"q": replace(self.q, **parts)})

    def forget(self) -> None:
        """Frees what can be worked out again."""
        for name in ("operands", "answer"):
            vars(self).pop(name, None)
