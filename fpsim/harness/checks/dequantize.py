"""dequantize: hand-made codes and scales, so that a fault cannot hide behind its twin in quantize."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from fpsim.golden.cases.dequantize import handmade
from fpsim.golden.store import shipped
from fpsim.harness.backend import BackendError, Declarations, Unsupported, View
from fpsim.harness.check import Check, Operation
from fpsim.harness.compare import as_result, differing
from fpsim.harness.diagnosis.dequantize import Mishap, findings
from fpsim.harness.fitting import advice, fit_quantized
from fpsim.harness.laws.products import Product
from fpsim.harness.laws.sample import dialects_of
from fpsim.harness.laws.search import example_count, examples
from fpsim.harness.laws.strategies import quantized_tensors
from fpsim.harness.probes import SEEDED_SHAPES, user_probes
from fpsim.harness.quantizing import Quantizer
from fpsim.layout import pack
from fpsim.quantizer import dequantize, quantize
from fpsim.records import Packed, Quantized, Recipe, Scheme, packing
from fpsim.records.arguments import WIDE_DTYPES

KEPT_ELEMENTS = 1 << 21


@lru_cache(maxsize=8)
def _seeded(scheme: Scheme) -> dict[str, Quantized]:
    shapes = {name: shape for name, shape in SEEDED_SHAPES.items() if len(shape) > scheme.tiled}
    return {f"seeded-{name}": handmade(f"{scheme}/{name}", scheme, shape) for name, shape in shapes.items()}


class Examination:
    def __init__(self, check: Check) -> None:
        self.check, self.declared = check, check.declared
        self.recipe = self._reading()
        self.scheme = self.recipe.scheme
        self.products: list[Product] = []
        self.mishaps: list[Mishap] = []
        self.exact = True
        self.room = KEPT_ELEMENTS
        self.swizzled = self.declared.layout == "swizzled" and self.scheme.scale_format is not None

    def _reading(self) -> Recipe:
        """A backend's own quantize is the witness to what its global scale means."""
        quantizer = Quantizer(self.check.backend, self.check.subject)
        if quantizer.qualified or not quantizer.scheme.two_level:
            return quantizer.recipe
        with suppress(Unsupported, BackendError):
            quantizer.learn_conventions()
            return quantizer.recipe
        if not self.declared.global_scale:
            self.check.result.notes.append("the global scale multiplies (assumed; --global-scale pins it)")
        return dialects_of(quantizer.scheme, self.declared.global_scale == "divide")[0]

    def stored(self, q: Quantized, swizzled: bool) -> Quantized | Packed:
        return q if self.declared.layout == "unpacked" else pack(q, swizzle=swizzled)

    def call(self, q: Quantized, dtype: str = "float32", stored: Quantized | Packed | None = None) -> np.ndarray:
        options = {} if dtype == "float32" else {"dtype": dtype}
        reply = self.check.backend.request("dequantize", (stored or self.stored(q, self.swizzled),), options)
        # A bare function is not asked for a dtype, and is judged in the one it returns.
        own = getattr(reply.value, "dtype", None) if "BARE" in self.declared.constants else None
        out = as_result(reply.value, q.shape, WIDE_DTYPES.get(str(own), WIDE_DTYPES[dtype]))
        if reply.side_effect:
            self.mishaps.append(Mishap("state", f"{reply.side_effect}.", Product(q, out, case=self.case)))
        return out

    def product(self, q: Quantized, dtype: str = "float32") -> Product:
        q = fit_quantized(q, self.declared)
        return Product(q, self.call(q, dtype), self.declared.slack, self.case)

    def _inputs(self) -> Iterator[tuple[str, Quantized, str, np.ndarray | None]]:
        for case in shipped().cases("dequantize", self.scheme):
            q = Quantized(case.inputs["codes"], case.inputs["scales"], case.inputs.get("global_scale"), self.recipe)
            answers = {
                v.options["dtype"]: v.outputs["values"]
                for v in case.variants
                if v.options["recipe"] == self.recipe.name
            }
            for dtype in dict.fromkeys(variant.options["dtype"] for variant in case.variants):
                yield case.id, q, dtype, answers.get(dtype)
        for name, q in _seeded(self.scheme).items():
            yield name, replace(q, recipe=self.recipe), "bfloat16" if name == "seeded-stacked" else "float32", None
        for probe in user_probes(self.check, matrices=True):
            yield probe.name, quantize(probe.x, self.recipe), "float32", None

    def run(self) -> None:
        check = self.check
        for name, q, dtype, expected in self._inputs():
            if self._begin(name):
                with check.attempt(self.case, hint=advice(self.scheme, q.shape)):
                    fitted = fit_quantized(q, self.declared, keep_shape=name.endswith(("ragged", "uneven")))
                    self._judge(self.product(fitted, dtype), expected if fitted is q else None)
        self._same_answer_however_stored()
        if self._begin("law-search"):
            count = example_count(check.settings.examples, len(self.declared.recipes))
            for q in examples(-(-count // 2), quantized_tensors, self.scheme):
                with check.attempt(self.case, hint=advice(self.scheme, q.shape)):
                    self._judge(self.product(replace(q, recipe=self.recipe)))
        check.verdict = "exact" if self.exact else "lawful"
        for finding in findings(check, self.product, self.products, self.mishaps):
            check.report(finding)

    def _begin(self, name: str) -> bool:
        self.case = self.check.case_id(name)
        return self.check.wants(self.case)

    def _judge(self, product: Product, expected: np.ndarray | None = None) -> None:
        users = "/tensors/" in self.case
        expected = dequantize(product.q, product.out.dtype) if expected is None else expected
        unlike = differing(product.out, expected, zeros_intended=users or bool(np.isnan(expected).any()))
        if not unlike.any():
            product.wrong = unlike  # the simulator's own bits, which its tests hold to the law
        elif not self.declared.total:
            unlike &= product.judged & ((product.got != 0) | (product.y != 0))
        self.exact &= not unlike.any()
        if ":" in self.check.subject and unlike.any() and not product.wrong.any():
            sentence = (
                f"The values are lawful, but not the bits of {self.recipe}: the scales are applied in another order."
            )
            self.mishaps.append(Mishap("operation-order", sentence, product, unlike))
        if product.out.size <= self.room or (product.wrong.any() and not any(p.wrong.any() for p in self.products)):
            self.room -= product.out.size
            self.products.append(product)

    def _same_answer_however_stored(self) -> None:
        """Strides, the swizzle and whatever is in its padding must not change the values; nor must earlier calls."""
        height, width = self.scheme.block[0] or 1, self.scheme.block[1] or 32
        made = replace(handmade(f"{self.scheme}/storage", self.scheme, (height + 2, 5 * width)), recipe=self.recipe)
        offered = self.declared.layout == "packed" and self.declared.takes("quantize", "swizzle")
        takes_swizzled = self.swizzled or (offered and self.scheme.scale_format is not None)
        base = None
        for name, fault, sentence in _STORAGE_TRIALS:
            if not self._begin(name) or (fault in ("scale-index", "padding") and not takes_swizzled):
                continue
            with self.check.attempt(self.case, hint=advice(self.scheme, made.shape)):
                base = base or self.product(made)
                stored = self._restored(base.q, name)
                try:
                    out = self.call(base.q, stored=stored)
                except BackendError as error:
                    raise (
                        Unsupported("views, on which it raises") if fault == "stride" and error.refusal else error
                    ) from None
                if (wrong := differing(out, base.out, zeros_intended=True)).any():
                    self.mishaps.append(Mishap(fault, sentence, Product(base.q, out, case=self.case), wrong))

    def _restored(self, q: Quantized, trial: str) -> Quantized | Packed:
        stored = self.stored(q, self.swizzled)
        if trial.startswith("view-"):
            names = ["codes" if isinstance(stored, Quantized) else "data"] + ["scales"] * (stored.scales.ndim > 0)
            views: Any = {name: View(getattr(stored, name), trial.removeprefix("view-")) for name in names}
            return replace(stored, **views)
        if trial == "repeat":
            self.call(replace(q, codes=np.flip(q.codes), scales=np.flip(q.scales)))
            return stored
        swizzled = pack(q, swizzle=True)
        filler = {"swizzled": 0, "padding-7f": 0x7F, "padding-ff": 0xFF}[trial]
        real = packing.swizzle(np.ones_like(q.scales)) == 1
        return replace(swizzled, scales=np.where(real, swizzled.scales, np.uint8(filler)))


_STORAGE_TRIALS = [
    ("repeat", "state", "The same input gives another result the second time."),
    *(
        (f"view-{k}", "stride", f"A {k} view gives other values than its copy: its strides are ignored.")
        for k in View.KINDS[:3]
    ),
    ("swizzled", "scale-index", "Swizzled scales give other values than the same scales in row-major order."),
    *(
        (f"padding-{b}", "padding", "The values change with the padding bytes of the swizzled scales.")
        for b in ("7f", "ff")
    ),
]


def _subjects(declared: Declarations) -> tuple[str, ...]:
    return declared.recipes if "dequantize" in declared.functions else ()


OPERATIONS = [Operation("dequantize", _subjects, lambda check: Examination(check).run())]
