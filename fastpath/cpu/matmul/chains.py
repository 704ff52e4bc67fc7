"""Runs a unit's instructions along K, over a matrix product or a batch of dot products."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastpath.cpu import pool
from fastpath.cpu.arrays import source
from fastpath.cpu.casts import value_table
from fastpath.cpu.jit import kernel
from fastpath.cpu.matmul.adders import LANES, SCRATCH_ROWS, Adder, add_group, adder_of
from fpsim.records import Format, Unit

# Rows that share one decoding of a group of b.
TILE_ROWS = 64
PADDING = -1


class Feed(NamedTuple):
    """An operand as a unit reads it. A table holds the value and the weight of every code."""

    codes: Any
    table: Any
    scales: Any
    scale_table: Any
    block: Any


def feed(
    unit: Unit, codes: np.ndarray, fmt: Format, scales: np.ndarray | None, scale_format: Format | None, block: int
) -> Feed:
    """Float32 scales are left out: a kernel applies those to the unit's results."""
    table = _table(fmt, -14 if unit.family == "widened" else fmt.min_exponent, weighed=unit.term == 1, signed=True)
    if scales is None or scale_format is None:
        scales, scale_table, block = np.zeros((len(codes), 1), np.uint8), np.ones((1, 2)), codes.shape[1] + 1
    else:
        scale_table = _table(scale_format, scale_format.min_exponent, weighed=True, signed=False)
    return Feed(source(codes).reshape(codes.shape), table, source(scales).reshape(scales.shape), scale_table, block)


@lru_cache(maxsize=64)
def _table(fmt: Format, min_exponent: int, *, weighed: bool, signed: bool) -> np.ndarray:
    def entry(value: float) -> tuple[float, float]:
        weight = 2.0 ** max(math.frexp(value)[1] - 1, min_exponent) if weighed else 1
        return value if signed else abs(value), weight if value else 0

    return np.array([entry(value) for value in value_table(fmt).tolist()], np.float64)


def chain(a: Feed, b: Feed, ks: np.ndarray, c: np.ndarray, unit: Unit) -> np.ndarray:
    """c plus the products at `ks`: row by row for a 1-D c, and of every pair of rows for a 2-D one."""
    groups = np.full((-(-len(ks) // unit.group), unit.group), PADDING)
    groups.flat[: len(ks)] = ks
    if unit.family != "fused":
        in_second_half = np.arange(unit.group) & (2 if unit.family == "widened" else 1)
        groups = groups.take(np.argsort(in_second_half, kind="stable"), axis=1)
    adder, acc = adder_of(unit, c.dtype), np.array(c, np.float32, order="C", ndmin=2)
    tiles = -(-len(acc) // TILE_ROWS) * -(-acc.shape[1] // LANES)
    pool.run(_chain, tiles, min(len(acc), TILE_ROWS) * LANES * groups.size, a, b, c.ndim == 1, groups, acc, adder)
    return acc.astype(c.dtype, copy=False).reshape(c.shape)


@kernel
def _multiply_in(operand: Feed, first_row: int, count: int, ks: Any, terms: Any) -> None:
    """Multiply terms [2, group, lanes] by the values and weights of `count` rows at `ks`."""
    for place, k in enumerate(ks):
        block = k // operand.block
        for lane in range(count):
            code, scale = operand.codes[first_row + lane, k], operand.scales[first_row + lane, block]
            for kind in range(2):
                factor = operand.table[code, kind] * operand.scale_table[scale, kind]
                terms[kind, place, lane] *= 0 if k == PADDING else factor


@kernel
def _chain(a: Feed, b: Feed, row_by_row: bool, groups: Any, out: Any, adder: Adder, start: int, stop: int) -> None:
    left, right = np.empty((2, adder.group, TILE_ROWS)), np.empty((2, adder.group, LANES))
    one_row, acc, scratch = np.empty((2, adder.group)), np.zeros((TILE_ROWS, LANES)), np.empty((SCRATCH_ROWS, LANES))
    across = (out.shape[1] + LANES - 1) // LANES
    for tile in range(start, stop):
        top, first = tile // across * TILE_ROWS, tile % across * LANES
        rows, lanes = min(TILE_ROWS, len(out) - top), min(LANES, out.shape[1] - first)
        for row in range(rows):
            for lane in range(lanes):
                acc[row, lane] = out[top + row, first + lane]
        for ks in groups:
            left.fill(1)
            right.fill(1)
            _multiply_in(b, first, lanes, ks, right)
            if row_by_row:  # each lane has its own row of a, so the products go in b's place, against ones
                _multiply_in(a, first, lanes, ks, right)
            else:
                _multiply_in(a, top, rows, ks, left)
            for row in range(rows):
                for place in range(adder.group):
                    one_row[0, place], one_row[1, place] = left[0, place, row], left[1, place, row]
                add_group(one_row, right, acc[row], scratch, adder)
        for row in range(rows):
            for lane in range(lanes):
                out[top + row, first + lane] = acc[row, lane]
