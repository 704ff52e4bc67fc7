"""A plain float32 scaled_mm in replaceable steps, from which the catalogue makes its wrong ones."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.blocks import spread
from fpsim.codec import code_values
from fpsim.golden.problems import scales_of
from fpsim.matmul.rounding import to_output
from fpsim.records import Packed, Quantized
from fpsim.records.operands import Operand, output_dtype

Step = Callable[..., Any]


@dataclass(frozen=True)
class Kernel:
    """`side` is 0 for a and 1 for b. The outer scales are the tensor, row or global ones, as multipliers."""

    unpack: Step = lambda packed, side: packed.unpack()
    elements: Step = lambda q, side: code_values(q.recipe.scheme.element)[q.codes]
    scales: Step = lambda values, side: values
    multiplier: Step = lambda g, divides: 1 / g if divides else g
    alpha: Step = lambda a, b: a * b
    sums: Step = lambda a, b, split_k: a @ b.T
    epilogue: Step = lambda acc, alpha, bias, dtype: acc * alpha + bias
    output: Step = lambda y, out_scale, dtype: to_output(y * out_scale, dtype)
    store: Step = lambda out, fast_accum: out
    layout: str = "unpacked"

    def backend(self, *recipes: str, **declarations: Any) -> SimpleNamespace:
        return SimpleNamespace(RECIPES=list(recipes), LAYOUT=self.layout, scaled_mm=self.scaled_mm, **declarations)

    def scaled_mm(
        self,
        a: Operand,
        b: Operand,
        *,
        bias: Any = None,
        out_dtype: Any = "float32",
        out_scale: Any = 1,
        fast_accum: bool = False,
        split_k: int = 1,
    ) -> np.ndarray:
        (left, a_outer), (right, b_outer) = self._loaded(a, 0), self._loaded(b, 1)
        bias = np.zeros(len(right), np.float32) if bias is None else bias.astype(np.float32)
        dtype, alpha = output_dtype(out_dtype), self.alpha(a_outer, b_outer.T)
        y = self.epilogue(self.sums(left, right, split_k), alpha, bias, dtype)
        return self.store(self.output(y, out_scale, dtype), fast_accum)

    def _loaded(self, operand: Operand, side: int) -> tuple[np.ndarray, np.ndarray]:
        q: Quantized = self.unpack(operand, side) if isinstance(operand, Packed) else operand
        scheme, elements = q.recipe.scheme, self.elements(q, side)
        scales = np.asarray(self.scales(scales_of(q).astype(np.float32), side), np.float32)
        if scheme.block[1] is None:
            return elements, scales
        outer = 1 if q.global_scale is None else self.multiplier(q.global_scale, q.recipe.global_divides)
        return elements * spread(scales, scheme, q.shape), np.asarray(outer, np.float32)
