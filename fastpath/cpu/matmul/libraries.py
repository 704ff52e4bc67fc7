"""What a GEMM library does around a matrix unit's chains: promotion, split-K and float32 block scales."""

import numpy as np

from fastpath.cpu.matmul import outputs
from fastpath.cpu.matmul.chains import Feed, chain, feed
from fpsim.records import Packed, Unit, UnitLike
from fpsim.records.operands import Operand


def refuse_exact(given: UnitLike | None, model: Unit | None) -> None:
    if given is not None and model is None:
        raise NotImplementedError("the fastpath has no exact unit; use fpsim for that, or unit=None for BLAS")


def unit_sums(a: Operand, b: Operand, unit: Unit, fast_accum: bool = False, split_k: int = 1) -> np.ndarray:
    """Without the scales that are constant along K."""
    (m, k), n, block = a.shape, b.shape[0], a.recipe.scheme.block[1]
    (left, left_scales), (right, right_scales) = _fed(a, unit), _fed(b, unit)
    zero = np.broadcast_to(np.float32(0), (m, n))
    total = zero.copy()
    for ks in _parts(k, split_k, unit) if total.size else ():
        if block and a.recipe.scheme.scale_format is None:
            total += promoted(left, right, ks, zero, unit, left_scales[:, None], right_scales, block)
            continue
        part, length = zero.copy(), len(ks) if fast_accum else unit.promote_every or len(ks)
        for start in range(0, len(ks), length):
            part += chain(left, right, ks[start : start + length], zero, unit)
        total += part
    return total


def scaling_order(a: Operand, b: Operand) -> int:
    by_row = any(q.recipe.scheme.block == (1, None) or q.recipe.scheme.global_per_row for q in (a, b))
    return outputs.IN_TURN if by_row else outputs.ALPHA


def _fed(operand: Operand, unit: Unit) -> tuple[Feed, np.ndarray]:
    q = (operand.unpack() if isinstance(operand, Packed) else operand).checked()
    scheme = q.recipe.scheme
    scales = q.scales if scheme.per_tensor else outputs.row_major_scales(q)
    return feed(unit, q.codes, scheme.element, scales, scheme.scale_format, scheme.block[1] or 1), scales


def _parts(k: int, count: int, unit: Unit) -> list[np.ndarray]:
    tiles = [np.arange(start, min(start + unit.split_tile, k)) for start in range(0, k, unit.split_tile)]
    if unit.split_order == "interleaved":
        return [np.concatenate(tiles[part::count]) for part in range(min(count, len(tiles)))]
    share = -(-len(tiles) // count) or 1
    return [np.concatenate(tiles[first : first + share]) for first in range(0, len(tiles), share)]


def promoted(
    a: Feed, b: Feed, ks: np.ndarray, c: np.ndarray, unit: Unit, a_scales: np.ndarray, b_scales: np.ndarray, block: int
) -> np.ndarray:
    """c plus each block's chain times its float32 scales."""
    total, zero = c.copy(), np.zeros(c.shape, np.float32)
    for run in np.split(ks, np.flatnonzero(np.diff(ks // block)) + 1) if len(ks) else ():
        total += chain(a, b, run, zero, unit) * a_scales[..., run[0] // block] * b_scales[..., run[0] // block]
    return total
