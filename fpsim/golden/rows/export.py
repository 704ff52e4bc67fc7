"""Files of rows with their answers, for testbenches and for tests in other languages."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import safetensors.numpy

from fpsim.golden.cases.matmul import DOT_FORMATS
from fpsim.golden.files import replacing
from fpsim.golden.model import bits_of
from fpsim.golden.rows.ids import SHAPES, parse_op
from fpsim.golden.rows.layout import Column, Table, join, length, render
from fpsim.golden.rows.ops import Op
from fpsim.golden.rows.stream import Stream, case_line, comments
from fpsim.records import FORMATS, SCHEMES, Format, get_format, get_recipe, get_unit
from fpsim.records.names import choose

USUAL_OPERATIONS = ("encode", "decode", "quantize", "dequantize", "dot")
# A safetensors file is built in memory; the other kinds are streamed.
MAX_SAFETENSORS_BYTES = 1 << 30


@dataclass(frozen=True)
class Selection:
    """Which operations to export. Formats choose casts and dots, recipes the quantizers; with neither, all are taken.

    An entry of `operations` is a name, which the other fields complete, or a whole id.
    """

    operations: Sequence[str] = ()
    formats: Sequence[str] = ()
    recipes: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    roundings: Sequence[str] = ()
    overflows: Sequence[str] = ()
    units: Sequence[str] = ()

    def ops(self) -> list[Op]:
        ops: list[Op] = []
        for entry in self.operations or USUAL_OPERATIONS:
            ids = [entry] if "/" in entry else list(self._ids(choose("operation", entry, SHAPES)))
            if self.operations and not ids:
                raise ValueError(f"no {entry} operation fits the formats, recipes and units that were asked for")
            ops += map(parse_op, ids)
        if not ops:
            raise ValueError("no operation fits the formats, recipes and units that were asked for")
        if (self.roundings or self.overflows) and not any(op.name in ("encode", "arithmetic") for op in ops):
            raise ValueError("--rounding and --overflow are for encode and arithmetic, and no cast was selected")
        return list(dict.fromkeys(ops))

    def _ids(self, name: str) -> Iterator[str]:
        formats, dtypes = {get_format(fmt): fmt for fmt in self.formats}, self.dtypes or ["f32"]
        asked = bool(self.operations)
        if name == "dot":
            if formats or self.units or not self.recipes or asked:
                yield from self._dot_ids(formats or _by_name(self._elements() or DOT_FORMATS))
        elif name not in ("quantize", "dequantize"):
            usual = FORMATS.values() if not (self.recipes or self.units) else self._elements() * asked
            for fmt, dtype in product((formats or _by_name(usual)).values(), dtypes):
                start = f"{name}/{dtype}/{fmt}" if name in ("encode", "convert") else f"{name}/{fmt}"
                policies = product(self.roundings or [""], self.overflows or [""])
                yield from [start] if name == "decode" else ("/".join(filter(None, (start, *p))) for p in policies)
        else:
            unfiltered = not (formats or self.units)
            recipes = self.recipes or [
                s.name for s in SCHEMES.values() if unfiltered or (asked and s.element in formats)
            ]
            for recipe, dtype in product(recipes, dtypes):
                if dtype.lower() not in ("f64", "float64") or asked:
                    yield f"quantize/{dtype}/{recipe}" if name == "quantize" else f"dequantize/{recipe}/{dtype}"

    def _elements(self) -> list[Format]:
        return [get_recipe(recipe).scheme.element for recipe in self.recipes]

    def _dot_ids(self, formats: dict[Format, str]) -> Iterator[str]:
        for name, (fmt, spelled) in product(self.units or ["exact"], formats.items()):
            unit = get_unit(name)
            if fmt in (unit.formats if unit else DOT_FORMATS):
                scales = [f"/{scale}-per-{block}" for scale, block in unit.block_scales] if unit else []
                yield from (f"dot/{spelled}/{spelled}/{name}{suffix}" for suffix in ["", *scales])


def _by_name(formats: Iterable[Format]) -> dict[Format, str]:
    return {fmt: fmt.name for fmt in formats}


def _columns(stream: Stream) -> list[Column]:
    return [*stream.op.inputs, *stream.op.outputs]


def _answered(stream: Stream) -> Iterator[tuple[str, Table]]:
    return ((case_line(piece), piece.inputs | stream.op.answer(piece.inputs)) for piece in stream.pieces())


def identifier(op: Op) -> str:
    return "fpsim_" + re.sub(r"\W", "_", str(op))


def _verilog_parameters(stream: Stream) -> Iterator[bytes]:
    """Row r's word w is at r * WORDS + w of a memory that `$readmemh` fills."""
    columns = _columns(stream)
    offsets = np.cumsum([0, *(column.words for column in columns)])
    values = {"ROWS": stream.rows, "CORE_ROWS": stream.core_rows, "WORDS": offsets[-1]}
    values["WORD_BITS"] = max(4 * column.digits for column in columns)
    for column, offset in zip(columns, offsets, strict=False):
        name = column.name.upper()
        values |= {f"{name}_AT": offset, f"{name}_LANES": column.lanes, f"{name}_BITS": column.bits}
    yield comments(stream.header())
    yield "".join(f"localparam {name} = {value};\n" for name, value in values.items()).encode()


def _c_header(stream: Stream) -> Iterator[bytes]:
    name, columns = identifier(stream.op), [column.unpacked for column in _columns(stream)]
    macro = name.upper()
    members = "".join(f"    uint{8 * c.dtype.itemsize}_t {c.name}{f'[{c.lanes}]' * (c.lanes > 1)};\n" for c in columns)
    yield comments(stream.header())
    yield (
        f"#ifndef {macro}_H\n#define {macro}_H\n\n#include <stdint.h>\n\n"
        f"#define {macro}_ROWS {stream.rows}\n#define {macro}_CORE_ROWS {stream.core_rows}\n\n"
        f"typedef struct {{\n{members}}} {name}_row;\n\nstatic const {name}_row {name}[{macro}_ROWS] = {{\n"
    ).encode()
    words = (", ".join(["0x%s"] * column.lanes) for column in columns)
    fields = ", ".join(
        text if column.lanes == 1 else f"{{{text}}}" for text, column in zip(words, columns, strict=True)
    )
    template = f"    {{{fields}}},\n".encode()
    for case, table in _answered(stream):
        yield b"    " + comments([("case", case)])
        yield (template * length(table)) % tuple(render(columns, table).split())
    yield b"};\n\n#endif\n"


def _safetensors(stream: Stream) -> Iterator[bytes]:
    columns = [column.unpacked for column in _columns(stream)]
    if stream.rows * sum(column.lanes * column.dtype.itemsize for column in columns) > MAX_SAFETENSORS_BYTES:
        raise ValueError(f"{stream.rows} rows of {stream.op} are over 1 GiB; lower --count, or export --to hex")
    cases, tables = zip(*_answered(stream), strict=True)
    starts = np.cumsum([0, *map(length, tables)])
    first_rows = dict(reversed(list(zip(cases, starts, strict=False))))
    fields = [
        *stream.header(),
        *(("case", f"{row} {case}") for case, row in sorted(first_rows.items(), key=lambda item: item[1])),
    ]
    metadata = {key: "\n".join(str(value) for same, value in fields if same == key) for key, _ in fields}
    yield safetensors.numpy.save({name: bits_of(array) for name, array in join(tables).items()}, metadata)


def _rows(stream: Stream) -> Iterator[bytes]:
    return stream.text(answers=True)


# For each kind of export, the writer of each file by its suffix.
WRITERS: dict[str, dict[str, Callable[[Stream], Iterator[bytes]]]] = {
    "hex": {".hex": _rows},
    "memh": {".memh": _rows, ".vh": _verilog_parameters},
    "c": {".h": _c_header},
    "safetensors": {".safetensors": _safetensors},
}


def write(path: Path, chunks: Iterator[bytes]) -> None:
    """A file is replaced whole; a named pipe or a serial port is written to."""
    with path.open("wb") if path.exists() and not path.is_file() else replacing(path.resolve()) as file:
        file.writelines(chunks)


def export(directory: Path, kind: str, selection: Selection, count: int = 0, seed: int = 0) -> list[Path]:
    """Writes the files of each selected operation, named after its id."""
    writers, paths = WRITERS[choose("kind of export", kind, WRITERS)], []
    for stream in [Stream(op, count, seed) for op in selection.ops()]:
        for suffix, writer in writers.items():
            paths.append(directory / (re.sub(r"[/:]", "_", str(stream.op)) + suffix))
            write(paths[-1], writer(stream))
    return paths
