"""`fpsim vectors`."""

from pathlib import Path
from typing import Annotated

import typer

vectors = typer.Typer(no_args_is_help=True, help="Generate, verify and export the golden vectors.", rich_markup_mode=None)


@vectors.command()
def generate(directory: Annotated[Path, typer.Argument(help="The folder to write.")] = Path("vectors")) -> None:
    """Write the vectors, their schema and their manifest. The bytes are the same on every machine."""
    from fpsim.golden import store

    print(f"wrote {len(store.generate(directory))} files to {directory}")


@vectors.command()
def verify(directory: Annotated[Path | None, typer.Argument(help="By default, the shipped vectors.")] = None) -> None:
    """Regenerate the vectors and compare them with a folder."""
    from fpsim.golden import store

    directory = directory or store.shipped().directory
    problems = store.verify(directory)
    print("\n".join(problems) or f"{directory}: every file equals the generated one")
    raise typer.Exit(bool(problems))


def register(app: typer.Typer) -> None:
    app.add_typer(vectors, name="vectors")
