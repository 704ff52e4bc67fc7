"""A bare dequantizer, of codes, scales and perhaps a global scale."""

from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np

from fpsim.golden.cases.dequantize import handmade
from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.bare.adapter import Adapter
from fpsim.harness.sources.bare.binding import (
    AMAX,
    BLOCK,
    CODES,
    CODES_DTYPE,
    GLOBAL_SCALE,
    OUTPUT,
    OUTPUT_DTYPE,
    SCALES,
)
from fpsim.harness.sources.bare.calling import refusing, unless_matrix
from fpsim.harness.sources.bare.forms import (
    IN_GGML_BLOCKS,
    Form,
    Score,
    best_form,
    dtype_of,
    forms_of,
    global_convention,
    resemblance,
)
from fpsim.harness.sources.fitting import fit_quantized
from fpsim.harness.sources.storage import awkward_input
from fpsim.quantizer import dequantize
from fpsim.records import Packed, Quantized, get_recipe
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.ggml import SCALES_IN_A_BLOCK, to_ggml

ONE = np.array(1, np.float32)
# A global scale that is 16 times its reciprocal, so that the two cannot be confused.
TELLING_SCALE = np.array(4, np.float32)
SPAN = 6 * 448  # a tensor's amax, under a global scale of 1
OUTPUT_DTYPES = ("float32", "bfloat16", "float16")


def levelled(q: Quantized) -> Quantized:
    return replace(q, scales=np.full_like(q.scales, q.scales.flat[0]))


class BareDequantizer(Adapter):
    wrapper = "codes, scales", "values"

    def bind(self) -> None:
        self.subject = self.limits.declared.recipes[0]
        self.recipe = get_recipe(self.subject)
        self.scheme, binding = self.recipe.scheme, self.binding
        binding.by_name("out", OUTPUT, required=True)
        if self.scheme.two_level and not binding.by_name("global_scale", GLOBAL_SCALE):
            binding.by_name("amax", AMAX)
        binding.by_name("scales", SCALES)
        binding.by_name("codes", CODES, required=True)
        self.bind_settings()
        if None not in self.scheme.block:
            binding.unless_defaulted("block", BLOCK)
        binding.setting("element_dtype", CODES_DTYPE)
        binding.setting("dtype", OUTPUT_DTYPE, required=False)
        binding.by_place("codes")
        binding.by_place("scales", needed=self.scheme.name not in SCALES_IN_A_BLOCK or not binding.parameters)
        if self.scheme.two_level and "amax" not in binding:
            binding.by_place("global_scale")
        binding.complete()

    def detect(self) -> None:
        self.divides = (
            self.recipe.global_divides if ":" in self.subject else self.limits.declared.global_scale == "divide"
        )
        chooses = "dtype" in self.binding or "out" in self.binding
        trials = product(self.limits.first_shapes(self.scheme.block), OUTPUT_DTYPES if chooses else ["float32"])
        shape = self.caller.settle(partial(self._find_form, *trial) for trial in trials)
        returns = self._kept(self._tensor(shape)).dtype.name
        self.conventions = (
            self.form.conventions(self.scheme, self.pins) if "scales" in self.binding else [IN_GGML_BLOCKS]
        )
        if returns in OUTPUT_DTYPES[1:]:
            asked = f" when asked for {self.dtype}" if chooses and returns != self.dtype else ""
            self.conventions.append(f"it gives {returns}{asked}, and is judged to that precision")
        self.members = {"dequantize": self.dequantize, "LAYOUT": self.form.declaration}
        if self.scheme.two_level and ":" not in self.subject:
            self._find_global_convention(shape)
        self.limits.find(self._probe, shape, WIDE_DTYPES["float32"], self.scheme, ())

    def _find_form(self, shape: tuple[int, ...], dtype: str) -> tuple[int, ...]:
        self.dtype = dtype
        self.form = best_form(forms_of(self.scheme, self.pins), self.scheme, self.pins, partial(self._score, shape))
        return shape

    def _tensor(self, shape: tuple[int, ...]) -> Quantized:
        q = replace(handmade("layout", self.scheme, shape), recipe=self.recipe)
        exponents = replace(self.limits.declared, layout=self.form.declaration, multiple_of=(1, 1), whole_blocks=False)
        one = np.ones(shape[:-1], np.float32) if self.scheme.global_per_row else ONE
        return replace(fit_quantized(q, exponents), global_scale=one if self.scheme.two_level else None)

    def _score(self, shape: tuple[int, ...], form: Form, data: str) -> Score:
        self.form = form
        q = self._tensor(awkward_input(self.scheme, ONE.dtype).shape if data == "awkward" else shape)
        q = levelled(q) if data == "level" else q
        return resemblance(self._call(form.sent(q), self.dtype), dequantize(q))

    def _probe(self, shape: tuple[int, ...], _: Any = None) -> None:
        self._kept(self._tensor(shape))

    def _kept(self, q: Quantized) -> np.ndarray:
        values = self._call(self.form.sent(q), self.dtype)
        self.caller.keep(q=q)
        return values

    def _find_global_convention(self, shape: tuple[int, ...]) -> None:
        pinned = self.limits.declared.global_scale
        if not pinned and "amax" not in self.binding:
            q = self._tensor(shape)
            scaled = self._kept(replace(q, global_scale=np.asarray(q.global_scale) * TELLING_SCALE))
            self.divides = resemblance(scaled * TELLING_SCALE, self._kept(q)) == (10, 0)
        self.members["GLOBAL_SCALE"] = "divide" if self.divides else "multiply"
        if "amax" not in self.binding:
            self.conventions.append(global_convention(self.divides, pinned))

    def _call(self, q: Quantized | Packed, dtype: str) -> np.ndarray:
        values = self.settings(self.subject, self.scheme, q.shape) | {"dtype": WIDE_DTYPES[dtype]}
        values["codes"], values["scales"] = self.form.parts(q) if "scales" in self.binding else (to_ggml(q), None)
        if "element_dtype" in self.binding:
            values["element_dtype"] = dtype_of(self.scheme.element)
        if "out" in self.binding:
            values["out"] = np.full(q.shape, np.nan, WIDE_DTYPES[dtype])
        if q.global_scale is not None:
            values["global_scale"] = self.scalar("global_scale", scale := self.form.scalar(q.global_scale))
            if "amax" in self.binding:
                values["amax"] = self.scalar(
                    "amax", largest := np.asarray(SPAN / scale if self.divides else SPAN * scale)
                )
                if not np.isfinite(largest).all():
                    raise NotImplementedError("a global scale that no amax gives")
        out = self.only_array(self.caller(values, ("out",)), prod(q.shape), "floats")
        if out.size != prod(q.shape):
            raise BackendError(f"returned the wrong shape: {out.shape}, not {q.shape}")
        return out.reshape(q.shape)

    def dequantize(self, q: Quantized | Packed, dtype: str = "float32") -> np.ndarray:
        """Unless another is asked for, it answers in the dtype that it was found to give."""
        if dtype != "float32" and "dtype" not in self.binding and "out" not in self.binding:
            raise NotImplementedError("a choice of output dtype")
        dtype = self.dtype if dtype == "float32" else dtype
        experts = np.asarray(q.global_scale).ndim and not self.scheme.global_per_row
        with refusing(unless_matrix(q.shape) or (None if dtype == self.dtype else f"{dtype} output")):
            if experts and "amax" in self.binding:
                raise NotImplementedError("a global scale for each expert")
            out = self._call(q, dtype)
        return out.astype(np.float32) if out.dtype == np.float64 else out
