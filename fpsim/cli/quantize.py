"""`fpsim quantize`."""

import signal
from pathlib import Path
from typing import Annotated

import typer


def quantize(
    original: Annotated[str, typer.Argument(help="A float model: its folder, index, file or Hub id.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    recipe: Annotated[str, typer.Option(metavar="NAME", help="Of the weights. Bare for the exporter's own dialect.")],
    to: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="compressed-tensors (the default), modelopt or fp8.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave in float: a name, glob or re:...; repeatable.")
    ] = None,
    weight_only: Annotated[bool, typer.Option("--weight-only", help="Give 8-bit weights float inputs too.")] = False,
) -> None:
    """Quantize a model's linear layers with no calibration, and write a checkpoint that servers load."""
    from fastpath.checkpoints import quantize_checkpoint
    from fpsim.cli._progress import progress
    from fpsim.harness.report.summary import one_line

    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the draft is removed
    try:
        with progress("Quantizing") as show:
            written = quantize_checkpoint(
                original, out, recipe, to=to, ignore=ignore or (), weight_only=weight_only, show=show
            )
    finally:
        signal.signal(signal.SIGTERM, earlier)
    print("\n".join(map(one_line, written.lines())))


def register(app: typer.Typer) -> None:
    app.command()(quantize)
