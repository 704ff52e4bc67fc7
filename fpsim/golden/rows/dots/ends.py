"""Rows that drive each width inside a dot-product unit to its ends: multipliers, adders, shifts and exponents."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from fpsim.codec import code_values, encode
from fpsim.golden.model import Case
from fpsim.golden.rows.dots import ordinary
from fpsim.golden.rows.dots.draft import Draft, Ranges
from fpsim.golden.rows.dots.op import AnyDot, Dot, FixedDot
from fpsim.golden.rows.layout import Table, join, select
from fpsim.golden.values import integers, magnitudes, random_words, signs, uniform
from fpsim.records import Format

# A sweep is thinned to about so many codes of an operand, so that long rows do not make huge files.
SWEEP_CODES = 1 << 19


def _thinned(op: AnyDot, points: np.ndarray) -> np.ndarray:
    """With both ends."""
    most = max(SWEEP_CODES // op.lanes, 64)
    return points if len(points) <= most else points[np.arange(most) * (len(points) - 1) // (most - 1)]


def _grid(op: AnyDot, *axes: object) -> np.ndarray:
    """Every combination, a row of the result for each axis."""
    return _thinned(op, np.array(list(product(*axes)))).T  # type: ignore[call-overload]


def _peaks(fmt: Format) -> np.ndarray:
    """The largest value and the least; the last and the first with a full significand; and the most negative."""
    grid, full = magnitudes(fmt), (1 << fmt.mantissa_bits) - 1
    last_full = grid[full :: full + 1][-1]
    return np.array([fmt.max, grid[grid > 0][0], last_full, grid[full or 1], -fmt.max - fmt.twos_complement * grid[1]])


def _codes(values: np.ndarray, fmt: Format) -> np.ndarray:
    """Unlike a cast, this reaches the one code of an integer format that lies under -max."""
    return np.where(
        values < -fmt.max, fmt.sign_mask if fmt.twos_complement else encode(values, fmt), encode(values, fmt)
    )


def _each_lane(op: AnyDot) -> Draft:
    lane, kind = _grid(op, range(op.lanes), range(3))
    draft, rows = Draft(op, len(lane)), np.arange(len(lane))
    draft.a[rows, lane] = encode(_peaks(op.a_format)[kind // 2], op.a_format)
    draft.b[rows, lane] = encode(_peaks(op.b_format)[kind // 2] * np.where(kind == 1, -1, 1), op.b_format)
    return draft


def _every_product(op: AnyDot, label: str) -> Draft:
    """A row holds products of like size, so that none hides the low bits of another."""
    left, right = (np.flatnonzero(np.isfinite(code_values(fmt))) for fmt in op.formats)
    a, b = np.repeat(left, right.size), np.tile(right, left.size)
    sizes = np.abs(code_values(op.a_format)[a].astype(np.float64) * code_values(op.b_format)[b])
    # Each product has a negative twin, and a fault in both would cancel if they shared a row.
    negative = (a >= op.a_format.sign_mask) != (b >= op.b_format.sign_mask)
    order = np.lexsort((random_words(label, a.shape), np.frexp(sizes)[1], negative))
    draft = Draft(op, -(-order.size // op.lanes))
    draft.a.flat[: order.size], draft.b.flat[: order.size] = a[order], b[order]
    return draft


def _full_scale(op: AnyDot) -> Draft:
    scale_kinds = range(4 if op.scale_format else 1)
    peak, sign, scale, addend = _grid(op, range(5), (1, -1), scale_kinds, range(4 if op.addend else 1))
    draft = Draft(op, len(peak))
    draft.a[:] = _codes(_peaks(op.a_format)[peak], op.a_format)[:, None]
    draft.b[:] = _codes(_peaks(op.b_format)[peak] * sign, op.b_format)[:, None]
    if fmt := op.scale_format:
        draft.scales[:] = encode(np.array([1, 2 - 2.0**-fmt.mantissa_bits, *_peaks(fmt)[:2]])[scale], fmt)[:, None]
    total = draft.sums()
    # An addend of all ones, beside one product or the whole sum, carries furthest.
    ones = [sign * np.ldexp(Ranges.of(op).all_ones, np.frexp(size)[1] - 1) for size in (total / op.lanes, total)]
    draft.c = np.choose(addend, [0, *ones, -total])
    return draft


def _ramps(op: AnyDot) -> Draft:
    """The largest product in the first so many lanes, and in the rest nothing, or its negative."""
    filled, sign = _grid(op, range(1, op.lanes + 1), (1, -1))
    draft, first = Draft(op, len(filled)), np.arange(op.lanes) < filled[:, None]
    rest = np.where((filled % 4 == 0) & (sign > 0), -1, 0)[:, None]
    draft.a[:] = encode(np.where(first, 1, rest) * sign[:, None] * op.a_format.max, op.a_format)
    draft.b[:] = op.b_format.max_code
    return draft


def _every_scale(op: AnyDot, fmt: Format, label: str) -> Draft:
    """Under the other operand's reciprocal, so that the result stays in range."""
    codes = np.arange(fmt.max_code + 1)
    if fmt.signed and isinstance(op, Dot) and op.unit != "exact":  # a unit does not read the sign of a scale
        codes = np.append(codes, codes[1::8] | fmt.sign_mask)
    code, side = _grid(op, codes, range(2))
    draft = Draft.dense(op, label, len(code))
    other = encode(1 / np.maximum(np.abs(code_values(fmt)[code].astype(np.float64)), 1 / fmt.max), fmt)
    draft.scales[:] = np.where(side == [[0], [1]], code, other)[..., None]
    return draft


def _scale_sums(op: AnyDot, label: str) -> Draft:
    exponents = _thinned(op, np.arange(Ranges.of(op).scales[0], Ranges.of(op).scales[1] + 1))
    draft = Draft.dense(op, label, len(exponents))
    draft.scale_by(exponents[:, None], label)
    return draft


def _block_gaps(op: AnyDot, label: str) -> Draft:
    """One block lies so many binades above the rest. In every other row it sums to zero, and leaves them."""
    low, high = Ranges.of(op).scales
    gap, hollow = _grid(op, range(high - low + 1), (0, 1))
    draft, upper = Draft.dense(op, label, len(gap)), np.arange(op.blocks) == (gap % op.blocks)[:, None]
    top = np.clip(gap // 2 * hollow, low + gap, high)
    draft.scale_by(np.where(upper, top[:, None], (top - gap)[:, None]), label)
    draft.cancel(upper & (hollow > 0)[:, None])
    return draft


def _addend_gaps(op: AnyDot, label: str) -> Draft:
    """An addend in each binade: beside ordinary products, beside any, and alone."""
    ranges = Ranges.of(op)
    exponent, kind = _grid(op, range(ranges.sums[0], ranges.sums[1] + 1), range(3 if op.scale_format else 2))
    draft = Draft.dense(op, label, len(kind))
    draft.a[kind == 1] = 0
    draft.scale_by((integers(label, *ranges.scales, kind.shape) * (kind > 0))[:, None], label)
    draft.c = np.ldexp((1 + uniform(label + "/c", kind.shape)) * signs(label + "/c", kind.shape), exponent)
    return draft


def _addend_ends(op: AnyDot, label: str) -> Draft:
    """Each end of the accumulator's range, beside no product, the least, the largest, and the largest cancelled."""
    ranges = Ranges.of(op)
    least, normal = 2.0 ** ranges.sums[0], 2.0 ** (ranges.sums[0] + ranges.precision - 1)
    ends = np.array([0, least, normal - least, normal, ranges.all_ones * 2.0 ** ranges.sums[1], np.inf])
    end, sign, kind = _grid(op, range(len(ends)), (1, -1), range(6))
    draft = Draft(op, len(end))
    exponents = np.where(kind < 3, ranges.terms[0], ranges.terms[1])[:, None]
    draft.place(exponents, np.array([0, 1, -1, 1, -1, 1])[kind][:, None])
    draft.cancel((kind == 5)[:, None])
    draft.c = ends[end] * sign
    return draft


def _ties(op: AnyDot, label: str, count: int) -> Draft:
    """A leading term, its last bit, the half of that, and a far smaller term that breaks the tie."""
    ranges, shape = Ranges.of(op), (count,)
    least_normal = ranges.sums[0] + ranges.precision - 1
    highest = min(ranges.terms[1], ranges.sums[1] - 1)
    tops = np.array([highest, min(ranges.precision + 2, ranges.sums[1] - 1), ranges.sums[1], least_normal])
    top = tops[np.resize([0, 1, 1, 0, 1, 1, 2, 3], count)]
    half = top - ranges.precision + np.clip(integers(label + "/half", -4, 4, shape), -3, 3) // 3
    far = half - 1 - (np.maximum(half - ranges.terms[0], 1) * uniform(label + "/far", shape) ** 2).astype(int)
    present = integers(label + "/present", 0, 3, (count, 4)) >= [0, 2, 0, 1]
    draft, weights = Draft(op, count), signs(label, (count, 4)) * present
    exponents = np.stack([top, half + 1, half, far], axis=1)
    in_addend = (integers(label + "/c", 0, 2, shape) > 0) & op.addend
    last_bit = 2.0 ** (1 - ranges.precision)
    significands = np.array([1, 1 + last_bit, ranges.all_ones])[integers(label + "/significand", 0, 2, shape)]
    draft.c = in_addend * weights[:, 0] * np.ldexp(significands, top)
    weights[in_addend, :2] = 0
    draft.place(exponents, weights)
    return draft


def _addend_breaks_ties(op: AnyDot, label: str) -> Draft:
    """The products make a tie, and an addend at each distance below it picks the side: its sticky bit."""
    ranges = Ranges.of(op)
    top = min(ranges.terms[1], ranges.sums[1] - 1)
    half = top - ranges.precision
    exponent, odd = _grid(op, range(ranges.sums[0], max(half, ranges.sums[0] + 1)), (0, 1))
    draft, sign = Draft(op, len(odd)), signs(label, odd.shape)
    draft.place(np.tile([top, half + 1, half], (len(odd), 1)), np.stack([sign, sign * odd, sign], axis=1))
    draft.c = np.ldexp(sign * (1 - 2 * odd), exponent)  # against the side that the tie rule takes
    return draft


def _residues(op: AnyDot, label: str, count: int) -> Draft:
    """Two large products cancel, and leave a small one: the whole length of an exact accumulator."""
    draft, rows = Draft(op, count), np.arange(count)
    first, second, third = ((rows * step + offset) % op.lanes for step, offset in ((1, 0), (1, 1), (7, op.lanes // 2)))
    for codes, fmt, side in ((draft.a, op.a_format, "a"), (draft.b, op.b_format, "b")):
        codes[rows, third] = 1 + rows * (fmt.max_code - 1) // count * (side == "a" or rows % 2)
        large = magnitudes(fmt)[np.where(rows % 4, fmt.max_code, integers(label + side, 1, fmt.max_code, (count,)))]
        codes[rows, first], codes[rows, second] = encode(large, fmt), encode(-large if side == "a" else large, fmt)
    return draft


def _fixed_ends(op: FixedDot, label: str) -> Table:
    """Addends that bring the result just under, onto and just over each end, and each power of two."""
    powers = 1 << np.arange(op.unit.bits, dtype=object)
    targets = _thinned(
        op, np.concatenate([powers - 1, powers, -powers, -powers - 1, *[powers[-1:] - 1, powers[-1:]] * 4])
    )
    table = Draft.dense(op, label, len(targets)).table()
    return table | {"c": op.stored(targets - op.steps(op.answer(table)["out"]))}


def _special_meetings(op: Dot, label: str, count: int) -> Table:
    """Zeros, NaN and infinities meet each other, and the largest numbers, in two lanes, a scale and the addend."""
    draft, rows = Draft(op, count), np.arange(count)

    def picked(name: str, fmt: Format, values: list[float]) -> np.ndarray:
        codes = encode(np.array(values), fmt, overflow="nonfinite")
        return codes[integers(label + name, 0, len(values) - 1, (count,))]

    for lane, (side, codes, fmt) in product(range(2), zip("ab", (draft.a, draft.b), op.formats, strict=True)):
        values = [0, 1, 1, -1, fmt.max, np.inf, -np.inf, *[np.nan] * (fmt.inf_code is not None and lane == 0)]
        codes[rows, (rows + lane * (op.lanes // 2)) % op.lanes] = picked(f"{side}{lane}", fmt, values)
    for side, scales in zip("ab", draft.scales, strict=True):
        if scale := op.scale_format:
            scales[rows, rows % op.blocks] = picked(side, scale, [1, 1, 1, scale.max, scale.max, 0, np.nan])
    draft.c = np.array([0, 1, 1, np.inf, -np.inf, np.nan])[integers(label + "/c", 0, 5, (count,))]
    return draft.table()


def _anywhere(op: AnyDot, label: str, count: int) -> Draft:
    """Large sums of one sign, or any codes, under any scales, with an addend near the sum."""
    ranges, draft, shape = Ranges.of(op), Draft.dense(op, label, count), (count, op.lanes)
    kind = np.arange(count)[:, None] % 4
    for codes, fmt, side in ((draft.a, op.a_format, "/a"), (draft.b, op.b_format, "/b")):
        large = magnitudes(fmt)[np.maximum(fmt.max_code - integers(label + side, -2, 3, shape).clip(0), 0)]
        codes[:] = np.where(kind == 0, encode(large * signs(label + side, (count, 1)), fmt), codes)
        codes[:] = np.where(kind % 2, ordinary.finite_codes(label + side + "/any", fmt, shape), codes)
    draft.a[(kind == 3) & (integers(label + "/sparse", 0, op.lanes, shape) > 3)] = 0
    spread = 1 << integers(label + "/spread", 0, 6, (count, 1))
    lower = integers(label + "/lower", 0, 255, (count, op.blocks)) % spread
    level = integers(label + "/level", *ranges.scales, (count, 1))
    draft.scale_by(np.where(np.arange(count)[:, None] % 3, level.clip(ranges.sums[0] - 12), level // 2) - lower, label)
    total, near = draft.sums(), integers(label + "/near", -2 * ranges.precision, 2 * ranges.precision, (count,))
    other = np.ldexp(total * (1 + uniform(label + "/c", (count,))) * signs(label + "/c", (count,)), near)
    largest = ranges.all_ones * 2.0 ** ranges.sums[1]
    draft.c = np.choose(np.arange(count) % 5, [0, -total, other, other, other]).clip(-largest, largest)
    return draft


def random_rows(op: AnyDot, label: str, count: int) -> Table:
    """Rows take turns: ordinary data, data anywhere in the range, and ties."""
    share = -(-count // 3)
    kinds = [
        ordinary.random_rows(op, label, share),
        _anywhere(op, label, share).table(),
        _ties(op, label, share).table(),
    ]
    return select(join(kinds), np.arange(3 * share).reshape(3, share).T.ravel()[:count])


def dot_pieces(op: AnyDot) -> Iterator[Case]:
    label, count = f"ends/{op}", len(_thinned(op, np.arange(256)))

    def case(name: str, catches: str, why: str, rows: Draft | Table) -> Case:
        return Case(name, catches, why, rows.table() if isinstance(rows, Draft) else rows)

    yield case("each-lane", "overflow", "The largest and the least product, alone in each lane.", _each_lane(op))
    yield from ordinary.pieces(op)
    yield case("every-product", "wrong-format", "Every pair of finite codes.", _every_product(op, label))
    yield case("full-scale", "overflow", "Every lane at its peak, with each sign: the adder's width.", _full_scale(op))
    yield case("ramps", "overflow", "More and more lanes at the largest product.", _ramps(op))
    why = "Two large products cancel, and leave a small one."
    yield case("residues", "accumulator", why, _residues(op, label, count))
    why = "Sums on and beside a tie, in the middle and at both ends of the accumulator's range."
    yield case("ties", "rounding", why, _ties(op, label, count))
    if op.scale_format:
        why = "Every scale code, on each operand."
        yield case("every-scale", "scale-misapplied", why, _every_scale(op, op.scale_format, label + "/scale"))
        why = "Every sum of two scale exponents, into the subnormals and past overflow."
        yield case("scale-sums", "scale-misapplied", why, _scale_sums(op, label + "/sums"))
    if op.blocks > 1:
        why = "Every distance between the scales of two blocks: the width of the shift."
        yield case("block-gaps", "accumulator", why, _block_gaps(op, label + "/gaps"))
    if op.addend:
        yield case("addend-gaps", "accumulator", "An addend in every binade.", _addend_gaps(op, label + "/addend"))
        yield case("addend-ends", "subnormal", "Addends at both ends of their range.", _addend_ends(op, label))
        why = "A tie among the products, which an addend breaks from every distance."
        yield case("addend-sticky", "rounding", why, _addend_breaks_ties(op, label + "/sticky"))
    why = "Random sums of every size that the scales allow."
    yield case("anywhere", "accumulator", why, _anywhere(op, label + "/anywhere", count))
    if isinstance(op, Dot):
        why = "Infinity times zero, infinities of both signs, and NaN beside anything."
        yield case("special-meetings", "special-value", why, _special_meetings(op, label, count // 2))
    elif op.addend:
        yield case("carries", "overflow", "Results beside each power of two, and each end.", _fixed_ends(op, label))
