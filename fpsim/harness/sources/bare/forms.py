"""The forms in which a function may want codes and scales handed to it, and the search for the right one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np

from fpsim.codec import code_values
from fpsim.harness.core.bits import values_of
from fpsim.harness.sources.bare.arrays import Fp4Pairs
from fpsim.harness.sources.bare.calling import furthest
from fpsim.harness.sources.declarations import Pins, basis, scale_layout_of
from fpsim.harness.sources.storage import Storage, layouts_of, swapped_nibbles
from fpsim.layout import pack
from fpsim.records import Format, Packed, Quantized, Scheme, packing
from fpsim.records.formats import LIBRARY_NAMES
from fpsim.records.layouts import ROW_MAJOR, ScaleLayout

BYTES, TYPED, FLOATS, WORDS = "bytes", "typed arrays", "float32 values", "32-bit words"
IN_GGML_BLOCKS = "codes and scales lie together in ggml's blocks (detected)"
# Loose enough for bfloat16 arithmetic: this only chooses a form, and judges nothing.
ROUGHLY = 2.0**-6

# The tenths of the values that are right but for one factor, and minus that factor's octaves.
Score = tuple[int, int]
PERFECT: Score = (10, 0)


def dtype_of(fmt: Format) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, LIBRARY_NAMES[fmt]))


@dataclass(frozen=True)
class Form:
    """`vectors` gives a lone scale, or one for each row, a single axis. `turned` is for a product's second operand."""

    packed: bool = False
    codes: str = BYTES
    scales: str = BYTES
    layout: ScaleLayout = ROW_MAJOR
    vectors: bool = False
    turned: tuple[str, ...] = ()
    high_first: bool = False

    @property
    def storage(self) -> Storage:
        return Storage(self.packed, self.layout, self.high_first)

    @property
    def declaration(self) -> str:
        """The LAYOUT under which the suite sends what `parts` takes."""
        return self.storage.declaration if self.packed or self.layout != ROW_MAJOR else "unpacked"

    def sent(self, q: Quantized) -> Quantized | Packed:
        """As the suite would send it."""
        return (
            q if self.declaration == "unpacked" else pack(q, layout=scale_layout_of(self.layout.name, q.recipe.scheme))
        )

    def parts(self, q: Quantized | Packed) -> tuple[np.ndarray, np.ndarray]:
        scheme = q.recipe.scheme
        if isinstance(q, Quantized):
            return self.codes_as(q.codes, scheme.element), self.scales_as(q.scales, scheme)
        data = q.data
        if scheme.element.bits == 4 and not self.packed:
            data = packing.unpack_nibbles(data, q.shape[-1])
        scales = q.layout.view(q.scales, scheme.scales_shape(q.shape))
        return self.codes_as(data, scheme.element), self.scales_as(scales, scheme, q.layout)

    def codes_as(self, data: np.ndarray, fmt: Format) -> np.ndarray:
        pairs = self.packed and fmt.bits == 4
        if pairs and self.high_first:
            data = swapped_nibbles(data)
        if self.codes == WORDS:
            return np.ascontiguousarray(data).view(np.uint32)
        return data.view(Fp4Pairs) if pairs and self.codes == TYPED else _typed(data, fmt, self.codes)

    def scales_as(self, scales: np.ndarray, scheme: Scheme, layout: ScaleLayout = ROW_MAJOR) -> np.ndarray:
        if scheme.scale_format and scales.dtype == np.uint8:
            scales = _typed(scales, scheme.scale_format, self.scales)
        return scales.reshape(-1) if self.vectors and None in scheme.block and layout == ROW_MAJOR else scales

    def scalar(self, value: Any) -> np.ndarray:
        value = np.asarray(value, np.float32)
        return value.reshape(1) if self.vectors and not value.ndim else value

    def conventions(self, scheme: Scheme, pins: Pins) -> list[str]:
        lines = storage_conventions(self.storage, pins)
        if (self.codes, self.scales) != (BYTES, BYTES):
            scales = f", and scales as {self.scales}" if scheme.scale_format else ""
            lines.append(f"codes are handed over as {self.codes}{scales} (detected)")
        return lines


def _typed(codes: np.ndarray, fmt: Format, form: str) -> np.ndarray:
    if form == FLOATS:
        return code_values(fmt)[codes]
    return codes.view(dtype_of(fmt)) if form == TYPED else codes


def storage_conventions(storage: Storage, pins: Pins, *, by_strides: bool = False) -> list[str]:
    """A layout that is told `by_strides` misleads no reader who obeys them."""
    lines = storage.conventions(pins.layout, pins.nibble_order)
    if storage.layout != ROW_MAJOR and not (pins.layout or by_strides):
        row_major = "packed" if storage.packed else "unpacked"
        lines[0] += f": a reader of plain scales would misplace them, and --layout={row_major} makes that a fault"
    return lines


def global_convention(divides: bool, pinned: object) -> str:
    way, sign, other = ("divides", "/", "multiply") if divides else ("multiplies", "*", "divide")
    meaning = (
        "" if pinned else f": a value is code * scale {sign} global scale; --global-scale={other} makes that a fault"
    )
    return f"the global scale {way} ({basis(pinned)}){meaning}"


def forms_of(scheme: Scheme, pins: Pins) -> list[Form]:
    """The likeliest first, all with the scales in one layout."""
    packings = [False] if scheme.element.bits != 4 else [pins.layout != "unpacked"] if pins.layout else [True, False]
    layout = scale_layout_of(pins.layout or "", scheme)
    return [
        Form(packed, codes, scales, layout, vectors, high_first=pins.nibble_order == "high-first")
        for vectors in ([False, True] if scheme.two_level or None in scheme.block else [False])
        for codes, packed in product((BYTES, TYPED, FLOATS, WORDS), packings)
        for scales in ((BYTES, TYPED, FLOATS) if scheme.scale_format else (BYTES,))
        if not (packed and codes == FLOATS)
    ]


@np.errstate(all="ignore")
def resemblance(got: np.ndarray, expected: np.ndarray, tolerance: float = ROUGHLY) -> Score:
    """A wrong factor counts for little, so that a function with a bug in its scaling still shows its form."""
    ratios = (values_of(got) / values_of(expected))[np.asarray(expected != 0)]
    factor = np.median(np.nan_to_num(ratios))
    if not 0 < factor < np.finfo(np.float64).max:
        return 0, 0
    return round(10 * np.mean(np.abs(ratios / factor - 1) <= tolerance)), -round(abs(np.log2(factor)))


def best_form(
    forms: list[Form], scheme: Scheme, pins: Pins, score: Callable[[Form, str], Score], enough: Score = PERFECT
) -> Form:
    """`score(form, data)` calls the function, on data that is "varied", "level" or "awkward".

    Level data has the same scale in every block, and so shows the dtypes whatever the layout. Awkward data has a
    shape that tells apart the layouts that differ only in their padding.
    """
    errors: list[Exception] = []

    def best(candidates: Iterable[Form], data: str) -> tuple[Form | None, Score]:
        scores = {}
        for form in candidates:
            try:
                scores[form] = score(form, data)
            except Exception as error:
                errors.append(error)
            if scores.get(form, (0, 0)) >= enough and scores[form][1] == 0:
                return form, scores[form]
        return max(scores.items(), key=lambda item: item[1], default=(None, (0, 0)))

    if (first := best(forms[:1], "varied"))[1][0] >= enough[0] and first[1][1] == 0:
        return forms[0]
    layouts = [] if pins.layout else [layout for layout in layouts_of(scheme) if _is_detected(layout, scheme)]
    form = best(forms, "level")[0] or best((replace(f, layout=one) for one in layouts for f in forms), "level")[0]
    if form is None:
        raise furthest(errors)
    laid_out = [form, *(replace(form, layout=layout) for layout in layouts)]
    other, found = best(laid_out, "varied")
    if other is None or other.layout == ROW_MAJOR or found[0] < enough[0]:
        return form
    refined, found = best([other, *laid_out[1:]], "awkward")
    return refined if refined and found[0] >= enough[0] else other


def _is_detected(layout: ScaleLayout, scheme: Scheme) -> bool:
    """No matmul reads one-byte scales column by column, so a function that does is wrong unless that is pinned."""
    return layout != ROW_MAJOR and not (layout.name == "column-major" and scheme.scale_format)
