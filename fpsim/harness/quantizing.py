"""A backend's quantize function as the laws want it: arrays in, a checked Sample out."""

from typing import Any

import numpy as np

from fpsim.golden.tensors import block_width, filled
from fpsim.harness.backend import Backend, BackendError, Unsupported, View
from fpsim.harness.backend.protocol import Reply
from fpsim.harness.fitting import fit
from fpsim.harness.laws.sample import SPAN, Sample, Violation, dialects_of
from fpsim.layout import pack
from fpsim.quantizer import amax
from fpsim.records import Packed, Quantized, Recipe, get_recipe
from fpsim.records.arguments import WIDE_DTYPES, to_numpy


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
            value = Packed(value.data, value.scales, value.global_scale, recipe, shape, value.swizzled).unpack()
        stand_in = np.float32(1) if scheme.two_level else None
        q = Quantized(value.codes, value.scales, stand_in, recipe).checked()
        if not scheme.two_level:
            return q
        g = to_numpy(1 if value.global_scale is None else value.global_scale).astype(np.float32)
        if g.size != 1 and (len(shape) != 3 or g.shape != shape[:1]):
            raise ValueError(f"a global scale of the wrong shape: {g.shape}")
    except (TypeError, ValueError) as error:
        raise BackendError(f"returned a malformed result: {error}") from error
    return Quantized(q.codes, q.scales, g.reshape(()) if g.size == 1 else g, recipe)


class Quantizer:
    """`recipe` is how results are read: the declared dialect, or one with the backend's conventions."""

    def __init__(self, backend: Backend, subject: str) -> None:
        self.backend, self.declared, self.subject = backend, backend.declared, subject
        self.recipe = get_recipe(subject)
        self.scheme, self.qualified = self.recipe.scheme, ":" in subject
        self.needs_scale = False
        self.convention = ""
        self.side_effects: list[Violation] = []
        self.case = ""

    def __call__(
        self, x: np.ndarray, given: np.ndarray | None = None, *, view: str | None = None, swizzle: bool = False
    ) -> Sample:
        x = fit(x, self.scheme, self.declared)
        if given is None and self.needs_scale:
            given = self.natural_scale(x)
        reply = self._request(View(x, view) if view else x, given, swizzle)
        sample = Sample(x, given, read_result(reply.value, self.recipe, x.shape), self.declared.slack, self.case)
        self._watch(reply, sample, swizzle)
        return sample

    def natural_scale(self, x: np.ndarray) -> np.ndarray:
        """What a caller would give a kernel that computes no global scale of its own."""
        largest, limits = float(amax(x)) or SPAN, np.finfo(np.float32)
        g = SPAN / largest if self.recipe.global_divides else largest / SPAN
        return np.array(np.clip(g, float(limits.smallest_subnormal), float(limits.max)), np.float32)

    def _request(self, x: Any, given: np.ndarray | None, swizzle: bool = False, last_rows: int | None = None) -> Reply:
        options = ({} if given is None else {"global_scale": given}) | ({"swizzle": True} if swizzle else {})
        return self.backend.request("quantize", (x, self.subject), options, last_rows)

    def last_rows(self, x: Any, given: np.ndarray | None, rows: int) -> Any:
        return self._request(x, given, last_rows=rows).value

    def _watch(self, reply: Reply, sample: Sample, swizzle: bool) -> None:
        everywhere = np.ones(sample.x.shape, bool)
        if reply.side_effect:
            self.side_effects.append(Violation("purity", sample, everywhere, detail=reply.side_effect))
        got, layout = reply.value, "swizzled" if swizzle else self.declared.layout
        if layout != "unpacked" and not isinstance(got, Packed):
            raise BackendError(f"returned a Quantized, though its layout is {layout}")
        if not isinstance(got, Packed):
            return
        if layout == "swizzled" and self.scheme.scale_format is not None and not got.swizzled:
            raise BackendError("returned a Packed that is not marked as swizzled, though its layout is swizzled")
        if not (got.swizzled or sample.x.shape[-1] % 2):
            return
        stand_in = np.float32(1) if self.scheme.two_level else None
        clean = pack(Quantized(sample.q.codes, sample.q.scales, stand_in, self.recipe), swizzle=got.swizzled)
        for name, raw, due in (
            ("rows of packed codes", got.data, clean.data),
            ("swizzled scales", got.scales, clean.scales),
        ):
            raw, due = (np.frombuffer(to_numpy(array).tobytes(), np.uint8) for array in (raw, due))
            if raw.size == due.size and (dirty := np.flatnonzero(raw != due)).size:
                detail = f"The padding of the {name} is not zero: byte {dirty[0]} is 0x{raw[dirty[0]]:02x}"
                self.side_effects.append(Violation("padding", sample, everywhere, detail=detail))

    def learn_conventions(self) -> None:
        """Whether the backend computes a global scale, and whether that multiplies or divides."""
        if self.scheme.two_level:
            divides, basis = self._global_convention()
            if not self.qualified:
                self.recipe = dialects_of(self.scheme, divides)[0]
                self.convention = f"the global scale {'divides' if divides else 'multiplies'} ({basis})"
        elif "rocm224" in self.scheme.dialects and not self.qualified:
            sample = self(self._probe(448))
            if np.abs(sample.s - 2).max() <= 2 * sample.w:
                self.recipe = Recipe(self.scheme, "rocm224")

    def _probe(self, largest: float) -> np.ndarray:
        dtype = next((d for name, d in WIDE_DTYPES.items() if name in self.declared.dtypes), WIDE_DTYPES["float32"])
        return filled("conventions", [largest], block_width(self.scheme)).astype(dtype)

    def _global_convention(self) -> tuple[bool, str]:
        pinned = self.declared.global_scale
        try:
            small = self(self._probe(12))
        except Unsupported:
            self.needs_scale = True
        if pinned or self.qualified:
            return pinned == "divide", "declared"
        if not self.needs_scale:
            before, after = small.q.global_scale, self(self._probe(192)).q.global_scale
            assert before is not None and after is not None
            if after > before or after < before:
                return bool(after < before), "detected"
            return False, "assumed: it does not follow the input; --global-scale pins it"
        # Under a given 8, a block of 12 has scale 1/4 if that multiplies, and 16 if it divides.
        divides = bool(self(self._probe(12), np.array(8, np.float32)).s.flat[0] > 4)
        return divides, "assumed: inverting it throughout would look the same; --global-scale pins it"
