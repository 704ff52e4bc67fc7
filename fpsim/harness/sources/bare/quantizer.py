"""A bare quantizer. It returns codes and scales or fills buffers with them; a fake one returns floats."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from fpsim.blocks import block_amax
from fpsim.dialects import dialect_of
from fpsim.golden.tensors import varied
from fpsim.golden.values import bell, nudged
from fpsim.harness.core.errors import BackendError, WrongValues
from fpsim.harness.sources.bare.adapter import Adapter, mistyped, unused_outputs
from fpsim.harness.sources.bare.arrays import Named
from fpsim.harness.sources.bare.binding import (
    AMAX,
    CODES,
    ELEMENT_DTYPE,
    GLOBAL_SCALE,
    INPUT,
    OUTPUT,
    SCALES,
    Binding,
    Unbound,
)
from fpsim.harness.sources.bare.calling import NOT_MATRICES, refusing, unless_usual
from fpsim.harness.sources.bare.forms import (
    FLOATS,
    IN_GGML_BLOCKS,
    Form,
    Score,
    best_form,
    dtype_of,
    forms_of,
    resemblance,
    storage_conventions,
)
from fpsim.harness.sources.bare.inference import other_scheme
from fpsim.harness.sources.bare.parts import are_ggml_blocks, parts_like, parts_of
from fpsim.harness.sources.fitting import fit
from fpsim.harness.sources.storage import Storage, awkward_input
from fpsim.quantizer import amax, automatic_scale, dequantize
from fpsim.records import Quantized, Recipe, Scheme, get_recipe
from fpsim.records.arguments import CAST_DTYPES, WIDE_DTYPES
from fpsim.records.ggml import from_ggml

# Near 1, so that block scales follow their blocks whichever way it is read.
TRIAL_SCALE = np.array(0.5, np.float32)
BUFFERS = ("codes", "scales")
# Most FP4 values are within this of their input.
QUANTIZED_ROUGHLY, MOSTLY_RIGHT = 0.3, (7, 0)
MOSTLY_UNWRITTEN = 0.9
_SCALES_OUT = r"(out|output|dst|y)_(block_)?(scales?|sfs?|s)|(\w+_)?(scales?|sfs?|s)_(out|output)|block_scales?"


def bind_quantizer(binding: Binding, *, two_level: bool) -> None:
    """Its arrays. "scales" may be a buffer or the caller's, which only a call can tell."""
    has_input = binding.by_name("x", INPUT, required=True)
    binding.by_name("amax", AMAX, required=True)
    binding.by_name("scales", _SCALES_OUT, required=True)
    if len(binding.free(required=True)) > (not has_input):
        binding.by_name("codes", f"{OUTPUT}|{CODES}|y" if has_input else f"{OUTPUT}|codes", required=True)
    if two_level:
        binding.by_name("global_scale", GLOBAL_SCALE, required=True)
    if "codes" in binding or not two_level:
        binding.by_name("scales", r"scales|sfs?", required=True)
        binding.by_name("scales", SCALES, required=True)
    if two_level and "amax" not in binding:
        binding.by_name("global_scale", SCALES, required=True)
    binding.by_place("x")
    if two_level and "amax" not in binding and not binding.by_name("global_scale", GLOBAL_SCALE):
        binding.by_name("amax", AMAX)


def blank_codes(scheme: Scheme, shape: tuple[int, ...]) -> np.ndarray:
    """NaN, or else the largest code, so that an element that is never written shows."""
    element = scheme.element
    return np.full(shape, element.max_code if element.nan_code is None else element.nan_code, np.uint8)


class BareQuantizer(Adapter):
    wrapper = "x", "codes, scales"

    def bind(self) -> None:
        self.subject = self.limits.declared.recipes[0]
        self.recipe = get_recipe(self.subject)
        self.scheme = self.recipe.scheme
        bind_quantizer(self.binding, two_level=self.scheme.two_level)
        self.bind_settings()
        self.binding.setting("element_dtype", ELEMENT_DTYPE)
        if self.scheme.two_level and "amax" not in self.binding:
            self.binding.by_name("global_scale", r"\w*scale\w*|sf")
            self.binding.by_place("global_scale", needed=False)
        self.binding.complete()

    def detect(self, earlier: np.ndarray | None = None) -> None:
        """`earlier` is an input that it has answered already."""
        self.form, self.in_ggml_blocks = Form(), False
        self.automatic = "global_scale" not in self.binding or self.binding.is_optional("global_scale")
        self.stated: Recipe | None = None  # the recipe whose global scale an amax stands for
        dtypes = [WIDE_DTYPES[name] for name in self.limits.declared.wide_dtypes or ("float32",)]
        shapes = self.limits.first_shapes(self.scheme.block)
        inputs = [partial(varied, "layout", self.scheme, shape, dtype) for shape, dtype in product(shapes, dtypes)]
        if earlier is not None:
            inputs.insert(0, partial(np.copy, earlier))
        x = self.caller.settle(partial(self._first_call, make) for make in inputs)
        self.first = self._trial(x)
        self.is_fake = all(array.dtype.name in CAST_DTYPES for array in self.first.values()) and (
            [array.size for array in self.first.values()] == [x.size]
        )
        if self.is_fake:
            self.conventions = ["it returns floats, so it is taken for a fake quantizer"]
            takes_scale = "global_scale" in self.binding
            self.members = {"fake_quantize": self.fake_under_scale if takes_scale else self.fake}
        else:
            self._detect_parts(x)
        if "amax" in self.binding and self.binding.is_optional("amax"):
            self.conventions.append(f"it is always given {self.binding.roles['amax']}, so its default goes unchecked")
        self._keep(x)
        self.limits.find(self._probe, x.shape, x.dtype, self.scheme, WIDE_DTYPES)
        if not self.is_fake:
            self._refine_layout(x.dtype)
            by_strides = (
                "scales" not in self.binding and self.storage.samples and self.storage.shows_in_strides(self.scheme)
            )
            stored = storage_conventions(self.storage, self.pins, by_strides=bool(by_strides))
            self.conventions += [IN_GGML_BLOCKS] if self.in_ggml_blocks else stored
            self.conventions += self._unjudged() + other_scheme(x, self.first, self.scheme)
            self.members |= {"quantize": self.quantize, "LAYOUT": self.storage.declaration}

    def _unjudged(self) -> list[str]:
        """An amax is read only where it stands for the global scale."""
        parts = self.parts if self.stated else self.parts._replace(amax=None)
        lines = mistyped("codes", self.first[parts.codes], self.scheme.element)
        lines += mistyped("scales", self.first[str(parts.scales)], self.scheme.scale_format)
        return lines + unused_outputs(self.first, *parts)

    def _first_call(self, make: Any) -> np.ndarray:
        x = self.caller.trial_input(make())
        if any(role in self.binding for role in BUFFERS):
            forms = [form for form in forms_of(self.scheme, self.pins) if form.codes != FLOATS]
            self.form = best_form(forms, self.scheme, self.pins, partial(self._score, x), MOSTLY_RIGHT)
        try:
            self._trial(x)
        except Exception:
            if self.automatic and "amax" not in self.binding:
                raise
            self.form = replace(self.form, vectors=not self.form.vectors)
            with suppress(Exception):
                self._trial(x)
                return x
            self.form = replace(self.form, vectors=not self.form.vectors)
            raise
        return x

    def _score(self, x: np.ndarray, form: Form, data: str) -> Score:
        if data == "level":
            x = self.caller.trial_input(bell("level", x.shape).clip(-1, 1).astype(x.dtype))
        elif data == "awkward":
            x = self.caller.trial_input(awkward_input(self.scheme, x.dtype))
        self.form = form
        answer = self._trial(x)
        parts = parts_of(answer, self.scheme, x.shape)
        storage = form.storage
        if "scales" not in self.binding:
            storage = Storage.detected(self.scheme, x, answer[parts.codes], answer[str(parts.scales)], None)
        scale = np.float32(1) if self.scheme.two_level else None
        stored: Any = storage.read(self.recipe, x.shape, answer[parts.codes], answer[str(parts.scales)], scale)
        share, octaves = resemblance(dequantize(stored), x, QUANTIZED_ROUGHLY)
        return share, 0 if self.scheme.two_level else octaves

    def _trial(self, x: np.ndarray) -> Named:
        return self._call(x, None if self.automatic else TRIAL_SCALE)

    def _keep(self, x: np.ndarray) -> None:
        self._trial(x)
        self.caller.keep(x=x, global_scale=None if self.automatic else TRIAL_SCALE)

    def _call(self, x: np.ndarray, given: np.ndarray | None) -> Named:
        values = self.settings(self.subject, self.scheme, x.shape) | {"x": x}
        if "element_dtype" in self.binding:
            values["element_dtype"] = dtype_of(self.scheme.element)
        if "amax" in self.binding:
            values["amax"] = self.scalar("amax", self.form.scalar(self._amax(x, given)))
        elif given is not None:
            if "global_scale" not in self.binding:
                raise NotImplementedError("a caller's global scale, which it has no parameter for")
            values["global_scale"] = self.scalar("global_scale", self.form.scalar(given))
        elif not self.automatic:
            raise NotImplementedError("it computes no global scale of its own")
        if any(role in self.binding for role in BUFFERS):
            values["codes"], values["scales"] = self.form.parts(self.form.sent(self._blank(x.shape)))
        if self.in_ggml_blocks and not x.size:
            raise NotImplementedError("empty tensors, which have no blocks")
        answer = self._filled(x, values)
        if not are_ggml_blocks(answer, self.scheme, x.shape):
            return answer
        (blocks,), self.in_ggml_blocks = answer.values(), True
        q = from_ggml(blocks.reshape(*x.shape[:-1], -1), "nvfp4-1level" if self.scheme.two_level else self.scheme)
        return {"codes": q.codes, "scales": q.scales}

    def _filled(self, x: np.ndarray, values: dict[str, Any]) -> Named:
        """A kernel that reads only two sizes fills a corner of a stack. That is its way of returning a wrong shape."""
        if x.ndim == 2 or "codes" not in self.binding or not x.size:
            return self.caller(values, BUFFERS)
        blank = values["codes"].copy()
        answer = self.caller(values, BUFFERS)
        before, after = (np.frombuffer(codes.tobytes(), np.uint8) for codes in (blank, answer["codes"]))
        if np.isfinite(x).all() and np.mean(before == after) > MOSTLY_UNWRITTEN:
            raise NotImplementedError(f"{NOT_MATRICES}, whose buffer it leaves almost wholly unwritten")
        return answer

    def _blank(self, shape: tuple[int, ...]) -> Quantized:
        """A tensor's one scale starts at zero, since kernels find it by an atomic maximum."""
        scheme, fmt = self.scheme, self.scheme.scale_format
        blank: Any = np.uint8(fmt.nan_code or 0) if fmt else np.float32(0 if scheme.per_tensor else np.nan)
        scales = np.full(scheme.scales_shape(shape), blank)
        one = np.ones(shape[:-1] if scheme.global_per_row else (), np.float32)
        return Quantized(blank_codes(scheme, shape), scales, one if scheme.two_level else None, self.recipe)

    def _amax(self, x: np.ndarray, given: np.ndarray | None) -> np.ndarray:
        """The input's own, or the one that gives the caller's global scale exactly."""
        if not self.scheme.two_level:
            return block_amax(x, self.scheme).astype(np.float32)
        if given is None:
            rows = x.reshape(-1, x.shape[-1]) if self.scheme.global_per_row else None
            return amax(x) if rows is None else np.array([amax(row) for row in rows]).reshape(x.shape[:-1])
        if self.stated and not given.ndim:
            unit = self._scale_for(np.ones((), np.float32), x).astype(np.float64)
            near = np.full(3, unit / given if self.stated.global_divides else given / unit).astype(np.float32)
            for candidate in nudged(near, np.array([0, -1, 1])):
                if 0 < candidate < np.inf and self._scale_for(np.asarray(candidate), x) == given:
                    return np.asarray(candidate)
        raise NotImplementedError("a caller's global scale that no one amax gives")

    def _scale_for(self, largest: np.ndarray, x: np.ndarray) -> np.ndarray:
        assert self.stated is not None
        return automatic_scale(dialect_of(self.stated, x.dtype), largest.astype(np.float32))

    def _detect_parts(self, x: np.ndarray) -> None:
        if not self.first or (parts := parts_of(self.first, self.scheme, x.shape)).scales is None:
            raise Unbound(
                f"it returned {self.caller.returned}, not (codes, scales), (codes, scales, global_scale), "
                "a record of those, or floats of the input's shape"
            )
        if self.scheme.two_level and parts.global_scale is None and self.automatic:
            if "amax" in self.binding or parts.amax:
                self._state_global_scale()
            elif "global_scale" not in self.binding:
                raise BackendError("neither takes nor returns a global scale; without one the recipe is nvfp4-1level")
            else:
                self.automatic = False
                self.first = self._trial(x)
                parts = parts_of(self.first, self.scheme, x.shape)
        self.parts = parts
        if "scales" in self.binding:
            self.storage = self.form.storage
        elif self.pins.layout:
            self.storage = Storage.pinned(self.scheme, self.pins.layout, self.pins.nibble_order)
        else:
            codes, scales = self.first[parts.codes], self.first[str(parts.scales)]
            self.storage = Storage.detected(self.scheme, x, codes, scales, self.pins.nibble_order)
        if any(role in self.binding for role in BUFFERS):
            zeroed = "its one scale" if self.scheme.per_tensor else "any padding"
            self.conventions.append(f"its buffers arrive dirty but for {zeroed}, which the caller must initialize")

    def _state_global_scale(self) -> None:
        """An amax says nothing of which way a global scale is stored, so the usual one of such kernels serves."""
        multiplies = self.limits.declared.global_scale == "multiply" and "modelopt" in self.scheme.all_dialects
        self.stated = self.recipe if ":" in self.subject else Recipe(self.scheme, "modelopt" if multiplies else "te")
        self.members["GLOBAL_SCALE"] = "divide" if self.stated.global_divides else "multiply"
        self.members["GLOBAL_SCALE_BASIS"] = "the suite's choice, which changes no value"
        formula = "2688/amax" if self.stated.global_divides else "amax/2688"
        self.conventions.append(f"it deals in the tensor's amax, so its global scale is taken to be {formula}")

    @property
    def _layout_is_open(self) -> bool:
        return not (self.pins.layout or "scales" in self.binding)

    def _probe(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        x = self.caller.trial_input(varied("limits", self.scheme, shape, dtype))
        answer = self._trial(x)
        if not self.is_fake:
            storage = self.storage
            if self._layout_is_open:
                storage = storage.refined(self.scheme, x, answer[str(self.parts.scales)])
            with suppress(WrongValues):  # no limit: the trial is kept, and fails as a case
                storage.read(self.recipe, shape, answer[self.parts.codes], answer[str(self.parts.scales)], None)
        elif (values := self.only_array(answer, x.size, "floats")).size != x.size:
            raise BackendError(f"returned the wrong shape: {values.shape}, not {shape}")
        self._keep(x)

    def _refine_layout(self, dtype: np.dtype) -> None:
        if self._layout_is_open:
            with suppress(Exception):  # the suite reports it, on cases of its own
                x = self.caller.trial_input(fit(awkward_input(self.scheme, dtype), self.scheme, self.limits.declared))
                self.storage = self.storage.refined(self.scheme, x, self._trial(x)[str(self.parts.scales)])
                self._keep(x)

    def quantize(self, x: np.ndarray, recipe: str, *, global_scale: np.ndarray | None = None) -> Any:
        with refusing(unless_usual(x)):
            answer = self._call(x, global_scale)
            parts = parts_like(answer, self.first, self.parts)
            if parts.codes not in answer or parts.scales not in answer:
                raise BackendError(f"returned {self.caller.returned}, without the codes and scales of its first call")
            stored = global_scale
            if parts.global_scale:
                stored = answer[parts.global_scale]
            elif self.stated and stored is None:
                stored = self._scale_for(answer[parts.amax] if parts.amax else self._amax(x, None), x)
            return self.storage.read(self.recipe, x.shape, answer[parts.codes], answer[parts.scales], stored)

    def fake(self, x: np.ndarray, recipe: str) -> Any:
        return self.fake_under_scale(x, recipe)

    def fake_under_scale(self, x: np.ndarray, recipe: str, *, global_scale: np.ndarray | None = None) -> Any:
        with refusing(unless_usual(x)):
            values = self.only_array(self._call(x, global_scale), x.size, "floats")
        return values.reshape(x.shape) if values.size == x.size else values
