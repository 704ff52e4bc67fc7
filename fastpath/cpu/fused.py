"""fused_quantize. A row of the producer's output stays in the cache, where the plain quantizer's kernel reads it."""

from math import prod
from typing import Any

import numpy as np

from fastpath.cpu import pool
from fastpath.cpu.arrays import allocate, as_floats, as_scale, source, target
from fastpath.cpu.dialects import Dialect, dialect_of
from fastpath.cpu.jit import kernel
from fastpath.cpu.producers import STEP, Rows, aligned_row, gain_of, kind_of, produce_row
from fastpath.cpu.quantizer import Job, packed_like, quantize, quantize_spans
from fastpath.cpu.spans import Grid, global_scales, grid_of, supported
from fastpath.dispatch import compilable
from fastpath.fusing import is_row_by_row, output_shape
from fastpath.limits import kernel_layout
from fpsim.records import Packed, Recipe, RecipeLike, get_recipe, packed_shapes
from fpsim.records.arguments import as_scales, is_torch, to_torch
from fpsim.records.layouts import ScaleLayout
from fpsim.records.producers import ProducerLike, get_producer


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
    values, recipe, producer = as_floats(x, cast=False), supported(get_recipe(recipe)), get_producer(producer)
    weight = None if weight is None else as_floats(weight, cast=True)
    residual = None if residual is None else as_floats(residual, cast=False)
    shape = output_shape(producer, values, weight, eps, residual)
    flat, summed = source(values), allocate((0,) if residual is None else shape, values.dtype)
    rows = Rows(
        *(kind_of(producer), shape[-1], flat, flat if residual is None else source(residual), target(summed)),
        gain_of(np.empty(0) if weight is None else weight, producer.offset),
        *map(float, (eps or 0, producer.limit or np.inf, producer.alpha, producer.offset)),
    )
    if flat.size and is_row_by_row(recipe, global_scale, scales):
        order = kernel_layout(recipe, layout, swizzle)
        q = packed_like(x, _in_one_pass(rows, shape, recipe, global_scale, scales), recipe, shape, order)
    else:
        y = allocate(shape, np.float32)
        if y.size:
            pool.run(_produce, prod(shape[:-1]), shape[-1], rows, target(y))
        options = {"global_scale": global_scale, "scales": scales, "swizzle": swizzle, "layout": layout}
        q = quantize(to_torch(y) if is_torch(x) else y, recipe, **options)
    return q if residual is None else (q, to_torch(summed) if is_torch(x) else summed)


def _in_one_pass(rows: Rows, shape: tuple[int, ...], recipe: Recipe, global_scale: Any, given: Any) -> tuple[Any, ...]:
    """The data, the row-major scales and the global scale."""
    scheme, count = recipe.scheme, prod(shape[:-1])
    global_scale = None if global_scale is None else as_scale(global_scale, recipe, shape)
    data = allocate(packed_shapes(recipe, shape, False)[0], np.uint8)
    if given is None:
        scales = allocate(scheme.scales_shape(shape), np.uint8 if scheme.scale_format else np.float32)
    else:
        scales = as_scales(given, recipe, shape)
    outputs = target(data), target(scales).view(np.uint8), global_scales(global_scale), -1.0, given is not None
    grid, dialect = grid_of(scheme, shape[-1:], scheme.element.bits == 4, False), dialect_of(recipe)
    scale_bytes = 0 if scheme.per_tensor else scales.nbytes // count

    def work(start: int, stop: int) -> None:
        y = aligned_row(rows.columns)
        _quantize_rows(rows, y, Job(source(y), *outputs), grid, dialect, scale_bytes, count, start, stop)

    pool.run(work, count, 2 * shape[-1])
    return data, scales, global_scale


@kernel
def _quantize_rows(
    rows: Rows, y: Any, job: Job, grid: Grid, dialect: Dialect, scale_bytes: int, count: int, start: int, stop: int
) -> None:
    """`grid` is that of one row, and `job.x` is `y`."""
    for row in range(start, stop):
        produce_row(rows, row, y)
        data, scales = job.data[row * grid.row_bytes :], job.scales[row * scale_bytes :]
        own_global_scale = job.global_scales[row * len(job.global_scales) // count :]
        quantize_spans(Job(job.x, data, scales, own_global_scale, -1.0, job.static), grid, dialect, 0, grid.spans)


@kernel
def _produce(rows: Rows, y: Any, start: int, stop: int) -> None:
    one = np.empty(rows.columns + STEP, np.float32)
    for row in range(start, stop):
        produce_row(rows, row, one)
        whole = y[row * rows.columns :]
        for column in range(rows.columns):
            whole[column] = one[column]
