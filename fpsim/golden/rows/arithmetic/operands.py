"""Operands for an arithmetic unit: all of them where they are few, and otherwise those beside its boundaries."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fpsim.arithmetic import dtype_of, values_in
from fpsim.codec import rounded_codes
from fpsim.golden.cases.casts import PURPOSES, directed_inputs
from fpsim.golden.model import Case
from fpsim.golden.rows.arithmetic.op import Arithmetic
from fpsim.golden.rows.layout import Table, join
from fpsim.golden.rows.sweeps import cast_inputs
from fpsim.golden.values import both_signs, integers, random_words, signs, with_neighbours
from fpsim.records import Format

# With so many bits in a row, the directed rows are every input: two FP8 operands, or three of FP6.
MOST_LISTED_BITS = 18
# With so many, the seeded rows visit every input once before any comes again.
MOST_WALKED_BITS = 24
AIMED_ROWS, PIECE_ROWS = 1 << 16, 1 << 14
_ODD_STRIDE = 0x9E3779B1


def _table(op: Arithmetic, codes: Sequence[np.ndarray]) -> Table:
    return {
        column.name: part.astype(f"u{column.dtype.itemsize}").view(column.dtype).reshape(-1, 1)
        for column, part in zip(op.inputs, codes, strict=True)
    }


def _numbered(op: Arithmetic, numbers: np.ndarray) -> Table:
    """Each number's bits are a row's operands, end to end."""
    return _table(op, np.unravel_index(numbers, [1 << fmt.bits for fmt in op.formats]))


def walked_rows(op: Arithmetic, start: int, count: int) -> Table:
    total = 1 << op.input_bits
    return _numbered(op, (start % total + np.arange(count)) * _ODD_STRIDE % total)


def _ends(fmt: Format) -> np.ndarray:
    """Codes at and beside zero, the least normal, 1, the largest value and the specials, with both signs."""
    normal, one = 1 << fmt.mantissa_bits, max(fmt.bias, 0) << fmt.mantissa_bits
    codes = [0, 1, normal - 1, normal, one - 1, one, one + 1, fmt.max_code, fmt.max_code + 1, fmt.max_code + 2]
    codes = [min(max(code, 0), fmt.magnitude_mask) for code in [*codes, fmt.nan_code or 0, fmt.magnitude_mask]]
    return np.unique(np.array([code | sign for code in codes for sign in (0, fmt.sign_mask)], np.uint64))


def _significands(label: str, fmt: Format, count: int) -> np.ndarray:
    """From 1 to 2. Half are random, and half are runs of ones or of zeros, which carry and stick the furthest."""
    bits, shape = fmt.mantissa_bits, (count,)
    low, high = (1 << integers(label + end, 0, bits, shape) for end in ("/low", "/high"))
    run, random = (low - 1) ^ (high - 1), (random_words(label, shape, "uint64") >> 1).astype(np.int64)
    fraction = np.choose(integers(label + "/kind", 0, 3, shape), [run, ~run, random, random]) & ((1 << bits) - 1)
    return 1 + np.ldexp(fraction, -bits)


def _operands(label: str, fmt: Format, exponents: np.ndarray) -> np.ndarray:
    exponents = exponents.clip(fmt.min_exponent - fmt.mantissa_bits, fmt.max_exponent)
    values = np.ldexp(_significands(label, fmt, exponents.size), exponents)
    return _codes(values * signs(label, exponents.shape) if fmt.signed else values, fmt)


def _codes(values: np.ndarray, fmt: Format) -> np.ndarray:
    if fmt.bits == 64:
        return values.view(np.uint64)
    return rounded_codes(values, fmt, "nearest-even", "saturate")


def _exponents(label: str, fmt: Format, count: int) -> np.ndarray:
    """Anywhere in the format's range, and a little past it; a quarter at each end."""
    low, high, shape = fmt.min_exponent - fmt.mantissa_bits - 2, fmt.max_exponent + 1, (count,)
    bounds = np.array([[low, high], [low, high], [low, fmt.min_exponent], [high - 2, high]])
    first, last = bounds[integers(label + "/end", 0, 3, shape)].T
    return first + random_words(label + "/exponent", shape) % (last - first + 1)


@np.errstate(all="ignore")
def _addends(op: Arithmetic, label: str, terms: np.ndarray) -> np.ndarray:
    """Within reach of the other term's bits. A quarter cancel it, to within a few codes."""
    fmt, reach = op.formats[-1], op.out.mantissa_bits + 2 * op.formats[0].mantissa_bits + 4
    near = _operands(label, fmt, np.frexp(terms)[1] + integers(label + "/gap", -reach, reach, terms.shape))
    opposite = _codes(terms if op.operation == "sub" else -terms, fmt) + integers(label, -2, 2, terms.shape)
    return np.where(integers(label + "/cancel", 0, 3, terms.shape), near, opposite % (1 << fmt.bits))


def _products(op: Arithmetic, codes: Sequence[np.ndarray]) -> np.ndarray:
    factors = zip(codes, op.formats, strict=False)
    return np.prod([values_in(c.astype(f"u{dtype_of(f).itemsize}").view(dtype_of(f)), f) for c, f in factors], axis=0)


@np.errstate(all="ignore")
def random_rows(op: Arithmetic, label: str, count: int) -> Table:
    """Their results lie all over the result's range."""
    result, first = _exponents(label, op.out, count), _exponents(label + "/a", op.formats[0], count)
    exponents = {
        "mul": [first, result - first],
        "fma": [first, result - first],
        "div": [first, first - result],
        "sqrt": [2 * result + first % 2],
    }.get(op.operation, [result])
    codes = list(map(_operands, (label + "/a", label + "/b"), op.formats, exponents))
    if len(codes) < len(op.formats):
        codes.append(_addends(op, label + "/addend", _products(op, codes)))
    return _table(op, codes)


def _tiny_or_not(op: Arithmetic) -> Table:
    """Between the last subnormal and the least normal, where tininess and the ways to flush differ."""
    out, dtype = op.out, dtype_of(op.formats[0])
    values = 2.0**out.min_exponent * (1 - np.arange(1, 9) * 2.0 ** -(out.mantissa_bits + 3))
    return {"a": both_signs(with_neighbours(values.astype(dtype)))[:, None]}


def _whole_cases(op: Arithmetic) -> Iterator[Case]:
    label = f"rows/{op.operation}"
    if op.input_bits <= MOST_LISTED_BITS:
        yield Case("every-input", "rounding", "Every input.", _numbered(op, np.arange(1 << op.input_bits)))
        return
    ends = _table(op, np.meshgrid(*map(_ends, op.formats), indexing="ij"))
    yield Case("ends", "special-value", "Zeros, the ends of the range and the specials, in every combination.", ends)
    if op.operation == "convert":
        for name, x in directed_inputs(op.out, dtype_of(op.formats[0])).items():
            yield Case(name, *PURPOSES[name], {"a": x[:, None]})
        for purpose, x in cast_inputs(dtype_of(op.formats[0]), op.out).items():
            yield Case(*purpose, {"a": x[:, None]})
        yield Case("tininess", "subnormal", "Values just under the least normal.", _tiny_or_not(op))
    elif op.operation == "fma" and op.formats[0].bits + op.formats[1].bits <= MOST_LISTED_BITS:
        pairs = list(np.indices([1 << fmt.bits for fmt in op.formats[:2]]).reshape(2, -1))
        with np.errstate(invalid="ignore"):
            rows = [_table(op, [*pairs, _addends(op, f"{label}/{turn}", _products(op, pairs))]) for turn in range(2)]
        yield Case("every-product", "rounding", "Every product, with addends that reach its bits.", join(rows))
    count = AIMED_ROWS // 16 if op.operation == "convert" else AIMED_ROWS
    yield Case(
        "aimed", "rounding", "Runs of ones and zeros, with results of every size.", random_rows(op, label, count)
    )


def pieces(op: Arithmetic) -> Iterator[Case]:
    for case in _whole_cases(op):
        for start in range(0, len(case.inputs["a"]), PIECE_ROWS):
            yield replace(case, inputs={name: rows[start : start + PIECE_ROWS] for name, rows in case.inputs.items()})
