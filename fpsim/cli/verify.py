"""`fpsim verify`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import fpsim
from fpsim.cli._rows import Definitions, OpId

AsGiven = Annotated[int | None, typer.Option(help="As given to gen; needed only if the device drops comments.")]


def verify(
    op: OpId,
    file: Annotated[Path, typer.Argument(help="The device's output; - is stdin.", allow_dash=True)] = Path("-"),
    count: AsGiven = None,
    seed: AsGiven = None,
    timeout: Annotated[float, typer.Option(help="Seconds of silence that mean a hang; 0 waits for ever.")] = 60,
    report: Annotated[Path | None, typer.Option(help="A folder to write results.json to.")] = None,
    any_order: Annotated[bool, typer.Option("--any-order", help="The rows are gen's, in any order.")] = False,
    own_stimulus: Annotated[
        bool, typer.Option("--own-stimulus", help="The rows are your own; say which corners they do not reach.")
    ] = False,
    expected_failures: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A TOML file of known failures; repeatable.")
    ] = None,
    fail_on: Annotated[str, typer.Option(metavar="major|minor|edge", help="The least severity that fails.")] = "edge",
    max_errors: Annotated[int, typer.Option(min=0, help="Stop soon after so many wrong rows; 0 reads them all.")] = 0,
    total: Annotated[bool, typer.Option("--total", help="Ask for the simulator's bits on edge rows too.")] = False,
    definitions: Definitions = None,
) -> None:
    """Check the rows that a device wrote. Exits with 1 on mismatches, and 2 on output that cannot be used."""
    from fpsim.golden.files import require_writable
    from fpsim.golden.rows.ids import parse_op
    from fpsim.harness.runner.excuses import read_excuses
    from fpsim.harness.runner.recorded import verify as rows

    fpsim.load_definitions(*definitions or ())
    excuses = [excuse for path in expected_failures or () for excuse in read_excuses(path.expanduser())]
    operation, piped = parse_op(op), str(file) == "-"
    require_writable(report)
    with sys.stdin.buffer if piped else file.open("rb") as source:
        chunks = rows.arriving(source.fileno(), timeout)
        outcome = rows.verify(
            operation,
            chunks,
            "device" if piped else str(file),
            count=count,
            seed=seed,
            any_order=any_order,
            own_stimulus=own_stimulus,
            excuses=excuses,
            fail_on=fail_on,
            max_errors=max_errors,
            total=total,
        )
    print("\n".join(outcome.lines()), flush=True)
    for error in outcome.result.errors:
        print(f"fpsim: error: {error.cause}", file=sys.stderr)
    if report is not None:
        print(f"results: {outcome.write(report)}")
    raise typer.Exit(outcome.status)


def register(app: typer.Typer) -> None:
    app.command()(verify)
