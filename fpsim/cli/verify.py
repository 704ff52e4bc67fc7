"""`fpsim verify`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fpsim.cli._rows import OpId

AsGiven = Annotated[int | None, typer.Option(help="As given to gen; needed only if the device drops comments.")]


def verify(
    op: OpId,
    file: Annotated[Path, typer.Argument(help="The device's output; - is stdin.", allow_dash=True)] = Path("-"),
    count: AsGiven = None,
    seed: AsGiven = None,
    timeout: Annotated[float, typer.Option(help="Seconds of silence that mean a hang; 0 waits for ever.")] = 60,
    report: Annotated[Path | None, typer.Option(help="A folder to write results.json to.")] = None,
) -> None:
    """Check the rows that a device wrote. Exits with 1 on mismatches, and 2 on output that cannot be used."""
    from fpsim.golden.files import require_writable
    from fpsim.golden.rows.ids import parse_op
    from fpsim.harness.runner.recorded import verify as rows

    operation, piped = parse_op(op), str(file) == "-"
    require_writable(report)
    with sys.stdin.buffer if piped else file.open("rb") as source:
        chunks = rows.arriving(source.fileno(), timeout)
        outcome = rows.verify(operation, chunks, "device" if piped else str(file), count=count, seed=seed)
    print("\n".join(outcome.lines()), flush=True)
    for error in outcome.result.errors:
        print(f"fpsim: error: {error.cause}", file=sys.stderr)
    if report is not None:
        print(f"results: {outcome.write(report)}")
    raise typer.Exit(outcome.status)


def register(app: typer.Typer) -> None:
    app.command()(verify)
