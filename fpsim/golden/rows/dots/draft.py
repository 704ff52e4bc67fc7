"""Dot rows under construction, and the ranges that they are aimed at."""

from dataclasses import dataclass

import numpy as np

from fpsim.codec import code_values, encode
from fpsim.golden.rows.dots.op import AnyDot, Dot
from fpsim.golden.rows.dots.ordinary import table_of
from fpsim.golden.rows.layout import Table
from fpsim.golden.values import bell, integers, uniform
from fpsim.records import Format

# Beyond these, a fixed-point accumulator's ends are no float64.
_FLOAT64_EXPONENT, _FLOAT64_PRECISION = 900, 53


def exponents_of(fmt: Format) -> tuple[int, int]:
    """Of its least and its largest power of two."""
    return fmt.min_exponent - fmt.mantissa_bits * fmt.subnormals, fmt.max_exponent


@dataclass(frozen=True)
class Ranges:
    """The least and the greatest exponent of a product of elements, of a product of scales, and of the accumulator."""

    products: tuple[int, int]
    scales: tuple[int, int]
    sums: tuple[int, int]
    precision: int

    @classmethod
    def of(cls, op: AnyDot) -> "Ranges":
        (a_low, a_high), (b_low, b_high) = map(exponents_of, op.formats)
        low, high = exponents_of(op.scale_format) if op.scale_format else (0, 0)
        if isinstance(op, Dot):
            info = np.finfo(op.dtype)
            sums, precision = (info.minexp - info.nmant, info.maxexp - 1), info.nmant + 1
        else:
            fraction = min(op.unit.fraction_bits, _FLOAT64_EXPONENT // 2)
            bits = min(op.unit.bits - 1, _FLOAT64_EXPONENT)
            sums, precision = (-fraction, bits - fraction - 1), min(bits, _FLOAT64_PRECISION)
        return cls((a_low + b_low, a_high + b_high), (2 * low, 2 * high), sums, precision)

    @property
    def terms(self) -> tuple[int, int]:
        return self.products[0] + self.scales[0], self.products[1] + self.scales[1]

    @property
    def all_ones(self) -> float:
        """The accumulator's largest significand."""
        return 2 - 2.0 ** (1 - self.precision)


def _shared(exponents: np.ndarray, left: Format, right: Format, wish: np.ndarray) -> np.ndarray:
    """The left factor's part of each exponent: as near to `wish` as leaves the right one a part that it holds."""
    low, high = exponents_of(right)
    return np.clip(np.clip(wish, exponents - high, exponents - low), *exponents_of(left))


class Draft:
    """Rows of zeros under scales of 1, to be filled in. `c` holds values, and the rest codes."""

    def __init__(self, op: AnyDot, count: int) -> None:
        self.op, self.c = op, np.zeros(count)
        self.a, self.b = np.zeros((2, count, op.lanes), np.uint8)
        self.scales = np.full((2, count, op.blocks), encode(1.0, op.scale_format) if op.scale_format else 0, np.uint8)

    @classmethod
    def dense(cls, op: AnyDot, label: str, count: int) -> "Draft":
        """With ordinary elements, none of them zero."""
        draft = cls(op, count)
        for codes, fmt, side in ((draft.a, op.a_format, "/a"), (draft.b, op.b_format, "/b")):
            codes[:] = encode(1.5 * bell(label + side, codes.shape), fmt)
            codes[code_values(fmt)[codes] == 0] = 1
        return draft

    def table(self) -> Table:
        return table_of(self.op, self.a, self.b, self.c, self.scales)

    def sums(self) -> np.ndarray:
        """Without the addend, and only roughly; but in a fixed order, so that every machine makes the same rows."""
        terms = code_values(self.op.a_format)[self.a].astype(np.float64) * code_values(self.op.b_format)[self.b]
        for scales in self.scales if self.op.scale_format else ():
            terms *= code_values(self.op.scale_format)[scales].repeat(self.op.block, axis=1)
        return terms.cumsum(axis=1)[:, -1]

    def scale_by(self, exponents: np.ndarray, label: str | None = None) -> None:
        """Gives each block two scales with this sum of exponents. A label makes their shares and fractions random."""
        if (fmt := self.op.scale_format) is None:
            return
        exponents = np.broadcast_to(exponents, self.scales.shape[1:])
        wish = exponents // 2 if label is None else integers(label + "/share", *exponents_of(fmt), exponents.shape)
        left, significands = _shared(exponents, fmt, fmt, wish), np.ones(self.scales.shape)
        if label is not None:
            significands += uniform(label + "/fraction", self.scales.shape)
        values = np.ldexp(significands, [left, np.clip(exponents - left, *exponents_of(fmt))])
        self.scales[:] = encode(values, fmt, rounding="toward-zero")

    def place(self, exponents: np.ndarray, signs: np.ndarray) -> None:
        """Spreads terms of sign * 2^exponent, [rows, terms], over the lanes, each as nearly as its block allows."""
        op, ranges, (count, terms) = self.op, Ranges.of(self.op), exponents.shape
        lanes = np.arange(terms) * (op.lanes - 1) // max(terms - 1, 1)
        blocks = lanes * op.blocks // op.lanes
        largest = np.full((count, op.blocks), ranges.terms[0])
        for term, block in enumerate(blocks):
            largest[:, block] = np.maximum(largest[:, block], np.where(signs[:, term], exponents[:, term], -1 << 20))
        self.scale_by(scales := np.clip(largest - ranges.products[1], *ranges.scales))
        for term, (lane, block) in enumerate(zip(lanes, blocks, strict=True)):
            own, used = np.clip(exponents[:, term] - scales[:, block], *ranges.products), signs[:, term] != 0
            left = _shared(own, *op.formats, own // 2)
            self.a[used, lane] = encode(np.ldexp(signs[:, term] * 1.0, left), op.a_format)[used]
            self.b[used, lane] = encode(np.ldexp(1.0, own - left), op.b_format)[used]

    def cancel(self, blocks: np.ndarray) -> None:
        """In the marked blocks, the second half of the products becomes the negative of the first."""
        shape = (len(self.a), self.op.blocks, -1)
        a, b, marked = self.a.reshape(shape), self.b.reshape(shape), np.broadcast_to(blocks, self.scales.shape[1:])
        half = a.shape[2] // 2
        a[marked, half : 2 * half] = encode(-code_values(self.op.a_format)[a[marked, :half]], self.op.a_format)
        b[marked, half : 2 * half] = b[marked, :half]
        a[marked, 2 * half :] = 0
