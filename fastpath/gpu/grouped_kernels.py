"""The grouped matmul's kernel. Its steps are those of `gemm_kernels`.

An operand is a tuple: its data, the pitch of that, its block scales, their count, its outer scales and their stride.
"""

import triton
import triton.language as tl

from fastpath.gpu.gemm_kernels import accumulated, outer_scale, rounded, summed, times_both
from fastpath.gpu.numerics import operand_value, widen
from fastpath.gpu.runtime import INTERPRETED
from fastpath.gpu.tiles import scale_offsets

NAN_SCALE = tl.constexpr(0xFF)  # in E4M3 and in E8M0


def _on_the_host(count: tl.tensor) -> int:
    return count.handle.data.item()


def _as_it_is(count: tl.tensor) -> tl.tensor:
    return count


# Triton 3.6's interpreter cannot loop up to a tensor under NumPy 2.4.
_loop_count = _on_the_host if INTERPRETED else triton.jit(_as_it_is)


@triton.jit
def _up(size: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    return (size + (MULTIPLE - 1)) // MULTIPLE * MULTIPLE


@triton.jit
def _spans(ends: tl.tensor, experts: tl.tensor, length: tl.tensor, SLOTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each group's start and size, and then those of the rest. Whatever `ends` holds, they lie within `length`."""
    slot = tl.arange(0, SLOTS)
    before = tl.load(ends + slot - 1, (slot > 0) & (slot <= experts), 0)
    start = tl.where(slot <= experts, tl.minimum(tl.maximum(before, 0), length), length)
    stop = tl.where(slot < experts, tl.minimum(tl.load(ends + slot, slot < experts, 0), length), length)
    return start.to(tl.int32), tl.maximum(stop - start, 0).to(tl.int32)


@triton.jit
def _of(values: tl.tensor, expert: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == expert, values, 0))


@triton.jit
def _before(values: tl.tensor, expert: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) < expert, values, 0))


@triton.jit
def _first_scale_row(sizes: tl.tensor, expert: tl.tensor, start: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Where a group's scales begin, in rows of the stored ones."""
    if LAYOUT == "row-groups":
        row = _before(_up(sizes, 128), expert)
    elif LAYOUT == "row-groups-floor":
        row = (start + 127 * expert) // 128 * 128
    else:
        row = _up(start + 127 * expert, 128)
    return row


@triton.jit
def _first_scale_column(sizes: tl.tensor, expert: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    return _before(_up(tl.cdiv(sizes, SIDE.width), 4), expert)


@triton.jit
def _codes(
    operand: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    span: tl.tensor,
    SIDE: tl.constexpr,
    PLAN: tl.constexpr,
    ALONG_K: tl.constexpr,
) -> tl.tensor:
    """One step's bytes or words of each row, with zeros outside the `span` of K."""
    data, pitch = operand[0], operand[1]
    STORED_BITS: tl.constexpr = data.dtype.element_ty.primitive_bitwidth
    BITS: tl.constexpr = 4 if SIDE.element.bits == 4 else 8
    COUNT: tl.constexpr = PLAN.depth * BITS // STORED_BITS
    index, length = step * COUNT + tl.arange(0, COUNT)[None, :], pitch * (128 // STORED_BITS)
    inside = index < length
    if ALONG_K:
        # Counting in whole blocks tells the compiler that the loads can be wide.
        GRAIN: tl.constexpr = PLAN.block if PLAN.block else 1
        STORED: tl.constexpr = GRAIN * BITS // STORED_BITS
        inside &= (index >= span[0] // GRAIN * STORED) & (index < tl.cdiv(span[1], GRAIN) * STORED)
    return tl.load(data + row[:, None] * length + index, inside, 0.0)


@triton.jit
def _scales(
    operand: tl.tensor,
    window: tl.tensor,
    step: tl.tensor,
    span: tl.tensor,
    SIDE: tl.constexpr,
    PLAN: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """One step's scales of each row, as `accumulated` takes them. Those outside the `span` of K read as zeros."""
    if SIDE.width == 0:
        scales = tl.full([1], 1.0, tl.float32)
    else:
        origin, row, first_block, blocks = window
        COUNT: tl.constexpr = PLAN.depth // PLAN.block
        block = step * PLAN.depth // SIDE.width + tl.arange(0, COUNT)[None, :]
        inside = (block >= span[0] // SIDE.width) & (block < tl.cdiv(span[1], SIDE.width))
        offsets = origin + scale_offsets(0, row[:, None], block - first_block, 0, blocks, SIDE.swizzled)
        if LAYOUT == "":
            scales = tl.load(operand[2] + offsets, inside, 0)
        else:  # the host cannot tell whether there are enough
            scales = tl.load(operand[2] + offsets, inside & (offsets < operand[3]), 0)
            scales = tl.where(inside & (offsets >= operand[3]), NAN_SCALE, scales).to(tl.uint8)
        SCALE: tl.constexpr = SIDE.scale
        if PLAN.method == "sums":
            scales = scales.reshape(row.shape[0])
            if SCALE is not None:
                scales = operand_value(scales, SCALE)
        elif PLAN.method == "hardware" and PLAN.block == 16:
            scales = scales.to(tl.float8e4nv, bitcast=True)
    return scales


@triton.jit
def _window(
    matrix: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    group: tl.tensor,
    SIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The matrix of scales that a tile reads: where it starts, the tile's rows in it, its first block and its width."""
    sizes, expert, start, size = group
    HEIGHT: tl.constexpr = SIDE.height if SIDE.height else 1
    WIDTH: tl.constexpr = SIDE.width if SIDE.width else 1
    blocks, first_block = tl.cdiv(k, WIDTH), 0
    if LAYOUT == "":
        origin, row = scale_offsets(matrix, 0, 0, tl.cdiv(rows, HEIGHT), blocks, SIDE.swizzled), row // HEIGHT
    elif LAYOUT == "k-groups":
        origin = _first_scale_column(sizes, expert, SIDE).to(tl.int64) * _up(rows, 128)
        blocks, first_block = tl.cdiv(size, WIDTH), start // WIDTH
    else:
        origin, row = _first_scale_row(sizes, expert, start, LAYOUT).to(tl.int64) * _up(blocks, 4), row - start
    return origin, row, first_block, blocks


@triton.jit
def _outer(operand: tl.tensor, matrix: tl.tensor, row: tl.tensor, rows: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    if operand[4] is None:
        factor = tl.full([], 1.0, tl.float32)
    else:
        factor = outer_scale(operand[4] + matrix * operand[5], row, rows, SIDE)
    return factor


@triton.jit
def _tile(
    a: tl.tensor,
    b: tl.tensor,
    epilogue: tl.tensor,
    group: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    shape: tl.tensor,
    GROUPING: tl.constexpr,
    A_LAYOUT: tl.constexpr,
    B_LAYOUT: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """One expert's results for these rows and columns, all of which lie within the operands."""
    ALONG_K: tl.constexpr = GROUPING == "k"
    m, n, k = shape
    expert = group[1].to(tl.int64)
    a_matrix, b_matrix = expert * (1 if GROUPING == "masked" else 0), expert * (0 if ALONG_K else 1)
    span = (group[2], group[2] + group[3]) if ALONG_K else (0, k)
    a_window = _window(a_matrix, row, m, k, group, A, A_LAYOUT)
    b_window = _window(b_matrix, column, n, k, group, B, B_LAYOUT)

    first = span[0] // PLAN.depth
    steps = tl.maximum(tl.cdiv(span[1], PLAN.depth) - first, 1)
    total = tl.full((PLAN.columns, PLAN.rows) if PLAN.swapped else (PLAN.rows, PLAN.columns), 0.0, tl.float32)
    tl.assume(steps > 0)
    for index in tl.range(_loop_count(steps), num_stages=PLAN.stages):
        step = first + index
        a_codes = _codes(a, a_matrix * m + row, step, span, A, PLAN, ALONG_K)
        b_codes = _codes(b, b_matrix * n + column, step, span, B, PLAN, ALONG_K)
        a_scale = _scales(a, a_window, step, span, A, PLAN, A_LAYOUT)
        b_scale = _scales(b, b_window, step, span, B, PLAN, B_LAYOUT)
        total = accumulated(total, a_codes, b_codes, a_scale, b_scale, A, B, PLAN)

    row, column = row[:, None], column[None, :]
    total = times_both(summed(total, PLAN), _outer(a, a_matrix, row, m, A), _outer(b, b_matrix, column, n, B))
    alpha, parts, bias, bias_stride = epilogue
    if alpha is not None:
        total *= tl.load(alpha + expert * parts + column // (n // parts))
    if ALONG_K:
        total = tl.where(group[3] > 0, total, 0.0)
    if bias is not None:
        total += widen(tl.load(bias + expert * bias_stride + column))
    return total


@triton.jit(do_not_specialize=("m", "k", "experts"))
def grouped_kernel(
    a: tl.tensor,
    b: tl.tensor,
    index: tl.tensor,  # the ends, the experts or the counts
    epilogue: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    experts: tl.tensor,
    GROUPING: tl.constexpr,
    SLOTS: tl.constexpr,  # a power of two above `experts`
    A_LAYOUT: tl.constexpr,  # of scales in groups, or else empty
    B_LAYOUT: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    OUTPUT: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Each program owns a tile of the output up to row `stop`, and computes it up to row `last`; the rest is zero."""
    ROWS: tl.constexpr = PLAN.rows
    across, down = tl.cdiv(n, PLAN.columns), tl.cdiv(m, ROWS)
    band = tl.program_id(0) // across
    column = (tl.program_id(0) % across).to(tl.int64) * PLAN.columns + tl.arange(0, PLAN.columns)
    # Past an edge the last row is read again, and the result is not stored.
    b_row, shape = tl.minimum(column, n - 1), (m, n, k)
    expert, top, stop, last = band // down, band % down * ROWS, m, m
    group, matrix = (0, expert, 0, 0), expert.to(tl.int64)
    if GROUPING == "ends":
        starts, sizes = _spans(index, experts, m, SLOTS)
        tiles = tl.cdiv(sizes, ROWS)
        expert = tl.sum((tl.cumsum(tiles, 0) <= band).to(tl.int32))
        start, size = _of(starts, expert), _of(sizes, expert)
        top, stop, matrix = start + (band - _before(tiles, expert)) * ROWS, start + size, 0
        group, last = (sizes, expert, start, size), tl.where(expert < experts, stop, 0)
    elif GROUPING == "k":
        starts, sizes = _spans(index, experts, k, SLOTS)
        group = (sizes, expert, _of(starts, expert), _of(sizes, expert))
    elif GROUPING == "masked":
        last = tl.minimum(tl.load(index + expert), m)
    row = top.to(tl.int64) + tl.arange(0, ROWS)

    total = tl.full((ROWS, PLAN.columns), 0.0, tl.float32)
    if GROUPING == "rows":
        # A pass for each expert in the tile: just one, if the groups are aligned.
        owner = tl.load(index + row, row < m, -1)
        owner = tl.where((owner >= 0) & (owner < experts), owner, experts).to(tl.int32)
        a_row, expert = tl.minimum(row, m - 1), tl.min(owner)
        while expert < experts:
            own = _tile(a, b, epilogue, (0, expert, 0, 0), a_row, b_row, shape, GROUPING, "", "", A, B, PLAN)
            total = tl.where((owner == expert)[:, None], own, total)
            expert = tl.min(tl.where(owner > expert, owner, experts))
    elif top < last:
        a_row = tl.minimum(row, last - 1)
        own = _tile(a, b, epilogue, group, a_row, b_row, shape, GROUPING, A_LAYOUT, B_LAYOUT, A, B, PLAN)
        total = tl.where((row < last)[:, None], own, 0.0)
    row, column = row[:, None], column[None, :]
    tl.store(out + (matrix * m + row) * n + column, rounded(total, out, OUTPUT), (row < stop) & (column < n))
