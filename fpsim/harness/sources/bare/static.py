"""A bare quantizer that is given its scales, as for calibrated activations, and makes only codes."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from fpsim.blocks import spread
from fpsim.golden.tensors import varied
from fpsim.harness.core.bits import values_of
from fpsim.harness.core.errors import BackendError, WrongValues
from fpsim.harness.sources.bare.adapter import mistyped, unused_outputs
from fpsim.harness.sources.bare.arrays import Named
from fpsim.harness.sources.bare.binding import Unbound, is_named
from fpsim.harness.sources.bare.calling import refusing, unless_usual
from fpsim.harness.sources.bare.forms import (
    FLOATS,
    Form,
    Score,
    best_form,
    dtype_of,
    forms_of,
    resemblance,
    storage_conventions,
)
from fpsim.harness.sources.bare.parts import codes_in
from fpsim.harness.sources.bare.quantizer import MOSTLY_RIGHT, QUANTIZED_ROUGHLY, BareQuantizer, blank_codes
from fpsim.harness.sources.declarations import basis, scale_layout_of
from fpsim.harness.sources.storage import Storage
from fpsim.layout import pack
from fpsim.quantizer import quantize
from fpsim.records import Quantized
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.layouts import ROW_MAJOR


class WritesScales(Unbound):
    """The parameter is a buffer after all."""


class BareStatic(BareQuantizer):
    wrapper = "x, scales", "codes"

    def detect(self, earlier: np.ndarray | None = None) -> None:
        declared = self.limits.declared
        self.inverted = declared.global_scale == "divide"
        self.wrote_scales = False
        dtypes = [WIDE_DTYPES[name] for name in declared.wide_dtypes or ("float32",)]
        shapes = self.limits.first_shapes(self.scheme.block)
        x = self.caller.settle(partial(self._find_form, *trial) for trial in product(shapes, dtypes))
        name = self.binding.roles["scales"]
        if not declared.global_scale and is_named(name, r"\w*(inv|recip|mul)\w*|m") and not self.scheme.scale_format:
            direct = self._score(x, self.form, "varied")
            self.inverted = True
            self.inverted = self._score(x, self.form, "varied") > direct
        self.conventions = [f"{name} is the caller's, so this is a static quantizer"]
        if self.inverted:
            meaning = "" if declared.global_scale else "; --global-scale=multiply makes that a fault"
            self.conventions.append(f"it multiplies x by {name} ({basis(declared.global_scale)}){meaning}")
        answer = self._probe(x.shape, x.dtype)
        codes = self._codes_name(answer, x)
        self.conventions += storage_conventions(self._storage(answer[codes], x), self.pins)
        self.conventions += mistyped("codes", answer[codes], self.scheme.element)
        self.conventions += unused_outputs(answer, codes, "scales")
        self.limits.find(self._probe, x.shape, x.dtype, self.scheme, WIDE_DTYPES)
        self.members = {"quantize": self.quantize_under, "LAYOUT": "unpacked"}

    def _find_form(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        x = self.caller.trial_input(varied("layout", self.scheme, shape, dtype))
        forms = [form for form in forms_of(self.scheme, self.pins) if form.codes != FLOATS]
        with suppress(WritesScales):
            self.form = best_form(forms, self.scheme, self.pins, partial(self._score, x), MOSTLY_RIGHT)
        if self.wrote_scales:
            raise WritesScales
        return x

    def _scales_for(self, x: np.ndarray) -> np.ndarray:
        """Not those that a dynamic quantizer would write, and less, in case it takes an atomic maximum."""
        scales = quantize(x, self.recipe).scales
        return np.asarray(scales - 1 if self.scheme.scale_format else scales * np.float32(0.75))

    def _score(self, x: np.ndarray, form: Form, data: str) -> Score:
        if self.wrote_scales:
            raise WritesScales
        self.form, scales = form, self._scales_for(x)
        answer = self._answer(x, scales)
        self.wrote_scales = answer["scales"].tobytes() != self._handed(x, scales)[1].tobytes()
        units = spread(values_of(scales, self.scheme.scale_format), self.scheme, x.shape)
        return resemblance(values_of(self._codes(answer, x)[0], self.scheme.element) * units, x, QUANTIZED_ROUGHLY)

    def _probe(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        x = self.caller.trial_input(varied("layout", self.scheme, shape, dtype))
        answer = self._answer(x, scales := self._scales_for(x))
        with suppress(WrongValues):  # no limit: the trial is kept, and fails as a case
            self._codes(answer, x)
        self.caller.keep(x=x, scales=scales)
        return answer

    def _handed(self, x: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scales = np.asarray(1 / scales) if self.inverted else scales
        return self.form.parts(self.form.sent(Quantized(blank_codes(self.scheme, x.shape), scales, None, self.recipe)))

    def _answer(self, x: np.ndarray, scales: np.ndarray) -> Named:
        codes, handed = self._handed(x, scales)
        values = {"x": x, "codes": codes, "scales": self.scalar("scales", handed)}
        if "element_dtype" in self.binding:
            values["element_dtype"] = dtype_of(self.scheme.element)
        return self._filled(x, self.settings(self.subject, self.scheme, x.shape) | values) | (
            {} if isinstance(values["scales"], np.ndarray) else {"scales": handed}
        )

    def _codes_name(self, answer: Named, x: np.ndarray) -> str:
        if not (outputs := {name: array for name, array in answer.items() if name != "scales"}):
            raise BackendError(f"returned {self.caller.returned}, not codes")
        return codes_in(outputs, x.size)

    def _storage(self, codes: np.ndarray, x: np.ndarray) -> Storage:
        if "codes" in self.binding or self.pins.layout:
            return self.form.storage
        return replace(self.form.storage, packed=self.scheme.element.bits == 4 and codes.size < x.size)

    def _codes(self, answer: Named, x: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """With the mask of NaN floats that `Storage.read` may give."""
        codes, ones = answer[self._codes_name(answer, x)], np.ones(self.scheme.scales_shape(x.shape), np.float32)
        stored = replace(self._storage(codes, x), layout=ROW_MAJOR).read(self.recipe, x.shape, codes, ones, None)
        packed, nans = stored if isinstance(stored, tuple) else (stored, None)
        return packed.unpack().codes, nans

    def quantize_under(self, x: np.ndarray, recipe: str, *, scales: np.ndarray | None = None) -> Any:
        if scales is None:
            raise NotImplementedError("it computes no scales of its own")
        with refusing(unless_usual(x)):
            codes, nans = self._codes(self._answer(x, scales.copy()), x)
        q = Quantized(codes, scales, None, self.recipe)
        if nans is None and self.pins.layout in (None, "unpacked"):
            return q
        packed = pack(q, layout=scale_layout_of(self.pins.layout or "", self.scheme))
        return packed if nans is None else (packed, nans)
