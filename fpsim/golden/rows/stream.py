"""The rows of an operation in their fixed order, and the text that carries them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import fpsim
from fpsim.golden.model import Case
from fpsim.golden.rows import directed, first_release, seeded, sweeps
from fpsim.golden.rows.arithmetic import operands
from fpsim.golden.rows.dots import ends, ordinary
from fpsim.golden.rows.layout import ROW_VERSION, Table, length, render, select
from fpsim.golden.rows.ops import Arithmetic, Blockwise, Decode, Dot, Encode, Op

MAX_COUNT = 1 << 40
# Seeded rows come in pieces of about so many lanes, which bounds the memory at both ends of a pipe.
PIECE_LANES = 1 << 14
LANE_ORDER = "one word a lane, lane 0 first; tiles are row-major"
PACKED_ORDER = "one word a column, lane 0 in its lowest bits; tiles are row-major"

_DIRECTED: dict[str, Callable[[Any], Iterator[Case]]] = {
    "encode": directed.encode_pieces,
    "decode": directed.decode_pieces,
    "quantize": directed.quantize_pieces,
    "dequantize": directed.dequantize_pieces,
    "dot": ends.dot_pieces,
    "arithmetic": operands.pieces,
}
_SWEEPS: dict[str, Callable[[Any], Iterator[Case]]] = {
    "encode": sweeps.encode_pieces,
    "quantize": sweeps.quantize_pieces,
    "dequantize": sweeps.dequantize_pieces,
}
_SEEDED: dict[str, Callable[[Any, str, int], Table]] = {
    "encode": seeded.encode_rows,
    "decode": seeded.decode_rows,
    "quantize": seeded.quantize_rows,
    "dequantize": seeded.dequantize_rows,
    "dot": ends.random_rows,
    "arithmetic": operands.random_rows,
}


def piece_size(op: Op) -> int:
    return max(PIECE_LANES // op.inputs[0].lanes, 2)


def comments(fields: list[tuple[str, object]]) -> bytes:
    return "".join(f"// {key}: {value}\n" for key, value in fields).encode()


def description(op: Op, rows: int) -> list[tuple[str, object]]:
    """What every stream and file says of itself."""
    return [
        ("fpsim-rows", ROW_VERSION),
        ("op", op),
        ("policy", op.policy),
        *(("input", column) for column in op.inputs),
        *(("output", column) for column in op.outputs),
        ("lane-order", PACKED_ORDER if any(column.packed for column in op.inputs) else LANE_ORDER),
        ("release", fpsim.__version__),
        ("rows", rows),
    ]


@dataclass(frozen=True)
class Stream:
    """The directed core cases, then `count` seeded rows, then the edge cases."""

    op: Op
    count: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.count <= MAX_COUNT:
            raise ValueError(f"--count must be from 0 to 2^40, got {self.count}")

    @cached_property
    def directed(self) -> list[Case]:
        """A case that the first release lacked leads, so that the first row tells which release wrote a file."""
        swept = list(_SWEEPS[self.op.name](self.op)) if self.op.name in _SWEEPS else []
        return [*swept[:1], *_DIRECTED[self.op.name](self.op), *swept[1:]]

    @property
    def rows(self) -> int:
        return self.count + sum(length(piece.inputs) for piece in self.directed)

    @property
    def core_rows(self) -> int:
        return self.rows - sum(length(piece.inputs) for piece in self.directed if piece.domain != "core")

    def pieces(self) -> Iterator[Case]:
        yield from (piece for piece in self.directed if piece.domain == "core")
        size = piece_size(self.op)
        for start in range(0, self.count, size):
            rows = self._seeded(start, size)
            yield Case("seeded", "", f"Random rows from seed {self.seed}.", select(rows, slice(self.count - start)))
        yield from (piece for piece in self.directed if piece.domain != "core")

    def _seeded(self, start: int, size: int) -> Table:
        if isinstance(self.op, Arithmetic) and self.op.input_bits <= operands.MOST_WALKED_BITS:
            return operands.walked_rows(self.op, self.seed + start, size)
        return _SEEDED[self.op.name](self.op, f"rows/{self.seed}/{start}", size)

    def header(self) -> list[tuple[str, object]]:
        sizes = [("core-rows", self.core_rows), ("count", self.count), ("seed", self.seed)]
        return [*description(self.op, self.rows), *sizes]

    def text(self, *, answers: bool) -> Iterator[bytes]:
        """The input columns, or with `answers` what a perfect device would write."""
        op, last = self.op, ""
        yield comments(self.header())
        for piece in self.pieces():
            if piece.name != last:
                yield comments([("case", case_line(piece))])
            last = piece.name
            if answers:
                yield render([*op.inputs, *op.outputs], piece.inputs | op.answer(piece.inputs))
            else:
                yield render(op.inputs, piece.inputs)


class FirstReleaseStream(Stream):
    """The rows of release 0.1.0, which reach less far."""

    @cached_property
    def directed(self) -> list[Case]:
        if isinstance(self.op, Dot):
            return list(ordinary.pieces(self.op))
        pieces = _DIRECTED[self.op.name](self.op) if isinstance(self.op, Encode | Decode | Blockwise) else ()
        return [piece for piece in pieces if first_release.had(self.op, piece)]

    def _seeded(self, start: int, size: int) -> Table:
        if isinstance(self.op, Dot):
            return ordinary.random_rows(self.op, f"rows/{self.seed}/{start}", size)
        return super()._seeded(start, size)


def case_line(piece: Case) -> str:
    catches = f", catches {piece.catches}" if piece.catches else ""
    return f"{piece.name}{catches}{', edge' * (piece.domain == 'edge')}. {piece.why}"
