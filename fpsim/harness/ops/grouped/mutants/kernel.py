"""A plain float32 grouped_mm in replaceable steps, from which the catalogue makes its wrong ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.blocks import spread
from fpsim.golden.problems import elements_of, scales_of
from fpsim.matmul.rounding import to_output
from fpsim.records import Packed, Quantized
from fpsim.records.groups import ALONG_K, MASKED, GroupedProduct, check_groups
from fpsim.records.operands import Operand

Step = Callable[..., Any]


@dataclass(frozen=True)
class Kernel:
    """Steps get the expert `e`. `span` is its rows or columns, and `scales` hold a value for each element."""

    unpack: Step = lambda packed: packed.unpack()
    spans: Step = lambda product: product.spans()
    weights_of: Step = lambda e, product: e
    scales_of: Step = lambda e: e
    row_scales: Step = lambda scales, span: scales[span]
    column_scales: Step = lambda scales, span: scales[:, span]
    global_scale: Step = lambda scales, e: scales[e]
    alpha: Step = lambda alphas, e, product: alphas[e]
    sums: Step = lambda left, right, rows, span: left @ right.T
    epilogue: Step = lambda sums, alpha, biases, e: sums * alpha + biases[e]
    skips: Step = lambda e, size: False
    buffer: float = 0
    declarations: dict[str, Any] = field(default_factory=dict)

    def backend(self, *recipes: str) -> SimpleNamespace:
        return SimpleNamespace(RECIPES=list(recipes), grouped_mm=self.grouped_mm, **self.declarations)

    def grouped_mm(self, a: Operand, b: Operand, ends: Any = None, **options: Any) -> np.ndarray:
        product = check_groups(a, b, ends, **options)
        a, b = (self.unpack(q) if isinstance(q, Packed) else q for q in (a, b))
        out, (alphas, biases) = np.full(product.shape, self.buffer, np.float32), product.epilogue()
        outer = _multipliers(a, 1) * _multipliers(b, product.experts)
        left, right = _decoded(a), _decoded(b)
        for e, span in enumerate(self.spans(product)):
            if self.skips(e, np.arange(product.k if product.grouping == ALONG_K else product.m)[span].size):
                continue
            sums = self._sums(left, right, e, span, product) * self.global_scale(outer, e)
            out[product.place(e, span)] = self.epilogue(sums, self.alpha(alphas, e, product), biases, e)
        return to_output(out, product.out_dtype)

    def _sums(self, a: Any, b: Any, e: int, span: Any, product: GroupedProduct) -> np.ndarray:
        if product.grouping == ALONG_K:
            left, right = (elements[:, span] * self.column_scales(scales, span) for elements, scales in (a, b))
            return left @ right.T
        elements, scales = (part[e] for part in a) if product.grouping == MASKED else a
        weights = b[0][self.weights_of(e, product)] * b[1][self.scales_of(e)]
        return self.sums(elements[span] * self.row_scales(scales, span), weights, elements * scales, span)


def _decoded(q: Quantized) -> tuple[np.ndarray, np.ndarray]:
    scales = np.broadcast_to(spread(scales_of(q), q.recipe.scheme, q.shape), q.shape)
    return elements_of(q).astype(np.float32), scales.astype(np.float32)


def _multipliers(q: Quantized, count: int) -> np.ndarray:
    scales = np.broadcast_to(np.float32(1) if q.global_scale is None else q.global_scale, count)
    return 1 / scales if q.recipe.global_divides else scales
