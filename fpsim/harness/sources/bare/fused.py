"""A bare fused kernel. It is called so that it looks like a quantizer, whose adapters then find its conventions."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from fpsim.golden.cases.fused import USUAL_EPS, idle_operands
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.bare.arrays import Named
from fpsim.harness.sources.bare.binding import INPUT, Unbound, is_named
from fpsim.harness.sources.bare.calling import Caller, Values
from fpsim.harness.sources.bare.own_producer import OwnProducer, bind_operands
from fpsim.harness.sources.bare.parts import codes_in
from fpsim.producers import produce
from fpsim.records.arguments import CAST_DTYPES
from fpsim.records.producers import Producer

_GATE, _UP = r"(x_)?(gate|g)(?!_up)(_\w+)?|x_?1", r"(x_)?(up|u|linear)(_\w+)?|x_?2"
_SUM_OUT = r"(res|residual)_?(out|output)\w*|(out|output)_res\w*"
# A gate's constants, by their fields in a Producer. Their roles have a prefix, since a product has an alpha too.
_CONSTANTS = {"limit": r"(\w+_)?(limit|clamp)(_(limit|val|value))?", "alpha": r"(\w+_)?alpha", "offset": "beta"}


class Produced(np.ndarray):
    """A producer's output, which stands for the `operands` that give it."""

    operands: dict[str, Any]


class FusedCaller(Caller):
    """Its "x" is a `Produced`. x + residual is taken out of each answer, and left in `summed`."""

    def fuse(self, producer: Producer, own: OwnProducer | None, constants: Values) -> None:
        """Binds the producer's parameters. `constants` are those of the function's file."""
        self.producer, self.own, binding = producer, own, self.binding
        self.operands = own.operands if own else producer.operands
        self.summed: np.ndarray | None = None
        self._sum_name: str | None = None
        self._has_answered = False
        self.remarks: list[str] = []
        if producer.adds_residual:
            binding.by_name("sum", _SUM_OUT, required=True)
        if producer.kind == "gate":
            self._bind_gate()
        bind_operands(binding, self.operands)
        self.fixed_eps = None if "eps" in binding or "eps" not in self.operands else self._built_in_eps(constants)
        binding.keep_roles()

    def _bind_gate(self) -> None:
        binding, required = self.binding, self.binding.free(required=True)
        if "up" in binding or all(any(is_named(name, half) for name in required) for half in (_GATE, _UP)):
            binding.by_name("x", _GATE, required=True)
            binding.by_name("up", _UP, required=True)
        binding.by_name("x", rf"{INPUT}|gate_?up\w*", required=True)
        for name, pattern in _CONSTANTS.items():
            if getattr(self.producer, name) != getattr(Producer, name):
                binding.setting(f"gate_{name}", pattern, required=False)

    def _built_in_eps(self, constants: Values) -> float:
        given = {name: value for name, value in self.binding.fixed.items() if is_named(name, r"\w*eps(ilon)?")}
        built_in = {name: constants[name] for name in ("NORM_EPS", "EPS", "EPSILON") if name in constants}
        for name, value in (given | built_in).items():
            self.remarks.append(f"eps is taken to be {name} = {value:g}, so other values go unchecked")
            return float(value)
        raise Unbound("it has no parameter for eps. If it has one built in, say which in its file: NORM_EPS = 1e-6")

    def trial_input(self, x: np.ndarray) -> np.ndarray:
        """The producer has little to do on it, so that even a wrong one lets the quantizer's conventions show."""
        wide = np.tile(values_of(x), self.own.inputs_per_output if self.own else 1)
        unit = wide / np.sqrt(np.square(wide).mean(axis=-1, keepdims=True))
        eps = USUAL_EPS if self.fixed_eps is None else self.fixed_eps
        return self._standing_for(idle_operands(self.producer, unit, self.operands, x.dtype, eps), exact=True)

    def _standing_for(self, operands: dict[str, Any], *, exact: bool) -> Produced:
        """Unless `exact`, only its shape and dtype are right."""
        x = operands["x"]
        if exact:
            y = (self.own(**operands) if self.own else produce(producer=self.producer, **operands)).astype(x.dtype)
        else:
            inputs_per_output = self.own.inputs_per_output if self.own else self.producer.inputs_per_output
            y = np.broadcast_to(x.dtype.type(0), (*x.shape[:-1], x.shape[-1] // inputs_per_output))
        produced = y.view(Produced)
        produced.operands = operands
        return produced

    def __call__(self, values: Values, buffers: tuple[str, ...] = ()) -> Named:
        operands = values["x"].operands
        sent = {**values, **operands, **{f"gate_{name}": getattr(self.producer, name) for name in _CONSTANTS}}
        if "up" in self.binding:
            sent["x"], sent["up"] = map(np.ascontiguousarray, self.producer.halves(operands["x"]))
        if "residual" in operands:  # many kernels write the sum over it
            sent["residual"], sent["sum"] = operands["residual"].copy(), np.full_like(operands["residual"], np.nan)
        answer = super().__call__(sent, (*buffers, "residual", "sum"))
        if self.producer.adds_residual and not self._has_answered:
            self._sum_name = self._find_sum(answer, operands, values["x"])
        self._has_answered = True
        self.summed = answer.get(self._sum_name) if self._sum_name else None
        return {name: array for name, array in answer.items() if name not in ("residual", "sum", self._sum_name)}

    def _find_sum(self, answer: Named, operands: dict[str, Any], y: np.ndarray) -> str | None:
        """In its own buffer, over the residual, or among the floats that it returns, of which one may be y."""
        if "sum" in answer:
            return "sum"
        if "residual" in self.returned_buffers or not np.array_equal(answer["residual"], operands["residual"]):
            return "residual"
        returned = {name: array for name, array in answer.items() if name != "residual"}
        codes = codes_in(returned, y.size) if returned else None
        for name, array in returned.items():
            is_floats = name != codes and array.size == y.size and array.dtype.name in CAST_DTYPES
            if is_floats and not np.allclose(values_of(array).reshape(y.shape), values_of(y), rtol=2.0**-4):
                return name
        return None

    def keep(self, **inputs: Any) -> None:
        given = {name: value for name, value in inputs.items() if value is not None}
        super().keep(**given | inputs["x"].operands)

    def members(self, plain: dict[str, Any]) -> dict[str, Any]:
        """A backend's names, from those that an adapter gave to the quantizer that it saw."""
        if "quantize" not in plain:
            raise BackendError("it returns floats, and a fused kernel is checked on its codes and scales")
        others = {name: value for name, value in plain.items() if name != "quantize"}
        own = {"producer": self.own} if self.own else {}
        fused = {"PRODUCERS": [self.producer.name], "NORM_EPS": self.fixed_eps, "FUSED_RECIPES": None}
        return others | own | fused | {"fused_quantize": self._as_fused(plain["quantize"])}

    def _as_fused(self, quantize: Callable[..., Any]) -> Callable[..., Any]:
        def fused_quantize(x: np.ndarray, recipe: str, producer: str, **options: Any) -> Any:
            if "up" in self.binding and not x.flags.c_contiguous:
                raise NotImplementedError("views, since it takes gate and up apart")
            operands = {"x": x} | {name: options.pop(name) for name in self.operands}
            if unknown := options.keys() - inspect.signature(quantize).parameters.keys():
                raise NotImplementedError(f"a caller's {min(unknown).replace('_', ' ')}")
            q = quantize(self._standing_for(operands, exact="amax" in self.binding), recipe, **options)
            if not self.producer.adds_residual:
                return q
            summed = self.summed
            return q, summed.reshape(x.shape) if summed is not None and summed.size == x.size else summed

        return fused_quantize
