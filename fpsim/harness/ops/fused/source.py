"""Calling a backend's fused_quantize, and finding out how its results are to be read."""

from contextlib import suppress
from dataclasses import replace
from itertools import chain
from math import lcm
from typing import Any

import numpy as np

from fpsim.golden.cases.fused import USUAL_EPS, operands_for, planted, stored
from fpsim.golden.tensors import block_width
from fpsim.harness.core.bits import as_array
from fpsim.harness.core.calls import Call
from fpsim.harness.core.errors import NO_ANSWER, BackendError, Unsupported, may_refuse
from fpsim.harness.hypotheses.patterns import is_power_of_two
from fpsim.harness.ops.fused.call import OPERANDS, FusedCall, formula_of, wide_operands
from fpsim.harness.ops.fused.intervals import Chain, lawful
from fpsim.harness.ops.fused.laws import holds
from fpsim.harness.ops.quantize.call import SPAN
from fpsim.harness.ops.quantize.readings import dialects_like, dialects_of, in_words, other_readings
from fpsim.harness.ops.quantize.source import natural_block_scales, natural_scale, outputs_of
from fpsim.harness.sources.arguments import viewed
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.bare.own_producer import own_output
from fpsim.harness.sources.declarations import Declarations
from fpsim.harness.sources.live import LiveSource
from fpsim.records import Recipe, get_recipe
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.producers import OWN_PRODUCER, Producer, get_producer

# The backend's function that stands for the producer "own".
OWN_FUNCTION = "producer"
# Kernels that hold a row in registers refuse wider ones.
WIDEST_ROW = 16384


def _named(name: str) -> Producer:
    return OWN_PRODUCER if name == OWN_PRODUCER.name else get_producer(name)


def subjects(declared: Declarations) -> list[str]:
    if not declared.producers:
        raise BackendError("it has fused_quantize, so say what precedes the quantizer: --producer=NAME, or PRODUCERS")
    for name in declared.producers:
        _named(name).chain(declared.chain or ())  # which refuses a step that the producer lacks
    return [f"{producer}@{recipe}" for producer in declared.producers for recipe in declared.fused_recipes]


class FusedKernel(LiveSource[FusedCall]):
    """`dialects` are those whose scales are lawful: the declared one, or all that share the backend's conventions."""

    function = "fused_quantize"

    def __init__(self, backend: Backend, subject: str) -> None:
        super().__init__(backend, subject)
        producer, _, self.recipe_name = subject.partition("@")
        self.producer = _named(producer)
        recipe = get_recipe(self.recipe_name)
        self.scheme = recipe.scheme
        self.dialects: tuple[Recipe, ...] = (recipe,)
        self.chain = None if self.declared.chain is None else Chain(self.producer.chain(self.declared.chain))
        # Serving stacks run in bfloat16, and only a narrow input shows a chain of roundings.
        self.dtypes = [WIDE_DTYPES[name] for name in reversed(WIDE_DTYPES) if name in self.declared.dtypes]
        self.fixed_eps = self.declared.constants.get("NORM_EPS")
        self.operands = self.producer.operands
        if self.producer is OWN_PRODUCER:
            self.operands = tuple(name for name in OPERANDS[1:] if self.declared.takes(OWN_FUNCTION, name))
        self.needs_scale = self.needs_block_scales = False
        self.inputs_per_output = self.producer.inputs_per_output
        self.conventions: list[str] = []

    def aligned(self, shape: tuple[int, int]) -> tuple[int, int]:
        """Grown to whole blocks, and to what the backend takes."""
        steps = (
            lcm(size or 1, multiple)
            for size, multiple in zip(self.scheme.block, self.declared.multiple_of, strict=True)
        )
        rows, columns = (-(-size // step) * step for size, step in zip(shape, steps, strict=True))
        return rows, columns

    def inputs(
        self, label: str, kinds: list[str], shape: tuple[int, int], dtype: Any = None, eps: float = USUAL_EPS
    ) -> dict[str, Any]:
        """Planted rows that give an output of `shape`."""
        eps = eps if self.fixed_eps is None else self.fixed_eps
        columns = shape[1] * self.inputs_per_output // self.producer.inputs_per_output
        x = planted(label, self.producer, kinds, (shape[0], columns), eps or USUAL_EPS)
        return operands_for(label, stored(x, dtype or self.dtypes[0]), self.operands, eps)

    def __call__(self, case: Call) -> FusedCall:
        if self.producer is OWN_PRODUCER:
            case = replace(case, expected={"y": self._own_output(case)})
        x, inputs = case.inputs["x"], case.inputs
        shape = (*x.shape[:-1], x.shape[-1] // self.inputs_per_output)
        case = replace(case, inputs=inputs | self._callers_scales(case))
        sendable = (*self.operands, "swizzle", "global_scale", "scales")
        options = {name: case.inputs[name] for name in sendable if name in case.inputs}
        with may_refuse(self._refusable(case)):
            sent = viewed(x, inputs.get("view"))
            reply = self.backend.request(self.function, sent, self.recipe_name, self.producer.name, **options)
        value, outputs = self._with_residual(reply.value, x.shape) if self.producer.adds_residual else (reply.value, {})
        outputs |= outputs_of(value, self.dialects[0], shape)
        own = {"producer": self.producer, "dialects": self.dialects, "slack": self.declared.slack}
        return FusedCall.answering(case, outputs, reply.side_effect, **own)

    def _callers_scales(self, case: Call) -> dict[str, np.ndarray]:
        """Those that the backend needs, or that the case is about, for an output "headroom" times as large."""
        gives_global = self.needs_scale or "given" in case.tags
        gives_blocks = self.needs_block_scales or "static" in case.tags
        if case.inputs.keys() & {"global_scale", "scales"} or not (gives_global or gives_blocks):
            return {}
        y = (formula_of(self.producer)(wide_operands(case)) * case.inputs.get("headroom", 1)).astype(np.float32)
        given = {"global_scale": natural_scale(y, self.dialects[0])} if gives_global else {}
        if gives_blocks:
            given["scales"] = natural_block_scales(y, self.dialects[0], given.get("global_scale"))
        return given

    def _own_output(self, case: Call) -> np.ndarray:
        if not self.backend.has(OWN_FUNCTION):
            raise BackendError(f"the producer own needs a float64 function in the backend, named {OWN_FUNCTION}")

        def ask(rows: np.ndarray, **operands: Any) -> Any:
            try:
                return self.backend.request(OWN_FUNCTION, rows, **operands).value
            except BackendError as error:
                raise BackendError(f"the producer {error}") from error

        x = wide_operands(case)["x"]
        y = own_output(ask, x, {name: case.inputs[name] for name in self.operands})
        self.inputs_per_output = x.shape[-1] // y.shape[-1]
        return y

    def _with_residual(self, value: Any, shape: tuple[int, ...]) -> tuple[Any, dict[str, np.ndarray]]:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise BackendError(f"returned {type(value).__name__}, not a pair of the result and x + residual")
        if value[1] is None:
            note = "x + residual is neither returned nor written back, so that is unchecked"
            self.conventions += [] if note in self.conventions else [note]
            return value[0], {}
        if as_array(value[1]).shape != shape:
            raise BackendError(f"returned x + residual in the wrong shape: {value[1].shape}, not {shape}")
        return value[0], {"residual": value[1]}

    def _refusable(self, case: Call) -> str | None:
        """Fused kernels are written for one model's tensors, and rarely say so."""
        x = case.inputs["x"]
        unusual = {
            f"{case.inputs.get('view')} views": "view" in case.inputs,
            "shapes that are not whole blocks": "ragged" in case.tags,
            "tensors that are not matrices": x.ndim != 2,
            f"rows of over {WIDEST_ROW} columns": x.shape[-1] > WIDEST_ROW * self.inputs_per_output,
            f"{x.dtype.name} input": x.dtype != self.dtypes[0],
        }
        return next((what for what, holds in unusual.items() if holds), None)

    def advice(self, case: Call) -> str:
        return ". If it takes only some dtypes or widths, say so: --dtype=NAME, --multiple-of=COLUMNS"

    def learn_conventions(self) -> None:
        """Sets `dialects` and `needs_scale`. An error here comes again on the first case, which reports it."""
        qualified = ":" in self.recipe_name
        if not qualified:
            self._read_as(self._with_global_scale(self.declared.global_scale == "divide"))
        with suppress(*NO_ANSWER):
            call = self._trial()
            if not qualified:
                self._read_as(self._scale_rule(call, self._with_global_scale(self._divides(call))))
                self.conventions += in_words(self.dialects[0])

    def _trial(self) -> FusedCall:
        if not self.dtypes:
            raise Unsupported("no dtype that a quantizer takes")
        shape = self.aligned((16, 4 * block_width(self.scheme)))
        if self.producer is OWN_PRODUCER:
            self._own_output(Call("conventions", self.inputs("conventions", ["gaussian"], shape)))
        case = Call("conventions", self.inputs("conventions", ["gaussian"], shape))
        try:
            return self(case)
        except Unsupported:
            if not self.declared.accepts(self.function, "global_scale" if self.scheme.two_level else "scales"):
                raise
            if not self.scheme.two_level:
                self.needs_block_scales = True
                self.conventions.append("the suite supplied the scales")
                return self(case)
        self.needs_scale = True
        self.conventions.append("the suite supplied the global scale")
        # Near 1, so that no block scale leaves its range whichever way it is read.
        return self(case.but(global_scale=np.array(0.25, np.float32)))

    def _read_as(self, recipe: Recipe) -> None:
        self.dialects = tuple(dict.fromkeys([recipe, *dialects_like(recipe)]))

    def _with_global_scale(self, divides: bool) -> Recipe:
        return dialects_of(self.scheme, divides)[0] if self.scheme.two_level else self.dialects[0]

    def _divides(self, call: FusedCall) -> bool:
        """Read as a multiplier, the stored global scale or its reciprocal must come nearer to what it should be."""
        if not self.scheme.two_level or self.declared.global_scale:
            return self.declared.global_scale == "divide"
        answer, stored_scale = call.answer, np.median(np.asarray(call.q.global_scale))
        needed = np.median(answer.block_amax / (6 * answer.scales)) if self.needs_scale else answer.tensor_amax / SPAN
        divides = bool(abs(np.log(needed * stored_scale)) < abs(np.log(needed / stored_scale)))
        basis = "assumed: inverting it throughout would look the same; --global-scale pins it"
        verb = "divides" if divides else "multiplies"
        self.conventions.insert(0, f"the global scale {verb} ({basis if self.needs_scale else 'detected'})")
        return divides

    def _scale_rule(self, call: FusedCall, default: Recipe) -> Recipe:
        """Read from the answer alone where that can be done, since the producer may be wrong."""
        answer, readings = call.answer, [default, *other_readings(default)]
        if self.needs_block_scales:
            return default
        if self.scheme.family == "fp8":
            # A lone scale may be a power of two by chance.
            others = (Call(call.case, self.inputs(f"scale-{n}", ["gaussian"], answer.x.shape)) for n in range(2))
            answers = chain([answer], (self(other).answer for other in others))
            powers = all(is_power_of_two(one.scales).all() for one in answers)
            largest = np.nan_to_num(np.abs(answer.elements)).max()
            alike = [one for one in readings if one.facts.power_of_two == powers]
            return next((one for one in alike if one.element_max == largest and not powers), (*alike, default)[0])
        interval = lawful(call.formula, call)
        rereads = ((one, replace(call.under(recipe=one), dialects=tuple(dialects_like(one)))) for one in readings)
        return next((one for one, reread in rereads if holds(reread, interval)), default)
