"""The corners of an operation, and which of them some rows reach."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import ml_dtypes
import numpy as np

from fpsim.arithmetic import is_signalling, is_tiny
from fpsim.codec import code_values, unbounded_codes
from fpsim.golden.rows.dots.facts import DotFacts
from fpsim.golden.rows.dots.op import AnyDot
from fpsim.golden.rows.layout import Bits, Column, Table
from fpsim.golden.rows.ops import Arithmetic, Blockwise, Dot, Encode, FixedDot, Op
from fpsim.records import Format
from fpsim.records.policies import Flags

# A place, such as a column; something that can happen there; and the elements at which it does.
Corners = Iterator[tuple[str, str, np.ndarray]]
# So many binades apart, two terms are beyond a shift of five bits.
FAR_APART = 32
# Relatively: so near a tie, only the sticky bit tells the side.
BESIDE_A_TIE = 2.0**-10


def _values(column: Column, table: Table) -> np.ndarray:
    array = table[column.name]
    return (code_values(column.format)[array] if column.format else array).astype(np.float64)


def _of_column(column: Column, table: Table) -> Corners:
    if fmt := column.format:
        normal, largest = 2.0**fmt.min_exponent, fmt.max
    elif isinstance(column.kind, Bits) or column.dtype.kind == "u":
        return
    else:
        normal, largest = float(ml_dtypes.finfo(column.dtype).tiny), float(ml_dtypes.finfo(column.dtype).max)
    values = _values(column, table)
    size, negative = np.abs(values), np.signbit(values)
    kinds = {
        "zero": (size == 0) & ~negative,
        "negative zero": (size == 0) & negative,
        "negative": values < 0,
        "subnormal": (size > 0) & (size < normal),
        "the least normal": size == normal,
        "the largest value": size == largest,
        "infinity": np.isinf(values),
        "NaN": np.isnan(values),
    }
    yield from ((column.name, kind, mask) for kind, mask in kinds.items())


def _of_rounding(exact: np.ndarray, fmt: Format) -> Corners:
    size = np.where(np.isfinite(exact), np.abs(exact), 0)
    down, up, nearest = (unbounded_codes(size, fmt, way)[0] for way in ("down", "up", "nearest-even"))
    rounded = (down != up) & (up <= fmt.max_code)

    def past_half(by: float) -> np.ndarray:
        return unbounded_codes(size * (1 + by), fmt, "nearest-away")[0] > down

    tie = rounded & past_half(0) & ~past_half(-(2.0**-52))
    beside = rounded & ~tie & past_half(BESIDE_A_TIE) & ~past_half(-BESIDE_A_TIE)
    kinds = {
        "a tie above an even code": tie & (down % 2 == 0),
        "a tie above an odd code": tie & (down % 2 == 1),
        "just under a tie": beside & (nearest == down),
        "just over a tie": beside & (nearest == up),
        "a carry into the next binade": rounded & (nearest == up) & (up % (1 << fmt.mantissa_bits) == 0),
        "a rounded subnormal": rounded & (size < 2.0**fmt.min_exponent),
        "tiny only before rounding": is_tiny(size, fmt, "nearest-even", "before")
        & ~is_tiny(size, fmt, "nearest-even", "after"),
        "just past the largest value": (down == fmt.max_code) & (up > down),
        "overflow": down > fmt.max_code,
    }
    yield from (("the rounding", kind, mask) for kind, mask in kinds.items())


def _of_arithmetic(op: Arithmetic, table: Table) -> Corners:
    exact = op.exact(table)
    yield from _of_rounding(exact.values, op.out)
    flags = replace(op, flags=True).rounded(exact)["flags"]
    yield from (("the exceptions", flag.words, flags & flag.value) for flag in Flags)
    for column, fmt in zip(op.inputs, op.formats, strict=True):
        yield column.name, "signalling NaN", is_signalling(table[column.name], fmt)
    if op.operation in ("add", "sub", "fma"):
        yield "the sum", "exact cancellation", (exact.values == 0) & (_values(op.inputs[-1], table).ravel() != 0)


def _of_dot(op: AnyDot, table: Table) -> Corners:
    facts = DotFacts(op.arguments(table) if isinstance(op, Dot) else op.operands(table))
    live, sums = (facts.block_sizes > 0) & ~facts.special[:, None], facts.block_sums
    yield "the sum", "positive full scale", live & (sums == facts.full_scale)
    yield "the sum", "negative full scale", live & (sums == -facts.full_scale)
    yield "the sum", "exact cancellation", live & (sums == 0)
    if op.scale_format:
        reach = facts.exponents[live]
        yield "the scales", "the least sum of exponents", reach <= 2 * op.scale_format.min_exponent
        yield "the scales", "the largest sum of exponents", reach == 2 * op.scale_format.max_exponent
        yield "the scales", "blocks far apart", np.ptp(facts.exponents, axis=1)[live.all(axis=1)] >= FAR_APART
    if isinstance(op, FixedDot):
        beyond = facts.terms.sum(axis=1) * 2.0 ** (op.unit.fraction_bits - op.unit.bits + 1)
        if op.addend:
            beyond += (op.steps(table["c"]) / op.unit.largest).astype(np.float64)
        yield "the sum", "positive overflow", beyond >= 1
        yield "the sum", "negative overflow", beyond < -1
        return
    gap = np.log2(np.abs(facts.c / facts.terms.sum(axis=1)))
    yield "the sum", "overflow", ~facts.special & (np.abs(facts.total) > float(np.finfo(op.dtype).max))
    yield "c", "far above the products", np.isfinite(gap) & (gap >= FAR_APART)
    yield "c", "far below the products", np.isfinite(gap) & (gap <= -FAR_APART)
    yield "c", "cancelled by the products", (facts.total == 0) & (facts.c != 0)


def _corners(op: Op, table: Table) -> Corners:
    whole = table | op.answer(table)
    for column in (*op.inputs, *op.outputs):
        yield from _of_column(column, whole)
    if isinstance(op, Encode):
        yield from _of_rounding(table["x"].astype(np.float64), op.format)
    elif isinstance(op, Arithmetic):
        yield from _of_arithmetic(op, table)
    elif isinstance(op, Blockwise):
        yield op.inputs[0].name, "a block of zeros", np.count_nonzero(_values(op.inputs[0], table), axis=1) == 0
    elif isinstance(op, Dot | FixedDot):
        yield from _of_dot(op, table)


class Coverage:
    """The corners, and the codes of each narrow column, that the rows so far have reached."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.corners: dict[tuple[str, str], None] = {}
        self.codes: dict[str, set[int]] = defaultdict(set)

    @np.errstate(all="ignore")
    def add(self, table: Table) -> None:
        self.corners |= {(place, kind): None for place, kind, mask in _corners(self.op, table) if mask.any()}
        for column in self.op.inputs:
            if column.format:
                self.codes[column.name].update(np.flatnonzero(np.bincount(table[column.name].ravel())).tolist())

    def missed_by(self, other: "Coverage") -> dict[str, list[str]]:
        """By place, what these rows reach and the other's do not."""
        missed = defaultdict(list)
        for place, kind in self.corners:
            if (place, kind) not in other.corners:
                missed[place].append(kind)
        for place, codes in self.codes.items():
            if absent := codes - other.codes[place]:
                missed[place].append(f"{len(absent)} of {len(codes)} codes")
        return missed
