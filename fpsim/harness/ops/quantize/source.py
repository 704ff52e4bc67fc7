"""Calling a backend's quantize, and finding out how its results are to be read."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.golden.tensors import block_width, filled
from fpsim.harness.core.calls import Call, tags
from fpsim.harness.core.errors import NO_ANSWER, BackendError, Unsupported, may_refuse
from fpsim.harness.ops.quantize.call import SPAN, Quantization, dialects_like, dialects_of
from fpsim.harness.sources.arguments import Stacked, viewed
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.declarations import scale_layout_of
from fpsim.harness.sources.fitting import advice, fit
from fpsim.harness.sources.live import LiveSource
from fpsim.quantizer import amax
from fpsim.records import Packed, Quantized, Recipe, get_recipe
from fpsim.records.arguments import to_numpy
from fpsim.records.layouts import ROW_MAJOR, SWIZZLED


def read_result(value: Any, recipe: Recipe, shape: tuple[int, ...]) -> Quantized:
    """Checked for form alone: a NaN or missing global scale is for the laws to judge."""
    scheme = recipe.scheme
    if not isinstance(value, Quantized | Packed):
        raise BackendError(
            f"returned {type(value).__name__}, not a Quantized or a Packed (for a tuple, give file.py:function)"
        )
    try:
        if value.shape != tuple(shape):
            raise ValueError(f"the wrong shape: {value.shape} for an input of shape {tuple(shape)}")
        if isinstance(value, Packed):
            value = replace(value, recipe=recipe).unpack()
        stand_in = np.float32(1) if scheme.two_level else None
        q = Quantized(value.codes, value.scales, stand_in, recipe).checked()
        if not scheme.two_level:
            return q
        scale = to_numpy(1 if value.global_scale is None else value.global_scale).astype(np.float32)
        if scale.size != 1 and (len(shape) != 3 or scale.shape != shape[:1]):
            raise ValueError(f"a global scale of the wrong shape: {scale.shape}")
    except (TypeError, ValueError) as error:
        raise BackendError(f"returned a malformed result: {error}") from error
    return Quantized(q.codes, q.scales, scale.reshape(()) if scale.size == 1 else scale, recipe)


def outputs_of(value: Any, recipe: Recipe, shape: tuple[int, ...]) -> dict[str, Any]:
    """The outputs of a Quantization. `value` may be a pair of a result and its NaN codes, as `Storage.read` gives."""
    outputs = {"returned": value}
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], Packed):
        value, outputs["nans"] = value
    return outputs | {"q": read_result(value, recipe, shape), "stored": value}


def natural_scale(x: np.ndarray, recipe: Recipe) -> np.ndarray:
    """What a caller would give a kernel that computes no global scale of its own."""
    largest, limits = float(amax(x)) or SPAN, np.finfo(np.float32)
    scale = SPAN / largest if recipe.global_divides else largest / SPAN
    return np.array(np.clip(scale, float(limits.smallest_subnormal), float(limits.max)), np.float32)


class Quantizer(LiveSource[Quantization]):
    """`recipe` is how results are read: the declared dialect, or one with the backend's conventions."""

    function = "quantize"

    def __init__(self, backend: Backend, subject: str) -> None:
        super().__init__(backend, subject)
        self.recipe, self.qualified = get_recipe(subject), ":" in subject
        self.scheme = self.recipe.scheme
        self.needs_scale = False
        self.conventions: list[str] = []
        self._first_calls: list[tuple[Call, BackendError | None]] = []

    def __call__(self, case: Call) -> Quantization:
        x = fit(case.inputs["x"], self.scheme, self.declared, keep_shape="ragged" in case.tags)
        given = case.inputs.get("global_scale")
        if self.needs_scale and "given" not in case.tags:
            given = natural_scale(x, self.recipe)
        as_planned = x is case.inputs["x"] and given is case.inputs.get("global_scale")
        inputs: dict[str, Any] = case.inputs | {"x": x, "global_scale": given}
        case = replace(case, inputs=inputs, expected=dict(case.expected) if as_planned else {})
        options: dict[str, Any] = {
            name: inputs[name] for name in ("global_scale", "swizzle") if inputs.get(name) is not None
        }
        sent = viewed(x, inputs.get("view"))
        if "rows_above" in inputs:
            body, rows = inputs["rows_above"]
            sent, options["last_rows"] = Stacked(body, x, rows + len(x)), len(x)
        with may_refuse(self._refusable(case)):
            reply = self.backend.request(self.function, sent, self.subject, **options)
        return self.read(case, reply.value, reply.side_effect)

    def _refusable(self, case: Call) -> str | None:
        if view := case.inputs.get("view"):
            return f"{view} views"
        return None if case.inputs["x"].size or self.declared.total else "empty tensors"

    def read(self, case: Call, value: Any, side_effect: str | None) -> Quantization:
        shape = case.inputs["x"].shape
        if "rows_above" in case.inputs and isinstance(value, Packed):
            value = replace(value, shape=shape)
        outputs = outputs_of(value, self.recipe, shape)
        name = SWIZZLED.name if case.inputs.get("swizzle") else self.declared.layout
        if name != "unpacked" and not isinstance(outputs["stored"], Packed):
            raise BackendError(f"returned a Quantized, though its layout is {name}")
        if (layout := scale_layout_of(name, self.scheme)) != ROW_MAJOR and outputs["stored"].layout != layout:
            raise BackendError(f"returned a Packed that is not marked as {name}, though its layout is {name}")
        return Quantization.answering(case, outputs, side_effect, slack=self.declared.slack)

    def advice(self, case: Call) -> str:
        return advice(self.scheme, case.inputs["x"].shape, case.inputs["x"].dtype)

    def dialects(self) -> list[Recipe]:
        """Those that the backend may speak."""
        return [self.recipe] if self.qualified else dialects_like(self.recipe)

    def learn_conventions(self) -> list[tuple[Call, BackendError | None]]:
        """Sets `recipe` and `needs_scale`. Gives each call that this took, with its error if it had one."""
        with suppress(*NO_ANSWER):
            if self.scheme.two_level:
                self._learn_global_scale()
            elif self._rocm224.dialect in self.scheme.dialects and not self.qualified and self._scales_to_224():
                self.recipe = self._rocm224
        return self._first_calls

    @property
    def _rocm224(self) -> Recipe:
        return Recipe(self.scheme, "rocm224")

    def _scales_to_224(self) -> bool:
        call = self._trial(448)
        return bool(np.abs(call.scales - 2).max() <= 2 * call.scale_slack)

    def reread(self, first: Call) -> Quantization:
        """A call that was made before the conventions were known."""
        return self.read(first, first.outputs["returned"], first.side_effect)

    def _trial(self, largest: float, given: float | None = None) -> Quantization:
        x = filled("conventions", [largest], block_width(self.scheme)).astype(self.declared.plainest_dtype)
        case = Call(f"{self.function}/{self.subject}/conventions", {"x": x}, tags("conventions", given=given))
        if given:
            case = case.but(global_scale=np.array(given, np.float32))
        for _ in range(2):  # an error on the first call is reported, and need not stop the second
            try:
                self._first_calls.append((call := self(case), None))
            except BackendError as error:
                self._first_calls.append((case, failure := error))
            else:
                return call
        raise failure

    def _learn_global_scale(self) -> None:
        try:
            small = self._trial(12)
        except Unsupported:
            small, self.needs_scale = None, True
        if self.needs_scale:
            self.conventions.append("the suite supplied the global scale")
        if not self.qualified:
            pinned = self.declared.global_scale
            divides, basis = (pinned == "divide", "declared") if pinned else self._global_convention(small)
            self.recipe = dialects_of(self.scheme, divides)[0]
            self.conventions.insert(0, f"the global scale {'divides' if divides else 'multiplies'} ({basis})")

    def _global_convention(self, small: Quantization | None) -> tuple[bool, str]:
        """Whether the global scale divides, and how that is known."""
        if small is None:
            # Under a given 8, a block of 12 has scale 1/4 if that multiplies, and 16 if it divides.
            divides = bool(self._trial(12, given=8).scales.flat[0] > 4)
            return divides, "assumed: inverting it throughout would look the same; --global-scale pins it"
        before, after = (np.asarray(call.q.global_scale, np.float64) for call in (small, self._trial(192)))
        growth = after / before
        if growth > 1 or growth < 1:
            return bool(growth < 1), "detected"
        return False, "assumed: it does not follow the input; --global-scale pins it"


def reading_of(backend: Backend, subject: str) -> tuple[Recipe, bool]:
    """The recipe to send to another function of the backend, and whether its global scale's convention is known.

    The backend's own quantize is the witness to what its global scale means.
    """
    quantizer, pinned = Quantizer(backend, subject), backend.declared.global_scale
    if quantizer.qualified or not quantizer.scheme.two_level:
        return quantizer.recipe, True
    if not pinned and any(error is None for _, error in quantizer.learn_conventions()):
        return quantizer.recipe, True
    return (dialects_of(quantizer.scheme, pinned == "divide")[0], True) if pinned else (quantizer.recipe, False)
