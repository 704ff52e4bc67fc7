"""A bare encode or decode."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np

from fpsim.codec import decode, encode
from fpsim.golden.cases.casts import seeded_codes, seeded_inputs
from fpsim.harness.core.errors import BackendError, WrongValues
from fpsim.harness.sources.bare.adapter import Adapter, mistyped
from fpsim.harness.sources.bare.binding import CODES, ELEMENT_DTYPE, INPUT, OUTPUT, OUTPUT_DTYPE, Unbound
from fpsim.harness.sources.bare.calling import furthest
from fpsim.harness.sources.bare.forms import BYTES, PERFECT, TYPED, Form, Score, dtype_of, resemblance
from fpsim.harness.sources.declarations import basis
from fpsim.harness.sources.storage import as_bytes, swapped_nibbles
from fpsim.records import packing
from fpsim.records.arguments import CAST_DTYPES

_POLICY = ("format", "rounding", "overflow", "random_bits")
FIRST_SHAPE = (128, 128)
LARGER_DTYPES = ("float32", "bfloat16", "float16", "float64")


class _BareCast(Adapter):
    def bind_options(self) -> None:
        self.format = self.limits.declared.formats[0]
        for option in _POLICY:
            self.binding.setting(option, option, required=False)
        self.bind_settings()

    def _best(self, forms: list[Form], score: Any) -> None:
        scores: dict[Form, Score] = {}
        errors = []
        for self.form in forms:
            try:
                scores[self.form] = score()
            except Unbound:
                raise
            except Exception as error:
                errors.append(error)
            if scores.get(self.form) == PERFECT:
                break
        if not scores:
            raise furthest(errors)
        self.form = max(scores, key=lambda form: scores[form])

    def _forms(self) -> list[Form]:
        packings = (False, True) if self.format.bits == 4 else (False,)
        high_first = self.pins.nibble_order == "high-first"
        return [Form(packed, codes, high_first=high_first) for packed in packings for codes in (BYTES, TYPED)]

    def _handed(self, codes: np.ndarray) -> np.ndarray:
        return self.form.codes_as(packing.pack_nibbles(codes) if self.form.packed else codes, self.format)

    def _find_limits(self, probe: Any, shape: tuple[int, ...], dtype: np.dtype, dtypes: tuple[str, ...]) -> None:
        self.limits.find(probe, shape, dtype, None, dtypes)
        if self.limits.open_alignment:
            try:
                probe(shape[1:], dtype)
            except Exception:
                self.limits.declared = replace(self.limits.declared, ndim=2)
                self.conventions.append("it takes only matrices (detected)")
        if self.form.packed:
            nibble = "high" if self.form.high_first else "low"
            self.conventions.append(f"codes are packed two to a byte, the even one in the {nibble} nibble")


class BareEncoder(_BareCast):
    wrapper = "x", "codes"

    def bind(self) -> None:
        if self.binding.by_name("x", INPUT, required=True):
            self.binding.by_name("codes", f"{OUTPUT}|{CODES}", required=True)
        self.bind_options()
        self.binding.setting("element_dtype", ELEMENT_DTYPE)
        self.binding.by_place("x")
        self.binding.complete()

    def detect(self) -> None:
        self.members = {"encode": self.encode}
        dtypes = [CAST_DTYPES[name] for name in LARGER_DTYPES if name in self.limits.declared.dtypes]
        trials = product(self.limits.first_shapes((1, 1), FIRST_SHAPE), dtypes)
        x = self.caller.settle(partial(self._find_form, *trial) for trial in trials)
        large, infinite = decode(self._trial(x), self.format).flat[:2]
        found = "nonfinite" if not np.isfinite(large) else "saturate" if np.isfinite(infinite) else "saturate-finite"
        self.overflow = "saturate" if "overflow" in self.binding else self.pins.overflow or found
        self._probe(x.shape, x.dtype)
        self.conventions += mistyped("codes", self._raw(x, {}), self.format)
        if "overflow" not in self.binding:
            policy = f"its overflow policy is {self.overflow} ({basis(self.pins.overflow)})"
            self.conventions.append(f"{policy}: {self._meaning()}")
        self._find_limits(self._probe, x.shape, x.dtype, LARGER_DTYPES)

    @np.errstate(over="ignore")
    def _input(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """It starts with the two values that show the overflow policy."""
        large = min(2 * self.format.max, float(ml_dtypes.finfo(dtype).max))  # twice e5m2's is infinite in float16
        values = [large, np.inf, *seeded_inputs(self.format, dtype.name).ravel()[:1021].tolist()]
        return np.resize(values, shape).astype(dtype)

    def _find_form(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        x = self._input(shape, dtype)
        expected = decode(encode(x, self.format), self.format)
        forms = self._forms() if "codes" in self.binding else self._forms()[:1]
        self._best(forms, lambda: resemblance(decode(self._trial(x), self.format), expected))
        if "codes" not in self.binding:
            self.form = replace(self.form, packed=self._raw(x, {}).size < x.size)
        return x

    def _trial(self, x: np.ndarray) -> np.ndarray:
        return self._cast(x, {})

    def _probe(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        x = self._input(shape, dtype)
        with suppress(WrongValues):  # no limit: the trial is kept, and fails as a case
            self._trial(x)
        self.caller.keep(x=x, rounding="nearest-even", overflow=self.overflow)

    def _meaning(self) -> str:
        """A missing clamp is a policy too, so the summary says what it does."""
        # A round number a little past the range: 500 for e4m3fn.
        past = np.array([float(f"{self.format.max * 1.2:.1g}"), np.inf]).astype(np.float32)
        large, infinite = decode(encode(past, self.format, overflow=self.overflow), self.format)
        meaning = f"{past[0]:g} becomes {large:g}, and infinity {infinite:g}".replace("nan", "NaN")
        return meaning + ("; --overflow=saturate makes that a fault" if self.overflow == "nonfinite" else "")

    def _raw(self, x: np.ndarray, options: dict[str, Any]) -> np.ndarray:
        values = self.settings(self.format.name, None, x.shape) | {"overflow": "saturate"} | options
        values |= {"x": x, "format": self.format.name}
        for role, usual in (("rounding", "nearest-even"), ("random_bits", None)):
            if role in self.binding and not self.binding.is_optional(role):
                values.setdefault(role, usual)
        if "element_dtype" in self.binding:
            values["element_dtype"] = dtype_of(self.format)
        if "codes" in self.binding:
            values["codes"] = self._handed(np.full(x.shape, self.format.max_code - 1, np.uint8))
        return self.only_array(self.caller(values, ("codes",)), 0, "an array")

    def _cast(self, x: np.ndarray, options: dict[str, Any]) -> np.ndarray:
        codes = as_bytes(raw := self._raw(x, options), self.format, "codes")
        if self.format.nan_code is None and raw.dtype.name in CAST_DTYPES and raw.shape == x.shape:
            lost = x[np.isnan(raw) & np.isfinite(x)]
            if lost.size:
                raise WrongValues(f"gave NaN for {lost[0]}, and {self.format} has no NaN")
        if self.format.bits == 4 and (self.form.packed or codes.size < x.size):
            if 2 * codes.size != x.size or x.shape[-1] % 2:
                raise BackendError(f"gave {codes.size} bytes for {x.size} elements")
            codes = swapped_nibbles(codes) if self.form.high_first else codes
            return packing.unpack_nibbles(codes.reshape(*x.shape[:-1], x.shape[-1] // 2), x.shape[-1])
        return codes

    def encode(self, x: np.ndarray, format: str, **options: Any) -> np.ndarray:
        if "overflow" not in self.binding and options.pop("overflow", "saturate") != self.overflow:
            raise NotImplementedError(f"overflow policies other than {self.overflow}")
        if any(option not in self.binding for option in options):
            raise NotImplementedError("roundings other than nearest-even")
        return self._cast(x, options)


class BareDecoder(_BareCast):
    wrapper = "codes", "values"

    def bind(self) -> None:
        self.binding.by_name("out", OUTPUT, required=True)
        self.bind_options()
        self.binding.setting("dtype", OUTPUT_DTYPE)
        self.binding.by_place("codes")
        self.binding.complete()

    def detect(self) -> None:
        self.members = {"decode": self.decode}
        shape = self.caller.settle(
            partial(self._find_form, one) for one in self.limits.first_shapes((1, 1), FIRST_SHAPE)
        )
        self._probe(shape)
        if self.form.codes != BYTES:
            self.conventions.append(f"codes are handed over as {self.form.codes} (detected)")
        self._find_limits(self._probe, shape, CAST_DTYPES["float32"], ())

    def _codes(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.resize(seeded_codes(self.format), shape)

    def _find_form(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        expected = np.nan_to_num(decode(codes := self._codes(shape), self.format), posinf=0, neginf=0)
        self._best(self._forms(), lambda: resemblance(self.decode(codes, self.format.name), expected))
        return shape

    def _probe(self, shape: tuple[int, ...], _: Any = None) -> None:
        self.decode(codes := self._codes(shape), self.format.name)
        self.caller.keep(codes=codes)

    def decode(self, codes: np.ndarray, format: str) -> np.ndarray:
        values = self.settings(format, None, codes.shape) | {"format": format, "dtype": CAST_DTYPES["float32"]}
        values |= {"codes": self._handed(codes), "out": np.full(codes.shape, np.nan, np.float32)}
        out = self.only_array(self.caller(values, ("out",)), codes.size, "floats")
        if out.size != codes.size:
            raise BackendError(f"returned the wrong shape: {out.shape}, not {codes.shape}")
        return out.astype(np.float32)
