"""`fpsim faults`."""

from typing import Annotated

import typer


def faults(
    operation: Annotated[list[str] | None, typer.Option(help="Only this operation's faults; repeatable.")] = None,
    each: Annotated[bool, typer.Option("--each", help="List every fault, not only the missed ones.")] = False,
) -> None:
    """Run the suite on its catalogue of planted bugs, and on correct implementations."""
    from rich.console import Console
    from rich.progress import track

    from fpsim.harness import scoring
    from fpsim.harness.check import operations
    from fpsim.records.names import choose

    chosen = scoring.variants(tuple(choose("operation", name, operations()) for name in operation or ()))
    console = Console(stderr=True)
    progress = track(chosen, "scoring", console=console, transient=True, disable=not console.is_terminal)
    scores = [scoring.score(variant) for variant in progress]
    print("\n".join(scoring.scoreboard(scores, each=each)))
    raise typer.Exit(not scoring.all_well(scores))


def register(app: typer.Typer) -> None:
    app.command()(faults)
