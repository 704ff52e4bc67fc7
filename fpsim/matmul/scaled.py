"""The scaled matrix product."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.matmul import units
from fpsim.matmul.exact import EVERY_PAIR, Sliced, exact_sums, slice_bits
from fpsim.matmul.rounding import fused_multiply_add, lead, to_output
from fpsim.matmul.rows import Rows
from fpsim.records import Unit, UnitLike
from fpsim.records.arguments import to_numpy
from fpsim.records.operands import Operand, check_product, unpacked

ONE = np.float32(1)
# Rows and columns of a tile of the output. A hardware model's tile of products stays in cache.
MODEL_TILE, EXACT_TILE = 64, 768
# The float64 values that one operand's slices may take up.
SLICE_BUDGET = 1 << 23


@np.errstate(all="ignore")
def scaled_mm(
    a: Operand,
    b: Operand,
    *,
    bias: Any = None,
    out_dtype: Any = "float32",
    out_scale: Any = None,
    unit: UnitLike = "exact",
    fast_accum: bool = False,
    split_k: int = 1,
) -> np.ndarray:
    """out_scale * (a @ b.T + bias), for quantized a [M, K] and b [N, K].

    With unit="exact" that is the true value, rounded once. Any other unit gives the bits of that hardware under its
    GEMM library, where `fast_accum` and `split_k` change the order of the sum.
    """
    product = check_product(
        a, b, bias=bias, out_dtype=out_dtype, out_scale=out_scale, unit=unit, fast_accum=fast_accum, split_k=split_k
    )
    left, right = Side.of(a), Side.of(b)
    addend = np.zeros(product.n, np.float32) if bias is None else to_numpy(product.bias).astype(np.float32)
    gain = ONE if out_scale is None else np.float32(to_numpy(product.out_scale).item())
    alpha, dtype = np.ones(product.n, np.float32), product.out_dtype
    if product.unit is None:
        return exact_product(left, right, alpha, addend, dtype, gain)
    return modelled_product(left, right, alpha, addend, dtype, product.unit, gain, product.fast_accum, product.split_k)


@dataclass(frozen=True)
class Side:
    """An operand, with the scales that are constant along K set apart."""

    rows: Rows
    factor: np.ndarray  # float32, one a row: the tensor, row or multiplying global scale
    divisor: np.float32  # the global scale of a dialect that divides by it
    by_row: bool

    @classmethod
    def of(cls, operand: Operand) -> "Side":
        q = unpacked(operand)
        scheme, count = q.recipe.scheme, q.shape[0]
        height, width = scheme.block
        scales = q.scales.reshape(-1, 1) if width is None else q.scales
        scales = scales[np.arange(count) // (height or count or 1)]
        if width is None:
            factor = scales[:, 0]
            return cls(Rows(q.codes, scheme.element), factor, ONE, by_row=not scheme.per_tensor)
        rows = Rows(q.codes, scheme.element, scales, scheme.scale_format, width)
        if scheme.global_per_row:  # kernels take a divisor's float32 reciprocal
            by_row = np.asarray(q.global_scale)
            return cls(rows, ONE / by_row if q.recipe.global_divides else by_row, ONE, by_row=True)
        g = ONE if q.global_scale is None else np.float32(q.global_scale)
        multiplier, divisor = (ONE, g) if q.recipe.global_divides else (g, ONE)
        return cls(rows, np.full(count, multiplier), divisor, by_row=False)


def _tiles(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def exact_product(
    a: Side, b: Side, alpha: np.ndarray, bias: np.ndarray, dtype: np.dtype, gain: np.float32 = ONE
) -> np.ndarray:
    """gain * (alpha * a @ b.T + bias), rounded once. There is an alpha and a bias for each row of b."""
    out = np.empty((len(a.factor), len(b.factor)), dtype)
    divisor = float(a.divisor) * float(b.divisor)
    across = _exact_tile(b.rows)
    for i in _tiles(out.shape[0], _exact_tile(a.rows)):
        left = Sliced(a.rows[i].values(), a.factor[i])
        for j in _tiles(out.shape[1], across):
            right = Sliced(b.rows[j].values(), b.factor[j])
            out[i, j] = exact_sums(left, right, EVERY_PAIR, bias[j], dtype, divisor, float(gain), alpha[j])
    return out


def _exact_tile(rows: Rows) -> int:
    """As many rows as fit the budget, given how many slices the spread of the scales may call for."""
    span = rows.format.max_exponent - rows.format.min_exponent + 8
    if rows.scales is not None and rows.scales.size:
        exponents = lead(rows.scales) if rows.scale_format is None else rows.scales >> rows.scale_format.mantissa_bits
        span += int(np.ptp(exponents, axis=1).max()) + 24 * (rows.scale_format is None)
    slices = -(-span // slice_bits(rows.k))
    return max(1, min(EXACT_TILE, SLICE_BUDGET // (slices * rows.k + 1), 2 * EXACT_TILE // slices))


def modelled_product(
    a: Side,
    b: Side,
    alpha: np.ndarray,
    bias: np.ndarray,
    dtype: np.dtype,
    unit: Unit,
    gain: np.float32 = ONE,
    fast_accum: bool = False,
    split_k: int = 1,
) -> np.ndarray:
    """The same as `unit` computes it. alpha joins b's scale, in float32."""
    out, parts = np.empty((len(a.factor), len(b.factor)), dtype), units.split(a.rows.k, split_k, unit)
    promote_every = None if fast_accum else unit.promote_every
    for i in _tiles(out.shape[0], MODEL_TILE):
        for j in _tiles(out.shape[1], MODEL_TILE):
            left, right, zero = a.rows[i, None], b.rows[None, j], np.zeros(out[i, j].shape, np.float32)
            acc = sum((units.accumulate(left, right, ks, zero, unit, promote_every) for ks in parts), zero)
            scale_a, scale_b = a.factor[i, None] / a.divisor, b.factor[j] / b.divisor * alpha[j]
            if a.by_row or b.by_row:
                y = (acc * scale_a) * scale_b + bias[j]  # as in PyTorch's CUTLASS kernel
            else:
                y = fused_multiply_add(acc, scale_a * scale_b, bias[j])  # as in cuBLAS
            out[i, j] = to_output(y * gain, dtype)
    return out
