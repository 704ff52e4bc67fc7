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

    from fpsim.harness.ops import operations
    from fpsim.harness.report import scoring
    from fpsim.records.names import choose

    names = [choose("operation", name, operations()) for name in operation or operations()]
    chosen = [mutant for mutant in scoring.catalogue() + scoring.correct_variants() if mutant.operation in names]
    console = Console(stderr=True)
    progress = track(chosen, "scoring", console=console, transient=True, disable=not console.is_terminal)
    scores = [scoring.score(variant) for variant in progress]
    print("\n".join(scoring.scoreboard(scores, each=each)))
    raise typer.Exit(not all(score.as_it_should for score in scores))


def register(app: typer.Typer) -> None:
    app.command()(faults)
