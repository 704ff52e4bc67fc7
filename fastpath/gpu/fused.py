"""A norm or an activation and the quantizer in one kernel, which holds the producer's output in registers."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from fastpath.dispatch import compilable
from fastpath.fusing import is_row_by_row, output_shape
from fastpath.gpu.constant import Constant
from fastpath.gpu.dialects import mx_carry, rule_for
from fastpath.gpu.numerics import narrow, widen
from fastpath.gpu.quantizer import load_tile, quantize_into, store_quantized, write_quantized
from fastpath.gpu.runtime import launch, target_of
from fastpath.gpu.tiles import COUNTS, LONGEST_ROW, Tile, Tiling, locate, stacked, strides, tiling, within
from fastpath.gpu.transfer import Place
from fpsim.records import SCHEMES, Packed, Recipe, RecipeLike, get_recipe
from fpsim.records.layouts import ROW_MAJOR, ScaleLayout
from fpsim.records.producers import Producer, ProducerLike, get_producer

_BY_ROW = SCHEMES["fp8-e4m3fn-row"]


@dataclass(frozen=True)
class Formula(Constant):
    """What a kernel knows of a producer at compile time."""

    kind: str
    offset: float
    limit: float | None
    alpha: float
    interleaved: bool


@triton.jit
def _store_tile(corner: tl.tensor, values: tl.tensor, stride: tl.tensor, inside: tl.tensor, TILE: tl.constexpr) -> None:
    row, column = tl.arange(0, TILE.rows)[:, None], tl.arange(0, TILE.columns)[None, :]
    tl.store(corner + row.to(tl.int64) * stride + column, values.reshape(TILE.rows, TILE.columns), inside)


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, FORMULA: tl.constexpr) -> tl.tensor:
    if FORMULA.limit is not None:  # by comparisons, which keep NaN
        gate = tl.where(gate > FORMULA.limit, FORMULA.limit, gate)
        up = tl.where(up > FORMULA.limit, FORMULA.limit, tl.where(up < -FORMULA.limit, -FORMULA.limit, up))
    if FORMULA.offset != 0:
        up += FORMULA.offset
    return gate / (1 + tl.exp(gate * -FORMULA.alpha)) * up


@triton.jit(do_not_specialize=(*COUNTS, "carry"))
def fused_kernel(
    x: tl.tensor,
    residual: tl.tensor,  # contiguous, as `summed` and `y` are; or None
    summed: tl.tensor,
    weight: tl.tensor,
    squares: tl.tensor,  # each row's sum; None where a tile holds whole rows
    partial_squares: tl.tensor,  # if not None, the kernel only writes each tile's sums here
    y: tl.tensor,  # if not None, the kernel only writes the producer's output here
    given: tl.tensor,
    global_scale: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    row_bytes: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    scale_rows: tl.tensor,
    scale_columns: tl.tensor,
    carry: tl.tensor,
    FORMULA: tl.constexpr,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    PER_EXPERT: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    matrix, tile_row, tile_column = locate(down, across)
    top, left = tile_row * TILE.rows, tile_column * TILE.columns
    rows_left, columns_left, first = rows - top, columns - left, (matrix * rows + top) * columns + left
    in_rows = within(tl.arange(0, TILE.rows)[:, None], top, rows)
    inside = in_rows & within(tl.arange(0, TILE.columns)[None, :], left, columns)
    STEP: tl.constexpr = 2 if FORMULA.interleaved else 1
    corner = x + (matrix * matrix_stride + top * row_stride + left * STEP * column_stride)
    values = widen(load_tile(corner, row_stride, STEP * column_stride, rows_left, columns_left, TILE))

    if FORMULA.kind == "gate":
        corner += tl.cast(1 if FORMULA.interleaved else columns, tl.int64) * column_stride
        up = widen(load_tile(corner, row_stride, STEP * column_stride, rows_left, columns_left, TILE))
        values = _gated(values, up, FORMULA)
    else:
        if residual is not None:
            values += widen(load_tile(residual + first, columns, 1, rows_left, columns_left, TILE))
            if partial_squares is None:
                _store_tile(summed + first, narrow(values, x.dtype.element_ty), columns, inside, TILE)
        row = matrix * rows + top + tl.arange(0, TILE.rows)[:, None]
        if squares is None:
            total = tl.sum((values * values).reshape(TILE.rows, TILE.columns), 1, keep_dims=True)
        else:
            total = tl.load(squares + row, in_rows, 1.0)
        if partial_squares is not None:
            tl.store(partial_squares + row * across + tile_column, total, in_rows)
        else:
            r = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(total, tl.cast(columns, tl.float32)) + eps))
            gain = widen(load_tile(weight + left, 0, 1, rows_left, columns_left, TILE))
            if FORMULA.offset != 0:
                gain += FORMULA.offset
            values = values * r.reshape(TILE.down, TILE.height, 1, 1) * gain

    if y is not None:
        _store_tile(y + first, values, columns, inside, TILE)
    elif data is not None:
        if FORMULA.offset < 0:  # past the edge it gives -0, which would land in the nibble that pads an odd row
            values = tl.where(inside.reshape(values.shape), values, 0.0)
        store_quantized(
            values, matrix, tile_row, tile_column, given, None, None, global_scale, data, scales,
            row_bytes, rows, scale_rows, scale_columns, carry, RULE, TILE, PER_EXPERT, LAYOUT,
        )  # fmt: skip


@dataclass(frozen=True)
class _Operands:
    """On the device. `shape` is that of y."""

    producer: Producer
    shape: tuple[int, ...]
    x: torch.Tensor
    residual: torch.Tensor | None
    summed: torch.Tensor | None
    weight: torch.Tensor | None
    eps: float


@compilable
def fused_quantize(
    x: Any,
    recipe: RecipeLike,
    producer: ProducerLike,
    *,
    weight: Any = None,
    eps: Any = None,
    residual: Any = None,
    global_scale: Any = None,
    scales: Any = None,
    swizzle: bool = False,
    layout: str | ScaleLayout | None = None,
) -> Packed | tuple[Packed, Any]:
    """`quantize` of a norm or an activation, which is worked out in float32. With a residual, also x + residual."""
    recipe, producer, place = get_recipe(recipe), get_producer(producer), Place.of(x, weight, residual)
    x = place.floats(x, cast=False)
    weight = None if weight is None else place.floats(weight, cast=True).contiguous()
    residual = None if residual is None else place.floats(residual, cast=False).contiguous()
    shape = output_shape(producer, x, weight, eps, residual)
    summed = None if residual is None else torch.empty_like(residual)
    operands = _Operands(producer, shape, x, residual, summed, weight, float(eps or 0))
    options = recipe, global_scale, scales, swizzle, layout
    is_long_block = recipe.scheme.block[1] is None and not recipe.scheme.per_tensor and shape[-1] > LONGEST_ROW
    if x.numel() and is_row_by_row(recipe, global_scale, scales) and not is_long_block:
        q = quantize_into(place, x[..., : shape[-1]], partial(_write_quantized, operands), *options)
    else:
        y = place.empty(shape, torch.float32)
        if y.numel():
            _launch(operands, _plan(operands, stacked(shape, _BY_ROW, False), (1, None)), y=y)
        q = quantize_into(place, y, write_quantized, *options)
    return q if summed is None else (q, place.back(summed))


def _plan(operands: _Operands, shape: tuple[int, int, int], block: tuple[int | None, int | None]) -> Tiling:
    """A norm's tiles hold whole rows, where those fit."""
    plan = tiling(shape, block)
    if operands.producer.kind == "gate":
        return plan
    by_row = tiling(shape, (1, None if shape[-1] <= LONGEST_ROW else block[1]))
    rows, columns = by_row.tile.rows, by_row.tile.columns
    width = min(block[1] or columns, columns)
    tile = Tile(rows, columns, rows, 1, columns // width, width)
    return replace(plan, tile=tile, down=by_row.down, across=by_row.across)


def _write_quantized(
    operands: _Operands,
    _: torch.Tensor,
    recipe: Recipe,
    layout: ScaleLayout,
    given: torch.Tensor | None,
    tensor_amax: None,
    g: torch.Tensor | None,
    data: torch.Tensor,
    stored: torch.Tensor,
) -> None:
    per_expert = g is not None and g.ndim == 1
    shape = stacked(operands.shape, recipe.scheme, layout != ROW_MAJOR or per_expert)
    _launch(
        operands,
        _plan(operands, shape, recipe.scheme.block),
        given=given,
        global_scale=g,
        data=data,
        scales=stored,
        carry=mx_carry(recipe),
        row_bytes=data.numel() // (shape[0] * shape[1]),
        RULE=rule_for(recipe, target_of(data.device)),
        PER_EXPERT=per_expert,
        LAYOUT=layout.name,
    )


def _launch(operands: _Operands, plan: Tiling, **outputs: Any) -> None:
    """A norm whose rows span tiles takes a launch of its own to sum their squares."""
    producer, x = operands.producer, operands.x.reshape(*plan.shape[:2], -1)
    unused = dict.fromkeys(("squares", "partial_squares", "y", "given", "global_scale", "data", "scales", "RULE"))
    arguments = unused | {
        "x": x,
        "residual": operands.residual,
        "summed": operands.summed,
        "weight": operands.weight,
        **dict(zip(("matrix_stride", "row_stride", "column_stride"), strides(x), strict=True)),
        **dict(zip(("rows", "columns", "down", "across"), plan.extents, strict=True)),
        "scale_rows": plan.scale_rows,
        "scale_columns": plan.scale_columns,
        "row_bytes": 0,
        "carry": 0,
        "eps": operands.eps,
        "FORMULA": Formula(producer.kind, producer.offset, producer.limit, producer.alpha, producer.interleaved),
        "TILE": plan.tile,
        "PER_EXPERT": False,
        "LAYOUT": ROW_MAJOR.name,
    }
    run = partial(launch, fused_kernel, plan.programs, x.device, num_warps=plan.warps(torch.float32.itemsize))
    if producer.kind == "norm" and plan.across > 1:
        partial_squares = x.new_empty((*plan.shape[:2], plan.across), dtype=torch.float32)
        run(**arguments | {"partial_squares": partial_squares})
        arguments["squares"] = partial_squares.sum(-1)
    run(**arguments | outputs)
