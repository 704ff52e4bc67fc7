"""`fpsim gen`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

import fpsim
from fpsim.cli._rows import Count, Definitions, OpId, Seed


def gen(
    op: OpId,
    count: Count = 0,
    seed: Seed = 0,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A file to write, in place of stdout.")] = None,
    definitions: Definitions = None,
) -> None:
    """Write the input rows of an operation, for a device to answer."""
    from fpsim.golden.rows.export import write
    from fpsim.golden.rows.ids import parse_op
    from fpsim.golden.rows.stream import Stream

    fpsim.load_definitions(*definitions or ())
    text = Stream(parse_op(op), count, seed).text(answers=False)
    if out is not None:
        write(out, text)
        return
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as other filters do, stop quietly when the reader has gone
    sys.stdout.buffer.writelines(text)


def register(app: typer.Typer) -> None:
    app.command()(gen)
