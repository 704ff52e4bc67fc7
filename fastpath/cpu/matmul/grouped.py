"""grouped_mm on the CPU. No more than one expert is held decoded on each thread."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import numpy as np

from fastpath.cpu import pool
from fastpath.cpu.matmul import blas, outputs, panels
from fastpath.cpu.matmul.libraries import refuse_exact, scaling_order, unit_sums
from fastpath.cpu.matmul.panels import Matrix
from fastpath.dispatch import compilable, elements
from fastpath.layouts import readable
from fpsim.records import Quantized, UnitLike
from fpsim.records.arguments import is_torch, to_numpy, to_torch
from fpsim.records.groups import ALONG_K, MASKED, GroupedProduct, check_groups, matrix_of
from fpsim.records.operands import Operand, unpacked
from fpsim.records.packing import unpack_nibbles

# With more rows than this in a group, BLAS repays its copy of the weights.
MOST_ROWS = 512
# Each run of columns decodes the group's rows anew.
LEAST_RUN = 64
# Decoding a weight takes about as long as multiplying it by so many rows.
ROWS_PER_DECODE = 8
ONE = np.float32(1)


@compilable
@np.errstate(all="ignore")
def grouped_mm(
    a: Operand,
    b: Operand,
    ends: Any = None,
    *,
    experts: Any = None,
    counts: Any = None,
    alpha: Any = None,
    bias: Any = None,
    out_dtype: Any = "float32",
    unit: UnitLike | None = None,
) -> Any:
    """`fpsim.grouped_mm`. With no `unit` the sums are in float32."""
    product = check_groups(
        a, b, ends, experts=experts, counts=counts, alpha=alpha, bias=bias, out_dtype=out_dtype, unit=unit
    )
    refuse_exact(unit, product.unit)
    as_torch = any(is_torch(elements(q)) for q in (a, b))
    a, b = _on_host(a), _on_host(b)
    factors = outputs.row_factors(a), outputs.row_factors(b)
    a, b = (q if q.global_scale is None else replace(q, global_scale=np.ones((), np.float32)) for q in (a, b))
    result = _Result(product, np.zeros(product.shape, product.out_dtype), *factors, *product.epilogue())
    if product.unit is not None:
        spans, order = product.spans(), scaling_order(a, b)
        for expert, _, left, right in product.groups(unpacked(a), unpacked(b)):
            result.store(expert, spans[expert], slice(None), unit_sums(left, right, product.unit), order)
    elif product.grouping == ALONG_K:
        a_values, b_values = blas.block_values(a, b)
        for expert, span in enumerate(product.spans()):
            result.store(expert, span, slice(None), blas.product(a_values[:, span], b_values[:, span]))
    elif result.out.size:
        _by_panels(a, b, result)
    return to_torch(result.out) if as_torch else result.out


@dataclass(frozen=True)
class _Result:
    """The output, and what follows the sums: a factor for each row of a and of b, and [experts, n] of the rest."""

    product: GroupedProduct
    out: np.ndarray
    a_factors: np.ndarray
    b_factors: np.ndarray
    alpha: np.ndarray
    bias: np.ndarray

    def store(self, expert: int, span: Any, columns: slice, sums: np.ndarray, order: int = outputs.WIDE) -> None:
        product, place = self.product, self.product.place(expert, span)
        if product.grouping == ALONG_K:
            rows, across = self.a_factors, self.b_factors
        else:
            rows, across = self.a_factors[place], self.b_factors[expert]
        across = across[columns].astype(np.float64 if order == outputs.WIDE else np.float32)
        across = (across * self.alpha[expert, columns]).astype(np.float64)
        outputs.finish_rows(sums, rows, across, self.bias[expert, columns].copy(), ONE, order, 0, len(sums))
        narrow = outputs.narrowed(sums, product.out_dtype, hardware_nan=product.unit is not None)
        self.out[..., columns][place] = narrow


def _on_host(q: Operand) -> Operand:
    """In NumPy arrays, with scales that are row-major or else swizzled in one run for each matrix."""
    q = readable(replace(q, scales=to_numpy(q.scales)))
    if isinstance(q, Quantized):
        return replace(q, codes=to_numpy(q.codes))
    return replace(
        q, data=to_numpy(q.data), scales=q.scales.reshape(q.layout.shape(q.recipe.scheme.scales_shape(q.shape)))
    )


def _expert(q: Operand, expert: int) -> Operand:
    if isinstance(q, Quantized):
        return matrix_of(q, expert)
    scales = q.scales if q.recipe.scheme.per_tensor else q.scales[expert]
    return replace(q, data=q.data[expert], scales=scales, shape=q.shape[1:])


def _by_panels(a: Operand, b: Operand, result: _Result) -> None:
    """Threads take runs of one expert's columns, of about equal cost. An expert with no rows is never read."""
    product, spans = result.product, result.product.spans()
    sizes = [span.stop - span.start if isinstance(span, slice) else span.size for span in spans]
    costs = {expert: size + ROWS_PER_DECODE for expert, size in enumerate(sizes) if size}
    if not costs:
        return
    threads, n = pool.get_num_threads(), product.n
    share = sum(costs.values()) / (threads * pool.PIECES_PER_THREAD if threads > 1 else 1)
    widths = {expert: max(ceil(n / ceil(cost / share)), LEAST_RUN) for expert, cost in costs.items()}
    runs = [(expert, slice(left, left + width)) for expert, width in widths.items() for left in range(0, n, width)]
    tokens = None if product.grouping == MASKED else Matrix.of(a)

    @np.errstate(all="ignore")
    def work(start: int, stop: int) -> None:
        for expert, columns in runs[start:stop]:
            left = (tokens or Matrix.of(_expert(a, expert))).rows(spans[expert])
            result.store(expert, spans[expert], columns, _sums(left, Matrix.of(_expert(b, expert)).rows(columns)))

    blas.on_our_threads(work, len(runs), sum(costs.values()) * n * product.k)


def _sums(a: Matrix, b: Matrix) -> np.ndarray:
    if 1 in (a.recipe.scheme.block[1], b.recipe.scheme.block[1]):  # blocks down columns, which no kernel walks
        return _wide(a) @ _wide(b).T
    rows, (a_is_safe, b_is_safe) = a.values(), (blas.has_safe_scales(q.recipe.scheme, q.scales) for q in (a, b))
    if a_is_safe or blas.is_safe(rows):
        if b_is_safe and len(rows) <= MOST_ROWS:
            return panels.product(rows, b)
        weights = b.values()
        if b_is_safe or blas.is_safe(weights):
            return rows @ weights.T
    return _wide(a) @ _wide(b).T


def _wide(q: Matrix) -> np.ndarray:
    scheme, codes = q.recipe.scheme, unpack_nibbles(q.data, q.k) if q.nibbles else q.data
    return blas.wide_values(codes, scheme.element, q.scales, scheme.scale_format, scheme.block[1] or q.k or 1)
