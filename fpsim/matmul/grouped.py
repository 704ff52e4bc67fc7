"""The grouped product of a mixture of experts: a scaled product for each group."""

from typing import Any

import numpy as np

from fpsim.matmul.scaled import Side, exact_product, modelled_product
from fpsim.records import UnitLike
from fpsim.records.groups import check_groups
from fpsim.records.operands import Operand, unpacked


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
    unit: UnitLike = "exact",
) -> np.ndarray:
    """alpha[e] * (a_e @ b_e.T) + bias[e] for each group e, rounded as `scaled_mm` rounds. Rows in no group give zeros.

    ends[E], the running totals of rows:    a [M, K] by b [E, N, K] gives [M, N]
    experts[M], each row's expert or -1:    the same
    counts[E], the rows in use:             a [E, M, K] by b [E, N, K] gives [E, M, N]
    ends[E], along K:                       a [M, K] by b [N, K] gives [E, M, N]
    """
    product = check_groups(
        a, b, ends, experts=experts, counts=counts, alpha=alpha, bias=bias, out_dtype=out_dtype, unit=unit
    )
    out, (alphas, biases) = np.zeros(product.shape, product.out_dtype), product.epilogue()
    for expert, place, a_part, b_part in product.groups(unpacked(a), unpacked(b)):
        if not a_part.shape[0]:
            continue
        left, right = Side.of(a_part), Side.of(b_part)
        if product.unit is None:
            out[place] = exact_product(left, right, alphas[expert], biases[expert], out.dtype)
        else:
            out[place] = modelled_product(left, right, alphas[expert], biases[expert], out.dtype, product.unit)
    return out
