"""The rows of an operation in their fixed order, and the text that carries them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import fpsim
from fpsim.golden.model import Case
from fpsim.golden.rows import directed, dots, seeded
from fpsim.golden.rows.layout import ROW_VERSION, Table, length, render, select
from fpsim.golden.rows.ops import Op

MAX_COUNT = 1 << 40
# Seeded rows come in pieces of about so many lanes, which bounds the memory at both ends of a pipe.
PIECE_LANES = 1 << 14
LANE_ORDER = "one word a lane, lane 0 first; tiles are row-major"

_SOURCES: dict[str, tuple[Callable[[Any], Iterator[Case]], Callable[[Any, str, int], Table]]] = {
    "encode": (directed.encode_pieces, seeded.encode_rows),
    "decode": (directed.decode_pieces, seeded.decode_rows),
    "quantize": (directed.quantize_pieces, seeded.quantize_rows),
    "dequantize": (directed.dequantize_pieces, seeded.dequantize_rows),
    "dot": (dots.dot_pieces, dots.random_rows),
}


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
        ("lane-order", LANE_ORDER),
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
        return list(_SOURCES[self.op.name][0](self.op))

    @property
    def rows(self) -> int:
        return self.count + sum(length(piece.inputs) for piece in self.directed)

    @property
    def core_rows(self) -> int:
        return self.rows - sum(length(piece.inputs) for piece in self.directed if piece.domain != "core")

    def pieces(self) -> Iterator[Case]:
        yield from (piece for piece in self.directed if piece.domain == "core")
        size = max(PIECE_LANES // self.op.inputs[0].lanes, 2)
        for start in range(0, self.count, size):
            rows = _SOURCES[self.op.name][1](self.op, f"rows/{self.seed}/{start}", size)
            yield Case("seeded", "", f"Random rows from seed {self.seed}.", select(rows, slice(self.count - start)))
        yield from (piece for piece in self.directed if piece.domain != "core")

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


def case_line(piece: Case) -> str:
    catches = f", catches {piece.catches}" if piece.catches else ""
    return f"{piece.name}{catches}{', edge' * (piece.domain == 'edge')}. {piece.why}"
