"""Calling a backend's quantize, and finding out how its results are to be read."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.blocks import padded
from fpsim.golden.cases.quantize import for_each_row
from fpsim.golden.tensors import arrange, block_width, filled, lengthwise, oriented
from fpsim.harness.core.calls import Call, tags
from fpsim.harness.core.errors import NO_ANSWER, BackendError, Unsupported, may_refuse
from fpsim.harness.ops.quantize.call import Quantization
from fpsim.harness.ops.quantize.laws import broken_laws
from fpsim.harness.ops.quantize.readings import dialects_like, dialects_of, in_words, other_readings
from fpsim.harness.sources.arguments import Stacked, viewed
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.declarations import scale_layout_of
from fpsim.harness.sources.fitting import advice, fit
from fpsim.harness.sources.live import LiveSource
from fpsim.quantizer import amax, quantize
from fpsim.records import Packed, Quantized, Recipe, get_recipe
from fpsim.records.arguments import global_scale_shape, to_numpy
from fpsim.records.layouts import ROW_MAJOR, SWIZZLED

# An amax whose scale differs under each rule: over 240 or 224, and rounded up to a power of two or not.
TELLING_AMAX = 232 / 64
# Blocks that lose nothing with their amax scaled to 6, and nothing with it scaled to 4, but much the other way.
FITS_SIX, FITS_FOUR = [6, 4, 3, 2, 1.5, 1, 0.5, 4], [6, 4.5, 2.25, 4.5, 0.75, 4.5, 2.25, 4.5]
# A caller would not give a scale whose reciprocal leaves float32's normal range.
LEAST_GIVEN, LARGEST_GIVEN = 2.0**-120, 2.0**125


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
        stand_in = for_each_row(np.ones((), np.float32), scheme, shape) if scheme.two_level else None
        q = Quantized(value.codes, value.scales, stand_in, recipe).checked()
        if not scheme.two_level:
            return q
        scale = to_numpy(1 if value.global_scale is None else value.global_scale).astype(np.float32)
        if scheme.global_per_row:
            return Quantized(q.codes, q.scales, scale.reshape(global_scale_shape(scale.shape, recipe, shape)), recipe)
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
    largest, limits = np.asarray(amax(x), np.float64), np.finfo(np.float32)
    if recipe.scheme.global_per_row:
        sizes = np.abs(x.astype(np.float32))
        largest = sizes.max(axis=-1, where=np.isfinite(sizes), initial=0).astype(np.float64)
    largest = np.where(largest > 0, largest, recipe.span)
    scale = recipe.span / largest if recipe.global_divides else largest / recipe.span
    return np.array(np.clip(scale, float(limits.smallest_subnormal), float(limits.max)), np.float32)


def natural_block_scales(x: np.ndarray, recipe: Recipe, global_scale: np.ndarray | None) -> np.ndarray:
    """The same for a kernel that computes no block scales."""
    scales = quantize(np.where(np.isfinite(x), x, np.zeros_like(x)), recipe, global_scale=global_scale).scales
    return scales if recipe.scheme.scale_format else np.asarray(scales.clip(LEAST_GIVEN, LARGEST_GIVEN))


def _grown(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A caller's scales, for a tensor that has been aligned or swapped for another."""
    if values.ndim == len(shape) and all(old <= new for old, new in zip(values.shape, shape, strict=True)):
        return padded(values, shape, "wrap")
    return np.resize(values, shape)


class Quantizer(LiveSource[Quantization]):
    """`recipe` is how results are read: the declared dialect, or one with the backend's conventions."""

    function = "quantize"

    def __init__(self, backend: Backend, subject: str) -> None:
        super().__init__(backend, subject)
        self.recipe, self.qualified = get_recipe(subject), ":" in subject
        self.scheme = self.recipe.scheme
        self.needs_scale = self.needs_block_scales = False
        self.conventions: list[str] = []
        self._first_calls: list[tuple[Call, BackendError | None]] = []

    def __call__(self, case: Call) -> Quantization:
        x = fit(case.inputs["x"], self.scheme, self.declared, keep_shape="ragged" in case.tags)
        given = case.inputs.get("global_scale")
        if self.needs_scale and "given" not in case.tags:
            given = natural_scale(x, self.recipe)
        elif given is not None and self.scheme.global_per_row:
            given = _grown(given, x.shape[:-1])
        static = case.inputs.get("scales")
        if "static" in case.tags:
            static = _grown(case.inputs["scales"], self.scheme.scales_shape(x.shape))
        elif self.needs_block_scales:
            static = natural_block_scales(x, self.recipe, given)
        inputs: dict[str, Any] = case.inputs | {"x": x, "global_scale": given, "scales": static}
        as_planned = all(inputs[name] is case.inputs.get(name) for name in ("x", "global_scale", "scales"))
        case = replace(case, inputs=inputs, expected=dict(case.expected) if as_planned else {})
        options: dict[str, Any] = {
            name: inputs[name] for name in ("global_scale", "scales", "swizzle") if inputs.get(name) is not None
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
        x, dtypes_known = case.inputs["x"], "BARE" in self.declared.constants
        return advice(self.scheme, x.shape, None if dtypes_known else x.dtype)

    def dialects(self) -> list[Recipe]:
        """Those that the backend may speak."""
        return [self.recipe] if self.qualified else dialects_like(self.recipe)

    def learn_conventions(self) -> list[tuple[Call, BackendError | None]]:
        """Sets `recipe` and what the backend needs. Gives each call that this took, with its error if it had one."""
        with suppress(*NO_ANSWER):
            if self.scheme.two_level:
                self._learn_global_scale()
            elif self.declared.takes(self.function, "scales"):
                self._learn_block_scales()
            if not self.qualified and (others := self._rules_to_try()):
                self._learn_scale_rule(others)
        return self._first_calls

    def _learn_block_scales(self) -> None:
        try:
            self._trial(12)
        except Unsupported:
            self.needs_block_scales = True
            self.conventions.append("the suite supplied the scales")

    def _rules_to_try(self) -> list[Recipe]:
        return other_readings(self.recipe)

    def _learn_scale_rule(self, others: list[Recipe]) -> None:
        """The default stands unless it is broken and another rule is kept, so that a bug is judged under it."""
        flat = lengthwise(self.scheme)
        if self.scheme.two_level:
            blocks = np.resize(FITS_SIX, (4, 16)) * np.array([[1], [1 / 2], [1 / 4], [1 / 8]])
            blocks[2] = np.resize(FITS_FOUR, 16) / 4
            call = self._ask(blocks.reshape(1, -1))
        else:
            blocks = filled("conventions", [TELLING_AMAX], block_width(flat))
            call = self._ask(oriented(self.scheme, arrange(flat, blocks)))
        broken = {recipe: self._broken_rules(call, recipe) for recipe in (self.recipe, *others)}
        kept = [recipe for recipe, laws in broken.items() if not laws]
        if broken[self.recipe] >= {"global-scale", "block-scale"}:  # both kinds of scale speak for a 4/6 that errs
            kept += [recipe for recipe, laws in broken.items() if laws == {"better-choice"}]
        self.recipe = (*kept, self.recipe)[0]
        self.conventions += in_words(self.recipe)

    def _broken_rules(self, call: Quantization, recipe: Recipe) -> set[str]:
        broken = broken_laws(call.under(replace(call.q, recipe=recipe)))
        return broken.keys() & {"global-scale", "block-scale", "better-choice"}

    def reread(self, first: Call) -> Quantization:
        """A call that was made before the conventions were known."""
        return self.read(first, first.outputs["returned"], first.side_effect)

    def _trial(self, largest: float, given: float | None = None) -> Quantization:
        return self._ask(filled("conventions", [largest], block_width(self.scheme)), given)

    def _ask(self, x: np.ndarray, given: float | None = None) -> Quantization:
        x = x.astype(self.declared.plainest_dtype)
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
            basis = self.declared.constants.get("GLOBAL_SCALE_BASIS", "declared")
            divides, basis = (pinned == "divide", basis) if pinned else self._global_convention(small)
            self.recipe = dialects_of(self.scheme, divides)[0]
            self.conventions.insert(0, f"the global scale {'divides' if divides else 'multiplies'} ({basis})")

    def _global_convention(self, small: Quantization | None) -> tuple[bool, str]:
        """Whether the global scale divides, and how that is known."""
        if small is None:
            # Under a given 8, a block of 12 has scale 1/4 if that multiplies, and 16 if it divides.
            divides = bool(self._trial(12, given=8).scales.flat[0] > 4)
            return divides, "assumed: inverting it throughout would look the same; --global-scale pins it"
        before, after = (np.asarray(call.q.global_scale, np.float64) for call in (small, self._trial(192)))
        growth = after.flat[0] / before.flat[0]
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
