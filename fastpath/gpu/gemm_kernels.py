"""The scaled matmul's kernels. `gemm_plan.Plan` describes their methods."""

import triton
import triton.language as tl

from fastpath.gpu.numerics import INTERPRETED, narrow, operand_value, saturated_code, widen
from fastpath.gpu.tiles import scale_offsets

# Programs go down this many tiles before they move across, so that neighbours share operands in the L2 cache.
GROUP = tl.constexpr(8)


@triton.jit
def _place(m: tl.tensor, n: tl.tensor, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's part of K, and its tile's first row and column."""
    down, across = (m - 1) // PLAN.rows + 1, (n - 1) // PLAN.columns + 1
    part, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    top, within = tile // (GROUP * across) * GROUP, tile % (GROUP * across)
    height = tl.minimum(down - top, GROUP)
    return (
        part,
        (top + within % height).to(tl.int64) * PLAN.rows,
        (within // height).to(tl.int64) * PLAN.columns,
    )


@triton.jit
def _codes(
    data: tl.tensor, row: tl.tensor, pitch: tl.tensor, step: tl.tensor, SIDE: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """One step's bytes or words of each row, with zeros past the end of K. Rows are a multiple of 16 bytes long."""
    STORED_BITS: tl.constexpr = data.dtype.element_ty.primitive_bitwidth
    COUNT: tl.constexpr = PLAN.depth * (4 if SIDE.element.bits == 4 else 8) // STORED_BITS
    index, start, length = tl.arange(0, COUNT)[None, :], step * COUNT, pitch * (128 // STORED_BITS)
    return tl.load(data + row[:, None] * length + index + start, index < length - start, 0.0)


@triton.jit
def _scale_codes(
    scales: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    step: tl.tensor,
    SIDE: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """One step's one-byte scales of each row. Those past the end of K, which may be any bytes, read as zeros."""
    COUNT: tl.constexpr = PLAN.depth // PLAN.block
    block = step * COUNT + tl.arange(0, COUNT)[None, :]
    if SIDE.height > 1:
        row //= SIDE.height
    return tl.load(scales + scale_offsets(0, row[:, None], block, rows, blocks, SIDE.swizzled), block < blocks, 0.0)


@triton.jit
def _wide_scales(
    scales: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    block: tl.tensor,
    SIDE: tl.constexpr,
    COUNT: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """One block's float32 scales for COUNT rows from `first`: just one, if those rows share it."""
    row = first + tl.arange(0, 1 if SIDE.height % COUNT == 0 else COUNT)
    if SIDE.width > PLAN.block:
        block, blocks = block // (SIDE.width // PLAN.block), tl.cdiv(blocks, SIDE.width // PLAN.block)
    block = tl.full(row.shape, block, block.dtype)
    if SIDE.width == 0:
        values = tl.full([1], 1.0, tl.float32)
    elif SIDE.scale is None:
        values = tl.load(scales + tl.minimum(row, rows - 1) // SIDE.height * blocks + block, block < blocks, 0.0)
    else:
        values = tl.load(scales + block.to(tl.int64) * (tl.cdiv(rows, COUNT) * COUNT) + row, block < blocks, 0.0)
    return values


@triton.jit(do_not_specialize=("rows", "blocks"))
def widen_scales_kernel(
    scales: tl.tensor,
    wide: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """One-byte scales as float32 [blocks, rows], the rows padded to whole tiles: the order that a step reads."""
    SCALE: tl.constexpr = SIDE.scale
    down = tl.cdiv(rows, ROWS)
    row = (tl.program_id(0) % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    block = (tl.program_id(0) // down).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[None, :]
    offsets = scale_offsets(0, row // SIDE.height, block, rows, blocks, SIDE.swizzled)
    stored = tl.load(scales + offsets, (row < rows) & (block < blocks), 0)
    tl.store(wide + block * (down * ROWS) + row, operand_value(stored, SCALE), block < blocks)


@triton.jit
def _decoded(codes: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """Elements in float16, which holds every value of every element format."""
    ELEMENT: tl.constexpr = SIDE.element
    if ELEMENT.bits == 4:
        codes = tl.join(codes, codes >> 4).reshape(codes.shape[0], 2 * codes.shape[1])
    return operand_value(codes, ELEMENT).to(tl.float16)


@triton.jit
def _times(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The interpreter has no bfloat16 arithmetic."""
    return narrow(widen(x) * widen(y), x.dtype) if INTERPRETED else x * y


@triton.jit
def _scaled_elements(words: tl.tensor, stored: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """Exactly element times scale: in float16 for NVFP4; for MX in bfloat16 and over 4, so that none overflows.

    The eight codes of a word come out in another order, which is the same for both operands.
    """
    SCALE: tl.constexpr = SIDE.scale
    MX: tl.constexpr = SCALE.mantissa_bits == 0
    DTYPE: tl.constexpr = tl.bfloat16 if MX else tl.float16
    ROWS: tl.constexpr = stored.shape[0]
    BLOCKS: tl.constexpr = stored.shape[1]
    DEPTH: tl.constexpr = 8 * words.shape[1]
    words = words.to(tl.uint32, bitcast=True)
    words = tl.join(tl.join(words, words << 4), tl.join(words << 8, words << 12))
    # The top code of each half, spread over a 16-bit float's fields, reads too small by the difference in bias.
    pairs = (words & 0x80008000) | ((words & 0x70007000) >> (6 if MX else 3))
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)
    elements = _times(halves, narrow(tl.full([], 2.0**124 if MX else 2.0**14, tl.float32), DTYPE))
    scale = narrow(operand_value(stored, SCALE), DTYPE)
    return _times(elements.reshape(ROWS, BLOCKS, DEPTH // BLOCKS), scale[:, :, None]).reshape(ROWS, DEPTH)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if INTERPRETED and a.dtype.is_bf16():
        a, b = widen(a), widen(b)
    return tl.dot(b, a.T, total) if PLAN.swapped else tl.dot(a, b.T, total)


@triton.jit
def accumulated(
    total: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """`total` after one step. Under "sums" a row's scale is a float32; else its scales are codes, or there are none."""
    A_NAME: tl.constexpr = A.element_name
    B_NAME: tl.constexpr = B.element_name
    if PLAN.method == "hardware":
        total = tl.dot_scaled(a, a_scale, A_NAME, b.T, b_scale, B_NAME, total)
    elif PLAN.method == "elements":
        total = _dot(_scaled_elements(a, a_scale, A), _scaled_elements(b, b_scale, B), total, PLAN)
    else:
        if not PLAN.fp8:
            a, b = _decoded(a, A), _decoded(b, B)
        if PLAN.method == "sums":
            scale = b_scale[:, None] * a_scale[None, :] if PLAN.swapped else a_scale[:, None] * b_scale[None, :]
            total = tl.fma(_dot(a, b, None, PLAN), scale, total)
        elif PLAN.promote:
            total = tl.fma(_dot(a, b, None, PLAN), 1.0, total)  # Triton would fold a plain sum back into the dot
        else:
            total = _dot(a, b, total, PLAN)
    return total


@triton.jit
def summed(total: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The sums as [rows, columns], after the last step."""
    if PLAN.method == "elements" and PLAN.block == 32:
        total *= 16.0
    if PLAN.swapped:
        total = total.T
    return total


@triton.jit
def times_both(total: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The smaller first: their product, or the sum times the larger, may leave float32 when the result does not."""
    return total * tl.minimum(first, second, tl.PropagateNan.ALL) * tl.maximum(first, second, tl.PropagateNan.ALL)


@triton.jit
def rounded(total: tl.tensor, out: tl.tensor, OUTPUT: tl.constexpr) -> tl.tensor:
    return narrow(total, out.dtype.element_ty) if OUTPUT is None else saturated_code(total, OUTPUT).to(tl.uint8)


@triton.jit
def outer_scale(scales: tl.tensor, index: tl.tensor, count: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """The factor that is constant along K: a tensor's, a row's or the global scale."""
    if scales is None:
        factor = tl.full([], 1.0, tl.float32)
    else:
        factor = tl.load(scales + tl.minimum(index, count - 1) if SIDE.by_row else scales)
        if SIDE.global_divides:
            factor = tl.div_rn(1.0, factor)
    return factor


@triton.jit
def _finish(
    total: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    epilogue: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUTPUT: tl.constexpr,
) -> None:
    """Scale, add the bias, scale again, round and store."""
    a_outer, b_outer, bias, out_scale, out = epilogue
    if a_outer is not None or b_outer is not None:
        total = times_both(total, outer_scale(a_outer, row, m, A), outer_scale(b_outer, column, n, B))
    if bias is not None:
        total += widen(tl.load(bias + column, column < n))
    if out_scale is not None:
        total *= tl.load(out_scale)
    tl.store(out + row * n + column, rounded(total, out, OUTPUT), (row < m) & (column < n))


@triton.jit(do_not_specialize=("m", "a_pitch", "b_pitch", "steps"))
def gemm_kernel(
    a_data: tl.tensor,
    b_data: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    partials: tl.tensor,  # [parts, m, n] if K is split, and then `sum_parts_kernel` does the epilogue
    epilogue: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    a_pitch: tl.tensor,  # a row's length, in units of 16 bytes
    b_pitch: tl.tensor,
    blocks: tl.tensor,
    steps: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUTPUT: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = PLAN.rows
    COLUMNS: tl.constexpr = PLAN.columns
    part, top, left = _place(m, n, PLAN)
    row, column = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    # Past the edge the last row is read again, and the result is not stored.
    a_row, b_row = tl.minimum(row, m - 1), tl.minimum(column, n - 1)

    total = tl.zeros((COLUMNS, ROWS) if PLAN.swapped else (ROWS, COLUMNS), tl.float32)
    tl.assume(steps > 0)  # a path around the loop makes ptxas 12.8 wait for each wgmma in turn
    for index in tl.range(steps, num_stages=PLAN.stages):
        step = part * steps + index
        a, b = _codes(a_data, a_row, a_pitch, step, A, PLAN), _codes(b_data, b_row, b_pitch, step, B, PLAN)
        a_scale, b_scale = None, None
        if PLAN.method == "hardware" or PLAN.method == "elements":
            a_scale = _scale_codes(a_scales, a_row, m, blocks, step, A, PLAN)
            b_scale = _scale_codes(b_scales, b_row, n, blocks, step, B, PLAN)
        elif PLAN.method == "sums":
            a_scale = _wide_scales(a_scales, top, m, blocks, step, A, ROWS, PLAN)
            b_scale = _wide_scales(b_scales, left, n, blocks, step, B, COLUMNS, PLAN)
        total = accumulated(total, a, b, a_scale, b_scale, A, B, PLAN)

    total = summed(total, PLAN)
    row, column = row[:, None], column[None, :]
    if partials is None:
        _finish(total, row, column, m, n, epilogue, A, B, OUTPUT)
    else:
        tl.store(partials + (part.to(tl.int64) * m + row) * n + column, total, (row < m) & (column < n))


@triton.jit(do_not_specialize=("m", "parts"))
def sum_parts_kernel(
    partials: tl.tensor,
    epilogue: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    parts: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUTPUT: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Adds the parts of a split K in order, so that the result does not depend on which finished first."""
    _, top, left = _place(m, n, PLAN)
    row, column = top + tl.arange(0, PLAN.rows)[:, None], left + tl.arange(0, PLAN.columns)[None, :]
    total = tl.full((PLAN.rows, PLAN.columns), 0.0, tl.float32)
    for part in range(parts):
        total += tl.load(partials + (tl.cast(part, tl.int64) * m + row) * n + column, (row < m) & (column < n))
    _finish(total, row, column, m, n, epilogue, A, B, OUTPUT)
