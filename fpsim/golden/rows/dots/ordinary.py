"""Input rows for a dot-product unit of any length, from single products to sums that lose bits.

Stored rows are verified against these, so they must never change.
"""

from collections.abc import Iterator

import numpy as np

from fpsim.codec import code_values, encode
from fpsim.golden.model import Case
from fpsim.golden.rows.dots.op import AnyDot, Dot
from fpsim.golden.rows.layout import Table, length
from fpsim.golden.values import bell, random_words, signs, uniform
from fpsim.records import Format

# Directed cases are cut to about so many codes of an operand, so that long rows do not make huge files.
CASE_CODES = 1 << 14


def table_of(
    op: AnyDot, a: np.ndarray, b: np.ndarray, c: np.ndarray | float = 0.0, scales: np.ndarray | None = None
) -> Table:
    """`scales` are codes, [2, rows, blocks]; 1 by default."""
    table = {"a": a, "b": b} | ({"c": op.addends(np.broadcast_to(c, len(a)))} if op.addend else {})
    if op.scale_format is None:
        return table
    if scales is None:
        scales = np.full((2, len(a), op.lanes // op.block), encode(1.0, op.scale_format))
    return table | {"a_scales": scales[0], "b_scales": scales[1]}


def finite_codes(label: str, fmt: Format, shape: tuple[int, ...]) -> np.ndarray:
    finite = np.flatnonzero(np.isfinite(code_values(fmt))).astype(np.uint8)
    return finite[random_words(label, shape, "uint16") % finite.size]


def _scales(op: AnyDot, label: str, count: int, octaves: np.ndarray | int) -> np.ndarray | None:
    if op.scale_format is None:
        return None
    shape = (2, count, op.lanes // op.block)
    exponents = ((2 * uniform(label + "/octave", shape) - 1) * octaves).astype(int)
    return encode(np.ldexp(1 + uniform(label + "/scale", shape), exponents), op.scale_format)


def _single_products(op: AnyDot, count: int) -> Table:
    rows = np.arange(count)
    a, b = np.zeros((2, count, op.lanes), np.uint8)
    for codes, fmt, step in ((a, op.a_format, rows), (b, op.b_format, rows + rows // 16)):
        finite = np.flatnonzero(np.isfinite(code_values(fmt)))
        codes[rows, rows % op.lanes] = finite[step % finite.size]
    return table_of(op, a, b)


def _small_integers(op: AnyDot, label: str, count: int) -> list[np.ndarray]:
    sizes = np.array([1.0, 2, -3, 4, 0, -1, 3])
    formats = {"a": op.a_format, "b": op.b_format}
    return [encode(sizes[random_words(label + side, (count, op.lanes)) % 7], fmt) for side, fmt in formats.items()]


def random_rows(op: AnyDot, label: str, count: int) -> Table:
    """Rows take turns: bell-shaped data, any finite codes, and stretches that cancel. Addends are of every size."""
    shape, turn = (count, op.lanes), np.arange(count)[:, None] % 3
    a, b = (
        np.where(turn == 0, encode(1.5 * bell(label + side, shape), fmt), finite_codes(label + side, fmt, shape))
        for side, fmt in (("/a", op.a_format), ("/b", op.b_format))
    )
    scales = _scales(op, label, count, np.resize([1, 4, 9, 14], (count, 1)))
    block = op.block or 1
    twins = (op.lanes // block + 1) // 3  # blocks that the next so many cancel
    span = twins * block
    a[2::3, span : 2 * span] = encode(-code_values(op.a_format)[a[2::3, :span]], op.a_format)
    b[2::3, span : 2 * span] = b[2::3, :span]
    if scales is not None:
        scales[:, 2::3, twins : 2 * twins] = scales[:, 2::3, :twins]
    reach = 14 if op.accumulator == np.float16 else 30
    octaves = random_words(label + "/c", (count,), "uint16").astype(int) % (2 * reach) - reach
    return table_of(op, a, b, np.ldexp(bell(label + "/c", (count,)), octaves) * (np.arange(count) % 5 > 0), scales)


def _cancellations(op: AnyDot, label: str, count: int) -> Table:
    """1 - 1 leaves only what the alignment kept of the addend."""
    a, b = np.zeros((2, count, op.lanes))
    a[:, 0], a[:, 1 % op.lanes], b[:, :2] = 1, -1, 1
    c = np.ldexp((1 + uniform(label, (count,))) * signs(label, (count,)), -(np.arange(count) % 48))
    return table_of(op, encode(a, op.a_format), encode(b, op.b_format), c)


def _specials(op: Dot, label: str) -> Table:
    """One non-finite input a row, in each column that can hold one."""
    rows = []
    for column in op.inputs:
        if column.format is None:
            values = np.array([np.nan, np.inf, -np.inf], op.dtype)
        else:
            values = np.flatnonzero(~np.isfinite(code_values(column.format))).astype(np.uint8)
            values = values[values <= column.format.magnitude_mask] if "scales" in column.name else values
        rows += [(column.name, value) for value in values]
    a, b = _small_integers(op, label, len(rows))
    table = table_of(op, a, b, 1.0)
    for row, (name, value) in enumerate(rows):
        table[name][row, row % table[name].shape[1]] = value
    return table


def pieces(op: AnyDot) -> Iterator[Case]:
    label, count = f"rows/{op}", max(min(256, CASE_CODES // op.lanes), 8)
    few = count // 4
    why = "One product a row, in each lane in turn: every code's value, and which lanes are paired."
    yield Case("single-products", "wrong-format", why, _single_products(op, count))
    a, b = _small_integers(op, label, few)
    yield Case("summable", "accumulator", "Small integers, whose sum is exact in any order.", table_of(op, a, b))
    c = random_words(label + "/addend", (few,), "uint8") - 128.0
    if op.addend:
        yield Case("addend", "epilogue", "The same sums, with an integer addend.", table_of(op, a, b, c))
    if op.scale_format:
        why = "The same sums, with a different scale on each block of each operand."
        yield Case("scales", "scale-index", why, table_of(op, a, b, c, _scales(op, label, few, 3)))
    why = "Two products cancel, and leave what the alignment kept of a small addend."
    if op.addend:
        yield Case("cancellation", "accumulator", why, _cancellations(op, label, 96))
    why = "Near and far exponents, subnormals and an addend: every cut in the adder shows."
    yield Case("rounding-sums", "accumulator", why, random_rows(op, label, count))
    if isinstance(op, Dot) and length(specials := _specials(op, label)):
        yield Case("specials", "special-value", "NaN and infinity must come through.", specials)
