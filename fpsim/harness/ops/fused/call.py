"""One call of a fused kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fpsim.harness.core.bits import values_of
from fpsim.harness.core.calls import Call
from fpsim.harness.ops.quantize.call import Quantization, rows_of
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


def _cut(arrays: dict[str, Any], rows: slice) -> dict[str, np.ndarray]:
    return {name: array[rows] for name, array in arrays.items() if array is not None}


@dataclass(eq=False)
class FusedCall(Call):
    """The inputs are among OPERANDS, with perhaps a caller's scales. The outputs are a Quantization's, and "residual".

    `dialects` are those whose scales are lawful. A user's own function has its result in `expected`, as "y".
    """

    producer: Producer = OWN_PRODUCER
    dialects: tuple[Recipe, ...] = ()
    slack: float = 0.0
    part: str = ""  # if these are some of the rows of a taller call: which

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
        inputs = {name: self.inputs.get(name) for name in ("global_scale", "scales")}
        inputs["x"] = self.formula(self.operands).astype(np.float32)
        return Quantization(self.case, inputs, self.tags, outputs=self.outputs, slack=self.slack)

    def under(self, **parts: Any) -> Self:
        """The same input, with these parts of the answer replaced."""
        return replace(self, outputs=self.outputs | {"q": replace(self.q, **parts)})

    def distinct_parts(self) -> Iterator[Self]:
        """A tall input repeats every "period" rows, so that only the runs with a new answer need judging."""
        period, q, seen = self.inputs["period"], self.q, set()
        for start in range(0, len(q.codes), period):
            rows = slice(start, start + period)
            outputs = _cut({name: self.outputs.get(name) for name in ("nans", "residual")}, rows)
            answer = rows_of(q, rows, rows)
            arrays = (answer.codes, answer.scales, answer.global_scale, *outputs.values())
            if (key := tuple(array.tobytes() for array in arrays if array is not None)) not in seen:
                seen.add(key)
                inputs = {name: value for name, value in self.inputs.items() if name != "period"}
                yield replace(
                    self,
                    inputs=inputs | _cut({name: inputs.get(name) for name in ("x", "residual", "scales")}, rows),
                    expected=_cut(self.expected, rows),
                    outputs=outputs | {"q": answer, "stored": answer},
                    part=f"shape {list(self.inputs['x'].shape)}, with rows counted from {start}",
                )

    def forget(self) -> None:
        """Frees what can be worked out again."""
        for name in ("operands", "answer"):
            vars(self).pop(name, None)
